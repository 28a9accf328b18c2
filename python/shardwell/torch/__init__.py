"""PyTorch modules whose weights are Shardwell tables.

>>> import torch, shardwell as sw
>>> from shardwell.torch import convert
>>> model = convert(torch.nn.Embedding.from_pretrained(torch.ones(10, 2), False), sw.connect())
>>> optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
>>> model(torch.tensor([7, 7])).sum().backward()
>>> optimizer.step()
>>> model.table.pull([7]).tolist()
[[0.0, 0.0]]
"""

# These two hook into PyTorch and pickle.
from . import _copies, _plain  # noqa: F401
from ._bag_collection import EmbeddingBagCollection
from ._checkpoint import restore, save
from ._collection import EmbeddingCollection
from ._convert import convert
from ._dense import refresh
from ._freeze import freeze
from ._holders import leave_out_rows
from ._modules import Embedding, EmbeddingBag
from ._optimizer import Optimizer
from ._prefetch import prefetch

__all__ = [
    "Embedding",
    "EmbeddingBag",
    "EmbeddingBagCollection",
    "EmbeddingCollection",
    "Optimizer",
    "convert",
    "freeze",
    "leave_out_rows",
    "prefetch",
    "refresh",
    "restore",
    "save",
]

for _name in __all__:
    globals()[_name].__module__ = __name__

"""PyTorch modules whose weights are Shardwell tables, and the optimizer that trains them.

>>> import torch, shardwell as sw
>>> from shardwell.torch import Embedding, Optimizer
>>> table = sw.connect().sparse_table("ids", 2, optimizer=sw.SGD(lr=0.5), init=sw.Constant(1))
>>> model = Embedding(table)
>>> optimizer = Optimizer(model)
>>> model(torch.tensor([7, 7])).sum().backward()
>>> optimizer.step()
>>> table.pull([7]).tolist()
[[0.0, 0.0]]
"""

from ._checkpoint import restore, save
from ._modules import Embedding, EmbeddingBag, EmbeddingCollection
from ._optimizer import Optimizer
from ._prefetch import prefetch

__all__ = [
    "Embedding",
    "EmbeddingBag",
    "EmbeddingCollection",
    "Optimizer",
    "prefetch",
    "restore",
    "save",
]

for _name in __all__:
    globals()[_name].__module__ = __name__

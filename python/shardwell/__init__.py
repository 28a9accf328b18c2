"""Shardwell, a parameter server for PyTorch.

>>> import shardwell as sw
>>> with sw.connect() as cluster:
...     table = cluster.sparse_table("ids", 2, optimizer=sw.SGD(lr=0.5), init=sw.Constant(1))
...     table.push([7], [[1.0, 2.0]])
...     table.pull([7, 8]).tolist()
[[0.5, 0.0], [1.0, 1.0]]
"""

from . import _native
from ._arrays import hash_ids
from ._checkpoints import Checkpoint, checkpoints
from ._cluster import Cluster
from ._connect import connect
from ._errors import (
    CorruptCheckpointError,
    InvalidInputError,
    MemoryFullError,
    NotFoundError,
    OutcomeUnknownError,
    ShardwellError,
    UnauthorizedError,
    UnavailableError,
)
from ._local import LocalCluster, local_cluster
from ._settings import SGD, Adagrad, Adam, AdamW, Constant, Ftrl, Normal, RowwiseAdagrad, Uniform
from ._sparse import SparseTable

__version__ = _native.VERSION

__all__ = [
    "SGD",
    "Adagrad",
    "Adam",
    "AdamW",
    "Checkpoint",
    "Cluster",
    "Constant",
    "CorruptCheckpointError",
    "Ftrl",
    "InvalidInputError",
    "LocalCluster",
    "MemoryFullError",
    "Normal",
    "NotFoundError",
    "OutcomeUnknownError",
    "RowwiseAdagrad",
    "ShardwellError",
    "SparseTable",
    "UnauthorizedError",
    "UnavailableError",
    "Uniform",
    "checkpoints",
    "connect",
    "hash_ids",
    "local_cluster",
]

# Tracebacks and pickles name the public module, so that the private ones can be rearranged.
for _name in __all__:
    globals()[_name].__module__ = __name__

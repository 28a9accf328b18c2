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
from ._dense import DenseTable
from ._errors import (
    CorruptCheckpointError,
    InvalidInputError,
    MemoryFullError,
    NotFoundError,
    OutcomeUnknownError,
    ShardwellError,
    UnauthorizedError,
    UnavailableError,
    WorkerLostError,
)
from ._exports import Export, open_export
from ._graph import Graph
from ._graph_schema import FeatureType
from ._job import Bounded, Geo, Job, Step
from ._local import LocalCluster, local_cluster
from ._samples import Edges, Neighbors, Subgraph, Walks
from ._settings import SGD, Adagrad, Adam, AdamW, Constant, Ftrl, Normal, RowwiseAdagrad, Uniform
from ._sparse import SparseTable
from ._values import SparseRows

__version__ = _native.VERSION

__all__ = [
    "SGD",
    "Adagrad",
    "Adam",
    "AdamW",
    "Bounded",
    "Checkpoint",
    "Cluster",
    "Constant",
    "CorruptCheckpointError",
    "DenseTable",
    "Edges",
    "Export",
    "FeatureType",
    "Ftrl",
    "Geo",
    "Graph",
    "InvalidInputError",
    "Job",
    "LocalCluster",
    "MemoryFullError",
    "Neighbors",
    "Normal",
    "NotFoundError",
    "OutcomeUnknownError",
    "RowwiseAdagrad",
    "ShardwellError",
    "SparseRows",
    "SparseTable",
    "Step",
    "Subgraph",
    "UnauthorizedError",
    "UnavailableError",
    "Uniform",
    "Walks",
    "WorkerLostError",
    "checkpoints",
    "connect",
    "hash_ids",
    "local_cluster",
    "open_export",
]

# Tracebacks name the public module.
for _name in __all__:
    globals()[_name].__module__ = __name__

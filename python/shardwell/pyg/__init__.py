"""PyTorch Geometric's loaders over a Shardwell graph, without pyg-lib.

Messages flow along edges, so the loaders sample *incoming* ones: the graph needs `in_edges`, or
edges that were added as undirected.
"""

from ._convert import from_data, to_data
from ._loaders import LinkNeighborLoader, NeighborLoader
from ._sampler import Sampler
from ._stores import FeatureStore, GraphStore

__all__ = [
    "FeatureStore",
    "GraphStore",
    "LinkNeighborLoader",
    "NeighborLoader",
    "Sampler",
    "from_data",
    "to_data",
]

for _name in __all__:
    globals()[_name].__module__ = __name__

"""PyG's loaders, set up for a Shardwell graph."""

from collections.abc import Mapping
from typing import Any

import torch
from torch_geometric.loader import LinkLoader, NodeLoader

from .._arrays import as_ids
from .._errors import InvalidInputError
from .._graph import Graph
from .._graph_checks import EdgeType, is_edge_type
from ._sampler import Fanouts, Sampler
from ._stores import FeatureStore, GraphStore


def _tensor(ids: Any) -> torch.Tensor:
    return torch.from_numpy(as_ids(ids))


class NeighborLoader(NodeLoader):  # type: ignore[misc]
    """Like PyG's, over a `Graph`. A batch's `n_id` has its nodes' ids, the inputs first.

    `input_nodes` is ids, `(node_type, ids)`, a node type, or `None` for all. `features` and
    `default` are those of `FeatureStore`. Other options go to the `DataLoader`.
    """

    def __init__(
        self,
        g: Graph,
        num_neighbors: Fanouts,
        input_nodes: Any = None,
        features: Mapping[str, Any] | None = None,
        *,
        default: Any = None,
        weighted: bool = False,
        replace: bool = False,
        **loader_options: Any,
    ) -> None:
        sampler = Sampler(g, num_neighbors, weighted=weighted, replace=replace)
        given = (input_nodes, None) if isinstance(input_nodes, str) else input_nodes
        typed = isinstance(given, tuple) and len(given) == 2 and isinstance(given[0], str)
        kind, ids = given if typed else (sampler._only_type()[2], given)
        ids = _tensor(g.nodes(node_type=kind) if ids is None else ids).reshape(-1)
        stores = FeatureStore(g, features, default), GraphStore(g)
        super().__init__(stores, sampler, (kind, ids), **loader_options)


class LinkNeighborLoader(LinkLoader):  # type: ignore[misc]
    """Like PyG's, over a `Graph`, with its `edge_label`, `neg_sampling` and `neg_sampling_ratio`.

    `edge_label_index` is ids of shape (2, n), `(edge_type, ids)`, an edge type, or `None` for all
    edges. The other options are those of `NeighborLoader` and of `Sampler`.
    """

    def __init__(
        self,
        g: Graph,
        num_neighbors: Fanouts,
        edge_label_index: Any = None,
        features: Mapping[str, Any] | None = None,
        *,
        default: Any = None,
        weighted: bool = False,
        replace: bool = False,
        exclude_seed_edges: bool = False,
        reverse_edge_type: EdgeType | None = None,
        **loader_options: Any,
    ) -> None:
        sampler = Sampler(
            g,
            num_neighbors,
            weighted=weighted,
            replace=replace,
            exclude_seed_edges=exclude_seed_edges,
            reverse_edge_type=reverse_edge_type,
        )
        given = (edge_label_index, None) if is_edge_type(edge_label_index) else edge_label_index
        typed = isinstance(given, tuple) and len(given) == 2 and is_edge_type(given[0])
        kind, ids = given if typed else (sampler._only_type(), given)
        stores = FeatureStore(g, features, default), GraphStore(g)
        links = torch.stack(stores[1].get_edge_index(kind, "coo")) if ids is None else _tensor(ids)
        if links.ndim != 2 or len(links) != 2:
            raise InvalidInputError(
                f"edge_label_index must have shape (2, n), not {tuple(links.shape)}"
            )
        super().__init__(stores, sampler, (tuple(kind), links), **loader_options)

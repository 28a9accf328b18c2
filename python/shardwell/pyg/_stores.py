"""A graph as the two stores of PyG's remote backend."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch_geometric import data
from torch_geometric.data import EdgeAttr, EdgeLayout, TensorAttr

from .._errors import InvalidInputError
from .._graph import Graph
from .._graph_checks import flat
from ._convert import ordered_edges
from ._layout import Layout


class FeatureStore(data.FeatureStore):  # type: ignore[misc]
    """`features` maps a batch's attributes to the graph's features, or node types to such dicts.

    It has the attributes of nodes that a loader's batches would. `default` is that of
    `Graph.features`.
    """

    def __init__(
        self, graph: Graph, features: Mapping[str, Any] | None = None, default: Any = None
    ) -> None:
        super().__init__()
        layout = Layout(graph)
        self._graph, self._default = graph, default
        self._only = None if layout.is_hetero else layout.node_types[0]
        self._names = {
            (owner, attribute): feature["name"]
            for owner, chosen in layout.attributes(features).items()
            for attribute, feature in chosen.items()
            if isinstance(owner, str)
        }

    def get_all_tensor_attrs(self) -> list[TensorAttr]:
        """New objects each time, since a loader writes into them."""
        return [TensorAttr(None if self._only else kind, name) for kind, name in self._names]

    def _place(self, attr: TensorAttr) -> tuple[str, str, Any]:
        kind = attr.group_name or self._only or "node"
        index = attr.index if attr.is_set("index") else None
        index = slice(None) if index is None else index
        ids = self._graph.nodes(node_type=kind)[index] if isinstance(index, slice) else index
        return kind, self._names.get((kind, attr.attr_name), attr.attr_name), ids

    def _multi_get_tensor(self, attrs: list[TensorAttr]) -> list[Any]:
        """One request for each node type."""
        places, found = [self._place(attr) for attr in attrs], {}
        for kind, _, ids in places:
            if (kind, id(ids)) not in found:
                names = [name for its, name, same in places if its == kind and same is ids]
                found[kind, id(ids)] = self._graph.features(
                    names, ids, node_type=kind, default=self._default
                )
        values = (found[kind, id(ids)][name] for kind, name, ids in places)
        return [torch.from_numpy(it) if isinstance(it, np.ndarray) else it for it in values]

    def _get_tensor(self, attr: TensorAttr) -> Any:
        return self._multi_get_tensor([attr])[0]

    def _put_tensor(self, tensor: Any, attr: TensorAttr) -> bool:
        kind, name, ids = self._place(attr)
        self._graph.set_features(
            name, range(len(tensor)) if attr.index is None else ids, tensor, node_type=kind
        )
        self._names[kind, attr.attr_name] = name
        return True

    def update_tensor(self, tensor: Any, *args: Any, **kwargs: Any) -> bool:
        """Like `put_tensor`. PyG's own would first remove the attribute."""
        return bool(self.put_tensor(tensor, *args, **kwargs))

    def _remove_tensor(self, attr: TensorAttr) -> bool:
        """Takes the attribute out of this store. The graph keeps the feature."""
        return (
            self._names.pop((attr.group_name or self._only or "node", attr.attr_name), None)
            is not None
        )

    def _get_tensor_size(self, attr: TensorAttr) -> tuple[int, ...] | None:
        kind, name, ids = self._place(attr)
        known = self._graph._schema().features(kind).get(name)
        return None if known is None else (len(ids), *known["shape"])


class GraphStore(data.GraphStore):  # type: ignore[misc]
    """Edges in the COO layout. A loader asks only for their types."""

    def __init__(self, graph: Graph) -> None:
        super().__init__()
        self._graph = graph
        self._types = graph.edge_types
        self._plain = self._types[0] if len(self._types) == 1 else ("node", "to", "node")

    def get_all_edge_attrs(self) -> list[EdgeAttr]:
        """One for each edge type."""
        return [EdgeAttr(it, "coo") for it in self._types]

    def _get_edge_index(self, edge_attr: EdgeAttr) -> tuple[torch.Tensor, torch.Tensor] | None:
        kind = edge_attr.edge_type or self._plain
        if edge_attr.layout != EdgeLayout.COO or kind not in self._types:
            return None
        edges = ordered_edges(self._graph, kind)
        return torch.from_numpy(edges.src), torch.from_numpy(edges.dst)

    def _put_edge_index(self, edge_index: Any, edge_attr: EdgeAttr) -> bool:
        if edge_attr.layout != EdgeLayout.COO:
            raise InvalidInputError("edges must be in the COO layout")
        if len(edge_index) != 2:
            raise InvalidInputError(f"an edge index has 2 rows, not {len(edge_index)}")
        kind = edge_attr.edge_type or self._plain
        ends = flat(edge_index[0]), flat(edge_index[1])
        old = self._graph._schema().edges.get(kind)
        ids = np.arange(len(ends[0])) if old and old.has_ids else None
        # One write, so that the old edges stay if the new ones are refused.
        self._graph._native.add_edges(ends, None, (None, ids), [], kind, (False, True))
        self._types = self._graph.edge_types
        return True

    def _remove_edge_index(self, edge_attr: EdgeAttr) -> bool:
        if (kind := edge_attr.edge_type or self._plain) in self._types:
            self._graph.clear(edge_type=kind)
        return kind in self._types

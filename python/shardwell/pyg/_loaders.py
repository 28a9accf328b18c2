"""PyG's loaders, set up for a Shardwell graph."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch_geometric.loader import LinkLoader, NodeLoader

from .._arrays import as_array, as_ids
from .._errors import InvalidInputError, NotFoundError
from .._graph import Graph
from .._graph_checks import EdgeType, flat
from .._graph_sampling import Strategy
from ._batches import Batches, drop_subgraphs, kept_in, prune
from ._convert import are_positions, ordered_edges
from ._negatives import ids_along
from ._sampler import Fanouts, Sampler
from ._stores import FeatureStore, GraphStore

# The options that PyG's loaders give to their sampler, and ours beside them.
_OF_SAMPLER = ("weighted", "window", "exclude_seed_edges", "reverse_edge_type")


def _sampler(graph: Graph, fanouts: Fanouts, options: dict[str, Any], **given: Any) -> Sampler:
    """Takes the sampler's own out of `options`."""
    if not options.pop("directed", True):
        given["subgraph_type"] = "induced"
    # It spares PyG a sort, and the servers keep edges sorted in any case.
    options.pop("is_sorted", None)
    given |= {name: options.pop(name) for name in _OF_SAMPLER if name in options}
    sampler = options.pop("neighbor_sampler", None) or Sampler(graph, fanouts, **given)
    if not isinstance(sampler, Sampler):
        raise InvalidInputError("neighbor_sampler must be a shardwell.pyg.Sampler")
    return sampler


def _check_nodes(graph: Graph, sampler: Sampler, batches: Batches, kind: str, ids: Any) -> None:
    """An id that is no node is a mistake if ids are positions, or if it would need a feature."""
    reader = batches.readers.get(kind)
    needs_values = reader is not None and reader.needs_values
    if (needs_values or sampler._layout.is_converted) and not (
        found := graph.has_nodes(ids, node_type=kind)
    ).all():
        hint = (
            ""
            if sampler._layout.is_converted
            else "; to use it without its features, give a default"
        )
        raise NotFoundError(
            f"graph {graph.name!r} has no node {ids[found.argmin()]} of type {kind!r}{hint}"
        )


class NeighborLoader(NodeLoader):  # type: ignore[misc]
    """PyG's loader with PyG's arguments, over a `Graph`. A batch's `n_id` has its nodes' ids.

    `features` maps a batch's attributes to the graph's features, for all types or by type, and
    `default` fills in missing values. `weighted` and `window` are those of `Sampler`.
    """

    def __init__(
        self,
        data: Graph,
        num_neighbors: Fanouts,
        input_nodes: Any = None,
        input_time: Any = None,
        replace: bool = False,
        subgraph_type: Any = "directional",
        disjoint: bool = False,
        temporal_strategy: Strategy = "uniform",
        time_attr: str | None = None,
        weight_attr: str | None = None,
        *,
        features: Mapping[Any, Any] | None = None,
        default: Any = None,
        **options: Any,
    ) -> None:
        _check_graph(data)
        if "exclude_seed_edges" in options:
            raise InvalidInputError("exclude_seed_edges is for LinkNeighborLoader")
        sampler = _sampler(
            data,
            num_neighbors,
            options,
            replace=replace,
            subgraph_type=subgraph_type,
            disjoint=disjoint,
            temporal_strategy=temporal_strategy,
            time_attr=time_attr,
            weight_attr=weight_attr,
        )
        given = (input_nodes, None) if isinstance(input_nodes, str) else input_nodes
        is_typed = isinstance(given, tuple | list) and len(given) == 2 and isinstance(given[0], str)
        kind, given = given if is_typed else (sampler._only_node_type(), given)
        sampler._check_times(kind, input_time is not None)
        self._batches = Batches(data, sampler._layout, features, default)
        ids = self._inputs(data, sampler, kind, given, options)
        times = sampler._seed_times(input_time, len(ids), "input_time")
        stores = FeatureStore(data, features, default), GraphStore(data)
        super().__init__(stores, sampler, (kind, torch.from_numpy(ids)), times, **options)

    def _inputs(
        self, graph: Graph, sampler: Sampler, kind: str, given: Any, options: dict[str, Any]
    ) -> Any:
        if given is None:
            if not graph.node_types:
                raise NotFoundError(f"graph {graph.name!r} is empty")
            return graph.nodes(node_type=kind)
        if str(getattr(given, "dtype", "")).endswith("bool"):
            mask = as_array("input_nodes", given).reshape(-1)
            options.setdefault("input_id", torch.from_numpy(np.flatnonzero(mask)))
            ids = ids_along(graph, kind, len(mask), "the mask", sampler._layout.is_converted)[mask]
        else:
            ids = flat(given)
        _check_nodes(graph, sampler, self._batches, kind, ids)
        return ids

    def filter_fn(self, out: Any) -> Any:
        """Joins a sampled subgraph with its attributes."""
        out = self.transform_sampler_output(out) if self.transform_sampler_output else out
        parts, kind = self._batches.read(out), self.input_data.input_type
        input_id, seed_time = out.metadata[:2]
        if any(part.kept is not None for part in parts.values()):
            kept = kept_in(parts[kind])[: len(input_id)]
            input_id, seed_time = input_id[kept], None if seed_time is None else seed_time[kept]
            drop_subgraphs(parts, kept)
            prune(parts)
        data = self._batches.data(parts, self.custom_cls)
        store = data[kind] if self.node_sampler._layout.is_hetero else data
        store.input_id, store.seed_time, store.batch_size = input_id, seed_time, len(input_id)
        return data if self.transform is None else self.transform(data)


class LinkNeighborLoader(LinkLoader):  # type: ignore[misc]
    """PyG's loader with PyG's arguments, over a `Graph`.

    `exclude_seed_edges` and `reverse_edge_type` are those of `Sampler`. The other additions are
    those of `NeighborLoader`.
    """

    def __init__(
        self,
        data: Graph,
        num_neighbors: Fanouts,
        edge_label_index: Any = None,
        edge_label: Any = None,
        edge_label_time: Any = None,
        replace: bool = False,
        subgraph_type: Any = "directional",
        disjoint: bool = False,
        temporal_strategy: Strategy = "uniform",
        neg_sampling: Any = None,
        neg_sampling_ratio: float | None = None,
        time_attr: str | None = None,
        weight_attr: str | None = None,
        *,
        features: Mapping[Any, Any] | None = None,
        default: Any = None,
        **options: Any,
    ) -> None:
        _check_graph(data)
        sampler = _sampler(
            data,
            num_neighbors,
            options,
            replace=replace,
            subgraph_type=subgraph_type,
            disjoint=disjoint,
            temporal_strategy=temporal_strategy,
            time_attr=time_attr,
            weight_attr=weight_attr,
        )
        if (edge_label_time is None) != (sampler._time_attr is None):
            raise InvalidInputError("edge_label_time and time_attr need each other")
        self._batches = Batches(data, sampler._layout, features, default)
        kind, given = _typed_links(sampler, edge_label_index)
        if given is None:
            links = _all_links(data, kind, edge_label is not None or edge_label_time is not None)
        elif (links := as_ids(given)).ndim != 2 or len(links) != 2:
            raise InvalidInputError(f"edge_label_index must have shape (2, n), not {links.shape}")
        for node_type, ids in zip(kind[::2], links, strict=True):
            if given is not None:
                _check_nodes(data, sampler, self._batches, node_type, np.unique(ids))
        count = links.shape[1]
        if isinstance(edge_label, str):
            raise InvalidInputError("edge_label is a tensor with a label for each link, not a name")
        if edge_label is not None and len(edge_label := torch.as_tensor(edge_label)) != count:
            raise InvalidInputError(f"edge_label has {len(edge_label)} labels, for {count} links")
        super().__init__(
            (FeatureStore(data, features, default), GraphStore(data)),
            sampler,
            (kind, torch.from_numpy(links)),
            edge_label,
            sampler._seed_times(edge_label_time, count, "edge_label_time"),
            neg_sampling,
            neg_sampling_ratio,
            **options,
        )
        if self.neg_sampling is not None:
            sampler._negatives_for(self.neg_sampling, kind)

    def filter_fn(self, out: Any) -> Any:
        """Joins a sampled subgraph with its attributes."""
        out = self.transform_sampler_output(out) if self.transform_sampler_output else out
        parts, kind = self._batches.read(out), self.input_data.input_type
        is_triplet = self.neg_sampling is not None and self.neg_sampling.is_triplet()
        metadata = out.metadata
        if any(part.kept is not None for part in parts.values()):
            metadata = (_prune_triplets if is_triplet else _prune_links)(parts, kind, *metadata)
        data = self._batches.data(parts, self.custom_cls)
        is_hetero = self.link_sampler._layout.is_hetero
        source, links, target = (data[it] if is_hetero else data for it in (kind[0], kind, kind[2]))
        links.input_id = metadata[0]
        if is_triplet:
            source.src_index, target.dst_pos_index, target.dst_neg_index = metadata[1:4]
            source.seed_time = target.seed_time = metadata[4]
            del links.edge_label_index, links.edge_label_time
        else:
            links.edge_label_index, links.edge_label, links.edge_label_time = metadata[1:]
        return data if self.transform is None else self.transform(data)


def _check_graph(data: Any) -> None:
    if not isinstance(data, Graph):
        raise InvalidInputError(
            f"the loader takes a Graph, not {type(data).__name__}; from_data makes one"
        )


def _typed_links(sampler: Sampler, given: Any) -> tuple[EdgeType, Any]:
    def is_type(it: Any) -> bool:
        names = it if isinstance(it, tuple | list) and it else [it]
        return all(isinstance(name, str) for name in names)

    if is_type(given):
        return sampler._layout.edge_type(given), None
    if isinstance(given, tuple | list) and len(given) == 2 and is_type(given[0]):
        return sampler._layout.edge_type(given[0]), given[1]
    return sampler._only_edge_type(), given


def _all_links(graph: Graph, kind: EdgeType, is_labelled: bool) -> Any:
    edges = ordered_edges(graph, kind)
    if is_labelled and (edges.edge_ids is None or not are_positions(edges.edge_ids)):
        raise InvalidInputError(
            f"the edges of {kind} do not have the ids 0 to {len(edges.src) - 1}, so which label or "
            "time is whose is open; give edge_label_index with the edges"
        )
    return np.stack([edges.src, edges.dst])


def _at(values: Any, kept: Any) -> Any:
    return None if values is None else values[kept]


def _prune_links(
    parts: Any, kind: EdgeType, input_id: Any, index: Any, label: Any, times: Any
) -> Any:
    """Takes out the links of nodes that have gone."""

    def kept_links() -> Any:
        return kept_in(parts[kind[0]])[index[0]] & kept_in(parts[kind[2]])[index[1]]

    drop_subgraphs(parts, kept_links()[: len(input_id)])
    kept, positions = kept_links(), prune(parts)
    index = torch.stack([positions[kind[0]][index[0]], positions[kind[2]][index[1]]])
    return input_id[kept[: len(input_id)]], index[:, kept], _at(label, kept), _at(times, kept)


def _prune_triplets(parts: Any, kind: EdgeType, input_id: Any, *metadata: Any) -> Any:
    """Takes out the triplets of nodes that have gone."""
    src, positive, negatives, times = metadata
    sources, targets = kept_in(parts[kind[0]]), kept_in(parts[kind[2]])
    kept = sources[src] & targets[positive] & targets[negatives].reshape(len(src), -1).all(1)
    drop_subgraphs(parts, kept)
    positions = prune(parts)
    indexes = positions[kind[0]][src], positions[kind[2]][positive], positions[kind[2]][negatives]
    return tuple(_at(it, kept) for it in (input_id, *indexes, times))

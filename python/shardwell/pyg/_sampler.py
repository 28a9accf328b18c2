"""Samples the edges along which messages reach a batch's nodes."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace as replaced
from typing import Any, TypeAlias

import numpy as np
import torch
from torch_geometric import sampler
from torch_geometric.sampler import EdgeSamplerInput, NegativeSampling, NodeSamplerInput
from torch_geometric.sampler.base import NumNeighbors, SubgraphType
from torch_geometric.sampler.neighbor_sampler import edge_sample

from .. import _checks, _native
from .. import _graph_checks as check
from .._arrays import Ids
from .._errors import InvalidInputError
from .._graph import Graph
from .._graph_checks import EdgeType
from .._graph_sampling import OWN, Strategy
from .._times import as_times, as_window
from ._layout import WEIGHT, Layout
from ._negatives import Negatives, NodeTimes, seed

Fanouts: TypeAlias = Sequence[int] | Mapping[Any, Sequence[int]] | NumNeighbors


class Sampler(sampler.BaseSampler):  # type: ignore[misc]
    """PyG's `NeighborSampler` for a `Graph`, seeded from PyTorch's generator.

    `weighted` draws by the edges' weights, and never one of weight 0. `window` is the most by which
    an edge may be earlier than its seed. With `exclude_seed_edges`, a batch of links is sampled as
    if the graph lacked those links and their reverses.
    """

    def __init__(
        self,
        graph: Graph,
        num_neighbors: Fanouts,
        *,
        replace: bool = False,
        subgraph_type: SubgraphType | str = "directional",
        disjoint: bool = False,
        temporal_strategy: Strategy = "uniform",
        time_attr: str | None = None,
        weight_attr: str | None = None,
        weighted: bool = False,
        window: Any = None,
        exclude_seed_edges: bool = False,
        reverse_edge_type: EdgeType | None = None,
    ) -> None:
        self._graph, self._layout = graph, Layout(graph)
        self._fanouts = _fanouts(self._layout, num_neighbors)
        self._time_attr, self._type = time_attr, SubgraphType(subgraph_type)
        self._disjoint = bool(disjoint) or time_attr is not None
        _checks.choice("temporal_strategy", temporal_strategy, Strategy)
        if time_attr is None and (temporal_strategy, window) != ("uniform", None):
            raise InvalidInputError("temporal_strategy and window need time_attr")
        if self._disjoint and self._type == SubgraphType.induced:
            raise InvalidInputError("an induced subgraph cannot be disjoint, or sampled by time")
        if weighted and weight_attr is not None:
            raise InvalidInputError("give weighted or weight_attr, not both")
        self._replace, self._latest = bool(replace), temporal_strategy == "last"
        self._window, self._keeps_zeros = as_window(window), not weighted
        self._given_window = window

        self._times, timed = ({}, {}) if time_attr is None else self._layout.times(time_attr)
        self._node_times = {it: NodeTimes(graph, it, timed[it]["name"]) for it in timed}
        self._weights = dict.fromkeys(self._fanouts, OWN) if weighted else {}
        self._weights |= {} if weight_attr is None else self._layout.weights(weight_attr)
        self._exclude, self._reverse = bool(exclude_seed_edges), reverse_edge_type
        if reverse_edge_type is not None and not (
            self._exclude and reverse_edge_type in self._fanouts
        ):
            raise InvalidInputError("reverse_edge_type needs exclude_seed_edges, and to be sampled")
        self._negatives: tuple[Any, ...] = ()
        # What is wrong shows now, and not inside a loader's worker.
        self._subgraph([], {}, 0)

    def sample_from_nodes(self, index: NodeSamplerInput, **_: Any) -> Any:
        """The subgraph around some nodes, which come first in it."""
        kind, times = index.input_type or self._only_node_type(), index.time
        self._check_times(kind, times is not None)
        if times is None and self._time_attr is not None:
            times = self._graph.features(self._time_attr, index.node, node_type=kind)
        out = self._sample({kind: index.node}, None if times is None else {kind: times}, {})
        out.metadata = index.input_id, index.time
        return self._finished(out)

    def sample_from_edges(
        self, index: EdgeSamplerInput, neg_sampling: NegativeSampling | None = None
    ) -> Any:
        """The subgraph around the ends of some links, and of negative ones that it draws."""
        kind = index.input_type or self._only_edge_type()
        if (index.time is None) != (self._time_attr is None):
            raise InvalidInputError("edge_label_time and time_attr need each other")
        excluded = self._excluded(kind, check.flat(index.row), check.flat(index.col))

        def sample(seeds: Any, times: Any) -> Any:
            if not isinstance(seeds, dict):
                seeds, times = {kind[0]: seeds}, None if times is None else {kind[0]: times}
            return self._sample(seeds, times, excluded)

        if not self._layout.is_hetero:
            index = replaced(index, input_type=None)
        node_times = self._node_times if index.input_type else self._node_times.get(kind[0])
        negatives = None if neg_sampling is None else self._negatives_for(neg_sampling, kind)
        return self._finished(edge_sample(index, sample, 0, self._disjoint, node_times, negatives))

    def _seed_times(self, given: Any, count: int, what: str) -> Any:
        if given is None:
            return None
        own = [edge_type for edge_type, time in self._times.items() if time == OWN]
        return torch.from_numpy(
            self._graph._times(given, count, own, self._given_window, f"times in {what}")
        )

    def _check_times(self, node_type: str, has_times: bool) -> None:
        if has_times and self._time_attr is None:
            raise InvalidInputError("input_time needs time_attr")
        if not has_times and self._time_attr is not None and node_type not in self._node_times:
            raise InvalidInputError(f"nodes of type {node_type!r} have no time, so give input_time")

    def _only_node_type(self) -> str:
        if len(self._layout.node_types) > 1:
            raise InvalidInputError("the graph has several types, so give the input as (type, ids)")
        return self._layout.node_types[0]

    def _only_edge_type(self) -> EdgeType:
        if len(self._layout.edge_types) != 1:
            raise InvalidInputError("the graph has several types, so give the input as (type, ids)")
        return self._layout.edge_types[0]

    def _negatives_for(self, given: NegativeSampling, kind: EdgeType) -> Negatives:
        if not self._negatives or self._negatives[0] is not given or self._negatives[1] != kind:
            self._negatives = (
                given,
                kind,
                Negatives(given, self._graph, kind, self._layout.is_converted),
            )
        negatives: Negatives = self._negatives[2]
        return negatives

    def _excluded(self, kind: EdgeType, sources: Ids, targets: Ids) -> dict[EdgeType, Ids]:
        """By edge type, the ends of the edges that would give these links away."""
        if not self._exclude:
            return {}
        backward = [it for it in self._fanouts if it[::2] == kind[::-2]]
        named = [it for it in backward if f"rev_{kind[1]}" == it[1] or f"rev_{it[1]}" == kind[1]]
        reverses = [self._reverse] if self._reverse else named or backward
        excluded = dict.fromkeys(reverses, np.stack([targets, sources], 1).reshape(-1))
        links = [sources, targets, targets, sources] if kind[0] == kind[2] else [sources, targets]
        return excluded | {kind: np.stack(links, 1).reshape(-1)}

    def _subgraph(
        self, seeds: list[_native.Seeds], excluded: Mapping[EdgeType, Ids], random: int
    ) -> Any:
        relations = [
            ((it, self._times.get(it), self._weights.get(it), excluded.get(it)), ks)
            for it, ks in self._fanouts.items()
        ]
        kind = "disjoint" if self._disjoint else self._type.value
        how = True, self._replace, random, None, self._latest, self._window, self._keeps_zeros
        return self._graph._native.sample_subgraph(seeds, relations, kind, how)

    def _sample(
        self, seeds: Mapping[str, Any], times: Any, excluded: Mapping[EdgeType, Ids]
    ) -> Any:
        """PyG's output, with the attribute `columns`: by edge type, its own weights and times."""
        given = [
            (kind, check.flat(ids), None if times is None else as_times(times[kind], len(ids)))
            for kind, ids in seeds.items()
        ]
        nodes, edges = self._subgraph(given, excluded, seed())
        none = (
            np.zeros(0, np.int64),
            np.zeros(0, np.int64),
            [0] * len(next(iter(nodes.values()))[2]),
        )
        out = sampler.HeteroSamplerOutput({}, {}, {}, {}, {} if self._disjoint else None, {}, {})
        for kind in dict.fromkeys([*self._layout.node_types, *nodes]):
            ids, batch, out.num_sampled_nodes[kind] = nodes.get(kind, none)
            out.node[kind] = torch.from_numpy(ids)
            if self._disjoint:
                out.batch[kind] = torch.from_numpy(batch)
        columns = {}
        for kind, (index, *own, counts) in zip(self._fanouts, edges, strict=True):
            columns[kind] = self._columns(kind, index, *own)
            out.row[kind], out.col[kind] = columns[kind]["edge_index"]
            out.edge[kind], out.num_sampled_edges[kind] = columns[kind].pop("e_id", None), counts
        if self._type == SubgraphType.induced:
            out.num_sampled_nodes = out.num_sampled_edges = None
        if not self._layout.is_hetero:
            out = _homogeneous(out)
        out.columns = columns
        return out

    def _columns(
        self, kind: EdgeType, index: Ids, weights: Any, ids: Ids, times: Ids
    ) -> dict[str, Any]:
        known, count = self._layout.schema.edges.get(kind), len(index) // 2
        columns: dict[str, Any] = {"edge_index": index.reshape(2, -1)}
        if len(weights) or (known and known.weighted):
            columns[WEIGHT] = weights if len(weights) else np.ones(count, np.float32)
        if len(ids) or (known and known.has_ids and not count):
            columns["e_id"] = ids
        if len(times) or (known and known.has_times and not count):
            columns[self._layout.time_name(kind, self._time_attr) or "time"] = times
        return {name: torch.from_numpy(it) for name, it in columns.items()}

    def _finished(self, out: Any) -> Any:
        if self._type != SubgraphType.bidirectional:
            return out
        if self._layout.is_hetero:
            both = out.to_bidirectional()
            both.columns = {
                it: own for it, own in out.columns.items() if both.row[it] is out.row[it]
            }
            return both
        both = replaced(out, edge=torch.arange(len(out.row))).to_bidirectional()
        both.columns = {
            kind: {name: it[both.edge] for name, it in own.items() if name != "edge_index"}
            | {"edge_index": torch.stack([both.row, both.col])}
            for kind, own in out.columns.items()
        }
        both.edge = None if out.edge is None else out.edge[both.edge]
        return both


def _homogeneous(out: Any) -> Any:
    def only(by_type: Any, otherwise: Any = None) -> Any:
        return next(iter((by_type or {}).values()), otherwise)

    none = torch.zeros(0, dtype=torch.int64)
    ends = only(out.row, none), only(out.col, none)
    rest = out.edge, out.batch, out.num_sampled_nodes, out.num_sampled_edges
    return sampler.SamplerOutput(only(out.node), *ends, *map(only, rest))


def _fanouts(layout: Layout, given: Fanouts) -> dict[EdgeType, list[int | None]]:
    """In the order of the graph's types, which is the order that PyG samples in."""
    values, default = (
        (given.values, given.default) if isinstance(given, NumNeighbors) else (given, None)
    )
    if not isinstance(values, Mapping):
        values, default = {}, values
    named = {layout.edge_type(it): ks for it, ks in values.items()}
    hops = {it: named.get(it, default) for it in [*layout.edge_types, *named]}
    if not all(isinstance(ks, Sequence | np.ndarray | None) for ks in hops.values()):
        raise InvalidInputError(
            f"num_neighbors must be a list with a k for each hop, not {given!r}"
        )
    return {it: [check.fanout(k) for k in ks] for it, ks in hops.items() if ks is not None}

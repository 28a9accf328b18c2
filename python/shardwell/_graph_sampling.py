"""From the arguments of a graph's samplers to the extension's."""

from __future__ import annotations

import json
from collections.abc import Iterable, Mapping
from dataclasses import fields
from typing import TYPE_CHECKING, Any, Literal

from . import _checks, _features, _native
from . import _graph_checks as check
from ._arrays import Ids
from ._errors import InvalidInputError
from ._graph_checks import EDGE_TYPE, Direction, EdgeType
from ._samples import Subgraph, if_kept, or_ones
from ._times import as_window

if TYPE_CHECKING:
    from ._graph import Graph

Strategy = Literal["uniform", "last"]
TimeOf = Literal["edges", "nodes"]
TimeOrder = Literal["forward", "backward"]

# The feature that is a node's time.
NODE_TIME = "time"
# Stands for the time or the weight that an edge was added with.
OWN = ""


class Options:
    """How `sample_neighbors` and `sample_subgraph` draw."""

    def __init__(
        self,
        direction: Direction,
        weighted: bool,
        replace: bool,
        seed: int | None,
        via: int | None,
        times: Any,
        strategy: Strategy,
        window: Any,
        time_of: TimeOf,
    ) -> None:
        self.incoming = check.incoming(direction)
        self.is_temporal = times is not None
        self._weight = OWN if weighted else None
        self._time_of, self._window = time_of, window
        if (strategy, window, time_of) != ("uniform", None, "edges"):
            _checks.choice("strategy", strategy, Strategy)
            _checks.choice("time_of", time_of, TimeOf)
            if times is None:
                raise InvalidInputError("strategy, window and time_of need times")
            window = as_window(window)
        via = None if via is None else _checks.integer("via", via, 0)
        latest = strategy == "last"
        self.native = self.incoming, bool(replace), check.seed(seed), via, latest, window, False

    def times(self, graph: Graph, given: Any, count: int, types: Iterable[EdgeType]) -> Ids:
        return graph._times(given, count, types if self._time_of == "edges" else (), self._window)

    def relation(self, edge_type: EdgeType, has_time: bool = True) -> _native.Relation:
        time = OWN if self.is_temporal and has_time else None
        if time is not None and self._time_of == "nodes":
            time = json.dumps(_features.described(NODE_TIME, self._far(edge_type), "int64"))
        return edge_type, time, self._weight, None

    def _far(self, edge_type: EdgeType) -> str:
        return edge_type[0 if self.incoming else 2]

    def relations(self, graph: Graph, types: list[EdgeType]) -> list[_native.Relation]:
        """Of several types, those without times are sampled whatever the time, as in PyG."""
        if not self.is_temporal or len(types) == 1:
            return [self.relation(it) for it in types]
        schema = graph._schema()
        if self._time_of == "nodes":
            timed = [it for it in types if NODE_TIME in schema.features(self._far(it))]
        else:
            timed = [it for it in types if it in schema.edges and schema.edges[it].has_times]
        return [self.relation(it, it in (timed or types)) for it in types]


def sample_subgraph(
    graph: Graph, seeds: Any, fanouts: Any, edge_type: Any, times: Any, disjoint: bool, how: Options
) -> Subgraph:
    typed = isinstance(seeds, Mapping)
    if isinstance(fanouts, Mapping):
        if edge_type is not None:
            raise InvalidInputError("give the edge types in fanouts or in edge_type, not both")
        hops = {check.edge_type(it): ks for it, ks in fanouts.items()}
    else:
        given = edge_type or (graph.edge_types if typed else EDGE_TYPE)
        hops = dict.fromkeys(check.edge_types(given), fanouts)
    if not all(isinstance(ks, Iterable) for ks in hops.values()):
        raise InvalidInputError(f"fanouts must be a list with a k for each hop, not {fanouts!r}")
    if not typed:
        if len(starts := {it[2 if how.incoming else 0] for it in hops}) != 1:
            raise InvalidInputError("for several node types, give the seeds as {type: ids}")
        seeds = {starts.pop(): seeds}
    ks = ([check.fanout(k) for k in ks] for ks in hops.values())
    is_disjoint = disjoint or how.is_temporal
    nodes, edges = graph._native.sample_subgraph(
        [_seeds(graph, name, ids, times, hops, how) for name, ids in seeds.items()],
        list(zip(how.relations(graph, list(hops)), ks, strict=True)),
        "disjoint" if is_disjoint else "shared",
        how.native,
    )
    found = Subgraph({}, {}, {}, {}, {}, {})
    for name, (ids, batch, _) in nodes.items():
        found.nodes[name], found.batch[name] = ids, batch if is_disjoint else None
    for kind, (index, weights, edge_ids, edge_times, _) in zip(hops, edges, strict=True):
        count = len(index) // 2
        found.edge_index[kind], found.weights[kind] = index.reshape(2, -1), or_ones(weights, count)
        found.edge_ids[kind], found.times[kind] = (
            if_kept(edge_ids, count),
            if_kept(edge_times, count),
        )
    if typed or len(nodes) > 1 or len(hops) > 1:
        return found
    return Subgraph(*(next(iter(getattr(found, it.name).values())) for it in fields(found)))


def _seeds(
    graph: Graph, name: Any, given: Any, times: Any, types: Iterable[EdgeType], how: Options
) -> _native.Seeds:
    if all(check.node_type(name) not in it[::2] for it in types):
        raise InvalidInputError(f'no edge type of the call has the seeds\' type, "{name}"')
    ids = check.flat(given)
    if isinstance(times, Mapping) and name not in times:
        raise InvalidInputError(f"times has none for the seeds of type {name!r}")
    own = times[name] if isinstance(times, Mapping) else times
    return name, ids, None if times is None else how.times(graph, own, len(ids), types)

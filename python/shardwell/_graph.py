"""The handle to a graph."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from . import _checks, _features, _frames, _native
from . import _graph_checks as check
from ._arrays import Ids, as_ids
from ._errors import InvalidInputError
from ._graph_checks import EDGE_TYPE, NODE_TYPE, Column, Direction, EdgeType, IdKind, Owner
from ._graph_sampling import NODE_TIME, Options, Strategy, TimeOf, TimeOrder, sample_subgraph
from ._graph_schema import FeatureType, Schema
from ._samples import Edges, Neighbors, Subgraph, Walks, if_kept, or_ones
from ._times import as_times, as_window, check_units

if TYPE_CHECKING:
    from ._cluster import Cluster


class Graph:
    """Nodes and edges with types, weights, times and features, from `Cluster.graph`.

    Ids are any 64 bits, scoped by node type. A write is applied once, and one that is refused
    changes nothing. The same graph, call and `seed` always give the same sample.
    """

    def __init__(self, cluster: Cluster, name: str, in_edges: bool | None = None) -> None:
        self._cluster, self._name = cluster, name
        self._native = _native.Graph(cluster._native, name, in_edges)

    @property
    def name(self) -> str:
        """The graph's name."""
        return self._name

    @property
    def node_types(self) -> list[str]:
        """In the order in which they came."""
        return self._schema().node_types

    @property
    def edge_types(self) -> list[EdgeType]:
        """In the order in which they came."""
        return list(self._schema().edges)

    def feature_types(
        self, *, node_type: str = NODE_TYPE, edge_type: EdgeType | None = None
    ) -> dict[str, FeatureType]:
        """By name, the features of one type of nodes, or of edges."""
        owner = check.owner(node_type, edge_type)
        # It raises if there is no such type.
        self.num_edges(edge_type=edge_type) if edge_type else self.num_nodes(node_type=node_type)
        return {
            name: FeatureType(it["dtype"], tuple(it["shape"]), it["ragged"])
            for name, it in self._schema().features(owner).items()
        }

    def load_edges(
        self,
        paths: Any,
        *,
        edge_type: EdgeType = EDGE_TYPE,
        reverse: bool = False,
        undirected: bool = False,
        columns: Sequence[Column] | Mapping[str, Column] | None = None,
        features: Mapping[str, Any] | None = None,
        ids: IdKind = "int",
    ) -> int:
        """Adds and counts the edges in files, folders, globs, a data frame or an Arrow stream.

        `columns` picks the source, the target and perhaps the weight, by name or position. As a
        dict its keys are `src`, `dst`, `weight`, `time`, `edge_id` and those of `features`, which
        is as in `load_nodes`. `reverse` swaps the ends, and `ids="hash"` reads them as names.
        """
        kind = check.edge_type(edge_type)
        types = _features.of_file(features, kind)
        named = check.edge_columns(columns, types)
        loaded = self._native.load_edges(
            _frames.source(paths),
            kind,
            [named.pop(role, None) for role in check.EDGE_ROLES],
            [(it, named.get(name, name)) for name, it in types.items()],
            (bool(reverse), bool(undirected), check.hashes(ids)),
        )
        return _frames.logged(loaded)

    def load_nodes(
        self,
        paths: Any,
        *,
        node_type: str = NODE_TYPE,
        columns: Mapping[str, Column] | None = None,
        features: Mapping[str, Any] | None = None,
        ids: IdKind = "int",
    ) -> int:
        """Adds the nodes of one type in files or a frame, and gives the number that were new.

        `features` maps names to `"string"`, to a dtype for lists, or to `(dtype, *shape)`.
        `columns` says where `id` and any feature are, if not under their own names.
        """
        types = _features.of_file(features, check.node_type(node_type))
        named = check.columns(columns, ["id"], types.keys() - {"id"})
        wanted = [(it, named.get(name, name)) for name, it in types.items()]
        source, hashes = _frames.source(paths), check.hashes(ids)
        return _frames.logged(
            self._native.load_nodes(source, node_type, named.get("id"), wanted, hashes)
        )

    def add_edges(
        self,
        src: ArrayLike,
        dst: ArrayLike,
        weights: ArrayLike | None = None,
        *,
        times: Any = None,
        features: Mapping[str, Any] | None = None,
        edge_ids: ArrayLike | None = None,
        edge_type: EdgeType = EDGE_TYPE,
        undirected: bool = False,
    ) -> None:
        """Adds edges and their ends. `undirected` adds each both ways, and a self-loop once.

        `features` is `{name: values}`, as for `set_features`. A type whose first edges have times,
        features or `edge_ids` keeps an id for each edge, by default the order of adding.
        """
        sources, kind = as_ids(src), check.edge_type(edge_type)
        if not isinstance(features, Mapping | None):
            raise InvalidInputError(f"features must be a dict of values, not {features!r:.80}")
        self._native.add_edges(
            (sources.reshape(-1), check.flat(dst)),
            None if weights is None else check.weights(weights, sources.shape),
            (
                None if times is None else self._times(times, sources.size, [kind]),
                None if edge_ids is None else check.flat(edge_ids),
            ),
            self._encode(features, sources, kind) if features and sources.size else [],
            kind,
            (bool(undirected), False),
        )

    def remove_edges(
        self,
        src: ArrayLike | None = None,
        dst: ArrayLike | None = None,
        *,
        edge_ids: ArrayLike | None = None,
        before: Any = None,
        edge_type: EdgeType = EDGE_TYPE,
        undirected: bool = False,
    ) -> None:
        """Removes edges with their features: every edge from each source to its target, those with
        some ids, or those whose time is earlier than `before`. The nodes stay.
        """
        kind = check.edge_type(edge_type)
        given = [it is not None for it in (src, dst, edge_ids, before)]
        if src is not None and dst is not None and sum(given) == 2:
            self._native.remove_edges((check.flat(src), check.flat(dst)), kind, bool(undirected))
        elif edge_ids is not None and sum(given) == 1 and not undirected:
            self._native.remove_edges_by_id(check.flat(edge_ids), kind)
        elif before is not None and sum(given) == 1 and not undirected:
            self._native.remove_edges_before(int(self._times(before, 1, [kind])[0]), kind)
        else:
            raise InvalidInputError(
                "give src and dst and perhaps undirected, or only edge_ids, or only before"
            )

    def add_nodes(self, ids: ArrayLike, *, times: Any = None, node_type: str = NODE_TYPE) -> None:
        """Adds nodes. One that exists is no error. `times` become their feature `"time"`."""
        flat = check.flat(ids)
        if times is None or not flat.size:
            self._native.add_nodes(flat, check.node_type(node_type))
        else:
            self.set_features(NODE_TIME, flat, as_times(times, flat.size), node_type=node_type)

    def remove_nodes(self, ids: ArrayLike, *, node_type: str = NODE_TYPE) -> None:
        """Removes nodes with their features and edges, in and out. Each call passes over edges."""
        self._native.remove_nodes(check.flat(ids), check.node_type(node_type))

    def clear(self, *, node_type: str | None = None, edge_type: EdgeType | None = None) -> None:
        """Removes a type's nodes with their edges, a type's edges, or with neither everything.

        Their features go too, and may come again in other shapes. The types stay.
        """
        self._empty(node_type, edge_type, drops=False)

    def drop_type(self, *, node_type: str | None = None, edge_type: EdgeType | None = None) -> None:
        """Removes a type with all that it has. A node type takes its edge types with it."""
        if node_type is None and edge_type is None:
            raise InvalidInputError("give node_type or edge_type")
        self._empty(node_type, edge_type, drops=True)

    def drop_feature(
        self, name: str, *, node_type: str = NODE_TYPE, edge_type: EdgeType | None = None
    ) -> None:
        """Removes a feature of nodes, or of edges, with all its values."""
        name = _checks.text("a feature's name", name)
        self._native.drop_feature(name, check.owner(node_type, edge_type))

    def num_nodes(self, *, node_type: str = NODE_TYPE) -> int:
        """The number of nodes of a type."""
        return self._native.num_nodes(check.node_type(node_type))

    def num_edges(self, *, edge_type: EdgeType = EDGE_TYPE) -> int:
        """The number of edges of a type."""
        return self._native.num_edges(check.edge_type(edge_type))

    def degree(
        self, ids: ArrayLike, *, edge_type: EdgeType = EDGE_TYPE, direction: Direction = "out"
    ) -> Ids:
        """Each node's number of edges."""
        array, incoming = as_ids(ids), check.incoming(direction)
        return self._native.degree(array.reshape(-1), check.edge_type(edge_type), incoming).reshape(
            array.shape
        )

    def nodes(
        self, *, node_type: str = NODE_TYPE, start: int = 0, limit: int | None = None, step: int = 1
    ) -> Ids:
        """The ids in ascending order, sliced as `[start::step][:limit]`."""
        limit = None if limit is None else _checks.integer("limit", limit, 0)
        start, step = _checks.integer("start", start, 0), _checks.integer("step", step, 1)
        return self._native.nodes(check.node_type(node_type), start, limit, step)

    def has_nodes(self, ids: ArrayLike, *, node_type: str = NODE_TYPE) -> NDArray[np.bool_]:
        """Whether each id is a node."""
        array = as_ids(ids)
        found = self._native.contains(array.reshape(-1), check.node_type(node_type))
        return found.reshape(array.shape)

    def edges(
        self, *, edge_type: EdgeType = EDGE_TYPE, batch_size: int = 1 << 20
    ) -> Iterator[Edges]:
        """All edges of a type, at most `batch_size` at a time and in no particular order."""
        size = _checks.integer("batch_size", batch_size, 1)
        kind = check.edge_type(edge_type)
        parts = min(1024, self.num_edges(edge_type=kind) // max(size, 1 << 16) + 1)

        def batches(part: int) -> Iterator[Edges]:
            src, dst, weights, ids, times = self._native.edges(kind, part, parts)
            count = len(src)
            whole = src, dst, or_ones(weights, count), if_kept(times, count), if_kept(ids, count)
            for start in range(0, count, size):
                yield Edges._make(it if it is None else it[start : start + size] for it in whole)

        return (batch for part in range(parts) for batch in batches(part))

    def sample_nodes(
        self, k: int, *, node_type: str = NODE_TYPE, replace: bool = False, seed: int | None = None
    ) -> Ids:
        """`k` nodes, uniformly from all servers: distinct, and so at most all, unless `replace`."""
        k = _checks.integer("k", k, 0, 2**31 if replace else 2**63 - 1)
        return self._native.sample_nodes(
            k, check.node_type(node_type), bool(replace), check.seed(seed)
        )

    def sample_neighbors(
        self,
        ids: ArrayLike,
        k: int,
        *,
        edge_type: EdgeType = EDGE_TYPE,
        direction: Direction = "out",
        weighted: bool = False,
        replace: bool = False,
        seed: int | None = None,
        via: int | None = None,
        times: Any = None,
        strategy: Strategy = "uniform",
        window: Any = None,
        time_of: TimeOf = "edges",
    ) -> Neighbors:
        """Up to `k` neighbours of each node, or with -1 all. Repeats are sampled independently.

        Weighted sampling never gives an edge of weight 0, and without replacement draws in
        proportion to the weight that remains. `via` is a server that asks the others.

        With `times`, one for each node or for all, it draws from the edges whose time is at most
        that, and at most `window` earlier. `strategy="last"` takes the latest of them.
        `time_of="nodes"` goes by the neighbours' times instead.
        """
        how = Options(direction, weighted, replace, seed, via, times, strategy, window, time_of)
        flat, relation = check.flat(ids), how.relation(check.edge_type(edge_type))
        at = None if times is None else how.times(self, times, len(flat), [relation[0]])
        return Neighbors(
            *self._native.sample_neighbors(flat, at, check.fanout(k), relation, how.native)
        )

    def sample_subgraph(
        self,
        seeds: ArrayLike | Mapping[str, ArrayLike],
        fanouts: Sequence[int] | Mapping[EdgeType, Sequence[int]],
        *,
        edge_type: EdgeType | Sequence[EdgeType] | None = None,
        direction: Direction = "out",
        weighted: bool = False,
        replace: bool = False,
        seed: int | None = None,
        via: int | None = None,
        disjoint: bool = False,
        times: Any = None,
        strategy: Strategy = "uniform",
        window: Any = None,
        time_of: TimeOf = "edges",
    ) -> Subgraph:
        """Samples one hop for each of `fanouts`, from the nodes that the last hop found.

        For several types, give the seeds as a dict by node type. The edge types are then a list,
        the keys of `fanouts`, or by default all, and the result's fields are dicts.

        `disjoint` gives each seed nodes of its own. `times` implies that: they are the seeds', as
        in `sample_neighbors`, and hold at every hop.
        """
        how = Options(direction, weighted, replace, seed, via, times, strategy, window, time_of)
        return sample_subgraph(self, seeds, fanouts, edge_type, times, bool(disjoint), how)

    def random_walks(
        self,
        starts: ArrayLike,
        length: int,
        *,
        edge_type: EdgeType | Sequence[EdgeType] = EDGE_TYPE,
        weighted: bool = False,
        p: float = 1.0,
        q: float = 1.0,
        seed: int | None = None,
        times: Any = None,
        time_order: TimeOrder = "forward",
        window: Any = None,
    ) -> Walks:
        """A walk of at most `length` nodes from each start, which ends where there is no edge.

        A list of edge types is followed over and over. `p` and `q` are node2vec's. With `times` to
        start at, no edge is earlier than the one before it, or going `"backward"` later, and they
        are at most `window` apart.
        """
        _checks.choice("time_order", time_order, TimeOrder)
        if times is None and (time_order, window) != ("forward", None):
            raise InvalidInputError("time_order and window need times")
        biases = bool(weighted), _checks.real("p", p), _checks.real("q", q)
        how = *biases, check.seed(seed), time_order == "backward", as_window(window)
        length, path = _checks.integer("length", length, 1, 2**31), check.edge_types(edge_type)
        flat = check.flat(starts)
        at = None if times is None else self._times(times, len(flat), path, window)
        return Walks(*self._native.random_walks(flat, at, length, path, how))

    def set_features(
        self,
        name: str | Mapping[str, Any],
        ids: ArrayLike,
        values: Any = None,
        *,
        node_type: str = NODE_TYPE,
        edge_type: EdgeType | None = None,
        ragged: bool = False,
    ) -> None:
        """Sets one feature, or those of a dict `{name: values}`, and adds the nodes if need be.
        With `edge_type`, the ids are those of edges, which must exist.

        A value is an array of a fixed shape, text, bytes, or a list of any length. The first call
        decides which; `ragged` says that lists which are equally long need not stay so.
        """
        if isinstance(name, Mapping) != (values is None):
            raise InvalidInputError("give a name, ids and values, or {name: values} and ids")
        array, given = as_ids(ids), name if isinstance(name, Mapping) else {name: values}
        owner = check.owner(node_type, edge_type)
        if array.size:
            self._native.set_features(array.reshape(-1), self._encode(given, array, owner, ragged))

    def features(
        self,
        name: str | Sequence[str],
        ids: ArrayLike,
        *,
        node_type: str = NODE_TYPE,
        edge_type: EdgeType | None = None,
        default: Any = None,
    ) -> Any:
        """One feature's values, or for a list of names a dict of them, in one request. With
        `edge_type`, the ids are those of edges.

        Those of a fixed shape come as one array, and others as a list. An id without a value
        raises `NotFoundError`, unless there is a `default`: one for all, or a dict by name.
        """
        several, array = isinstance(name, list | tuple), as_ids(ids)
        names = [_checks.text("a feature's name", it) for it in (name if several else [name])]
        defaults = default if isinstance(default, Mapping) else dict.fromkeys(names, default)
        found = self._native.features(names, array.reshape(-1), check.owner(node_type, edge_type))
        values = {
            key: _features.decode(it, array, defaults.get(key))
            for key, it in zip(names, found, strict=True)
        }
        return values if several else values[names[0]]

    def __repr__(self) -> str:
        return f"Graph({self._name!r})"

    def __reduce__(self) -> tuple[Any, ...]:
        return Graph, (self._cluster, self._name)

    def __deepcopy__(self, memo: dict[int, Any]) -> Graph:
        return self

    def _schema(self) -> Schema:
        return Schema(self._native.schema())

    def _times(
        self,
        given: Any,
        count: int,
        types: Iterable[EdgeType],
        window: Any = None,
        what: str = "times",
    ) -> Ids:
        """Times that are to be compared with those of some types of edges."""
        times, edges = as_times(given, count, what), self._schema().edges
        for edge_type in types:
            check_units(edges.get(edge_type), given, times, window)
        return times

    def _encode(
        self, given: Mapping[str, Any], ids: Ids, owner: Owner, ragged: bool = False
    ) -> list[_native.Feature]:
        known = self._schema().features(owner)
        return [
            _features.encode(name, owner, values, ids, known.get(name), ragged)
            for name, values in given.items()
        ]

    def _empty(self, node_type: str | None, edge_type: EdgeType | None, drops: bool) -> None:
        self._native.clear(
            None if node_type is None else check.node_type(node_type),
            None if edge_type is None else check.edge_type(edge_type),
            drops,
        )

"""The handle to a graph."""

from __future__ import annotations

import json
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from numpy.typing import ArrayLike

from . import _checks, _features, _native
from . import _graph_checks as check
from ._arrays import Ids, as_ids, as_rows
from ._errors import InvalidInputError
from ._graph_checks import EDGE_TYPE, NODE_TYPE, Direction, EdgeType, IdKind, Path
from ._samples import Neighbors, Subgraph, Walks

if TYPE_CHECKING:
    from ._cluster import Cluster


class Graph:
    """Nodes and edges with types, weights and features, from `Cluster.graph`.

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

    def load_edges(
        self,
        paths: Path | Iterable[Path],
        *,
        edge_type: EdgeType = EDGE_TYPE,
        reverse: bool = False,
        undirected: bool = False,
        columns: Sequence[int | str] | None = None,
        ids: IdKind = "int",
    ) -> int:
        """Adds the edges in files, folders or globs of text, gzip or Parquet, and counts them.

        `columns` picks the source, the target and perhaps the weight, by name or position.
        `reverse` swaps the ends, and `ids="hash"` reads names through `hash_ids`.
        """
        switches = bool(reverse), bool(undirected), check.hashes(ids)
        return self._native.load_edges(
            check.paths(paths), check.edge_type(edge_type), check.columns(columns), switches
        )

    def load_nodes(
        self,
        paths: Path | Iterable[Path],
        *,
        node_type: str = NODE_TYPE,
        features: Mapping[str, Any] | None = None,
        ids: IdKind = "int",
    ) -> int:
        """Adds the nodes of one type in files, and gives the number that were new.

        `features` maps names to `"string"`, to a dtype for lists, or to `(dtype, length)`.
        """
        kinds = _features.of_file(features, check.node_type(node_type))
        return self._native.load_nodes(check.paths(paths), node_type, kinds, check.hashes(ids))

    def add_edges(
        self,
        src: ArrayLike,
        dst: ArrayLike,
        weights: ArrayLike | None = None,
        *,
        edge_type: EdgeType = EDGE_TYPE,
        undirected: bool = False,
    ) -> None:
        """Adds edges and their ends. `undirected` adds each both ways, and a self-loop once."""
        sources = as_ids(src)
        flat = None if weights is None else as_rows("the weights", weights, sources.shape)
        self._native.add_edges(
            (sources.reshape(-1), check.flat(dst)),
            flat,
            check.edge_type(edge_type),
            bool(undirected),
        )

    def remove_edges(
        self,
        src: ArrayLike,
        dst: ArrayLike,
        *,
        edge_type: EdgeType = EDGE_TYPE,
        undirected: bool = False,
    ) -> None:
        """Removes every edge from each source to its target. The nodes stay."""
        self._native.remove_edges(
            (check.flat(src), check.flat(dst)), check.edge_type(edge_type), bool(undirected)
        )

    def add_nodes(self, ids: ArrayLike, *, node_type: str = NODE_TYPE) -> None:
        """Adds nodes. One that exists is no error."""
        self._native.add_nodes(check.flat(ids), check.node_type(node_type))

    def remove_nodes(self, ids: ArrayLike, *, node_type: str = NODE_TYPE) -> None:
        """Removes nodes with their features and edges, in and out. Each call passes over edges."""
        self._native.remove_nodes(check.flat(ids), check.node_type(node_type))

    def clear(self, *, node_type: str | None = None, edge_type: EdgeType | None = None) -> None:
        """Removes a type's nodes with their edges, a type's edges, or with neither everything."""
        self._native.clear(
            None if node_type is None else check.node_type(node_type),
            None if edge_type is None else check.edge_type(edge_type),
        )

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
    ) -> Neighbors:
        """Up to `k` neighbours of each node, or with -1 all. Repeats are sampled independently.

        Weighted sampling never gives an edge of weight 0, and without replacement draws in
        proportion to the weight that remains. `via` is a server that asks the others.
        """
        how = check.sampling(direction, weighted, replace, seed, via)
        return Neighbors(
            *self._native.sample_neighbors(
                check.flat(ids), check.fanout(k), check.edge_type(edge_type), how
            )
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
    ) -> Subgraph:
        """Samples one hop for each of `fanouts`, from the nodes that the last hop found.

        For several types, give the seeds as a dict by node type. The edge types are then a list,
        the keys of `fanouts`, or by default all, and the result's fields are dicts.
        """
        how, typed = (
            check.sampling(direction, weighted, replace, seed, via),
            isinstance(seeds, Mapping),
        )
        if isinstance(fanouts, Mapping):
            if edge_type is not None:
                raise InvalidInputError("give the edge types in fanouts or in edge_type, not both")
            hops = {check.edge_type(it): ks for it, ks in fanouts.items()}
        else:
            given = edge_type or (list(self._edge_types()) if typed else EDGE_TYPE)
            hops = dict.fromkeys(check.edge_types(given), fanouts)
        if not all(isinstance(ks, Iterable) for ks in hops.values()):
            raise InvalidInputError(
                f"fanouts must be a list with a k for each hop, not {fanouts!r}"
            )
        if not isinstance(seeds, Mapping):
            if len(starts := {it[2 if how[0] else 0] for it in hops}) != 1:
                raise InvalidInputError("for several node types, give the seeds as {type: ids}")
            seeds = {starts.pop(): seeds}
        nodes, edges = self._native.sample_subgraph(
            [(check.node_type(name), check.flat(ids)) for name, ids in seeds.items()],
            [(it, [check.fanout(k) for k in ks]) for it, ks in hops.items()],
            how,
        )
        index = {it: ends.reshape(2, -1) for it, (ends, _) in zip(hops, edges, strict=True)}
        weights = {it: found for it, (_, found) in zip(hops, edges, strict=True)}
        if typed or len(nodes) > 1 or len(hops) > 1:
            return Subgraph(nodes, index, weights)
        return Subgraph(*nodes.values(), *index.values(), *weights.values())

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
    ) -> Walks:
        """A walk of at most `length` nodes from each start, which ends where there is no edge.

        A list of edge types is followed over and over. `p` and `q` are node2vec's.
        """
        how = bool(weighted), _checks.real("p", p), _checks.real("q", q), check.seed(seed)
        length, path = _checks.integer("length", length, 1, 2**31), check.edge_types(edge_type)
        return Walks(*self._native.random_walks(check.flat(starts), length, path, how))

    def set_features(
        self,
        name: str | Mapping[str, Any],
        ids: ArrayLike,
        values: Any = None,
        *,
        node_type: str = NODE_TYPE,
        ragged: bool = False,
    ) -> None:
        """Sets one feature, or those of a dict `{name: values}`, and adds the nodes if need be.

        A node's value is an array of a fixed shape, text, bytes, or a list of any length. The
        first call decides which; `ragged` says that lists which are equally long need not stay so.
        """
        if isinstance(name, Mapping) != (values is None):
            raise InvalidInputError("give a name, ids and values, or {name: values} and ids")
        array, given = as_ids(ids), name if isinstance(name, Mapping) else {name: values}
        known = {
            it["name"]: it
            for it in self._schema()["features"]
            if it["node_type"] == check.node_type(node_type)
        }
        if array.size:
            encoded = [
                _features.encode(key, node_type, it, array, known.get(key), ragged)
                for key, it in given.items()
            ]
            self._native.set_features(array.reshape(-1), encoded)

    def features(
        self,
        name: str | Sequence[str],
        ids: ArrayLike,
        *,
        node_type: str = NODE_TYPE,
        default: Any = None,
    ) -> Any:
        """One feature's values, or for a list of names a dict of them, in one request.

        Those of a fixed shape come as one array, and others as a list. A node without a value
        raises `NotFoundError`, unless there is a `default`: one for all, or a dict by name.
        """
        several, array = isinstance(name, list | tuple), as_ids(ids)
        names = [_checks.text("a feature's name", it) for it in (name if several else [name])]
        defaults = default if isinstance(default, Mapping) else dict.fromkeys(names, default)
        found = zip(
            names,
            self._native.features(names, array.reshape(-1), check.node_type(node_type)),
            strict=True,
        )
        values = {key: _features.decode(it, array, defaults.get(key)) for key, it in found}
        return values if several else values[names[0]]

    def __repr__(self) -> str:
        return f"Graph({self._name!r})"

    def __reduce__(self) -> tuple[Any, ...]:
        return Graph, (self._cluster, self._name)

    def __deepcopy__(self, memo: dict[int, Any]) -> Graph:
        return self

    def _schema(self) -> dict[str, Any]:
        schema: dict[str, Any] = json.loads(self._native.schema())
        return schema

    def _edge_types(self) -> dict[EdgeType, bool]:
        """With whether each is undirected."""
        types = ((it["edge_type"], it["undirected"]) for it in self._schema()["edges"])
        return {(it["source"], it["relation"], it["target"]): both for it, both in types}

"""From PyG's `Data` and `HeteroData` to a graph, and back."""

from __future__ import annotations

import hashlib
import logging
import math
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch_geometric.data import Data, HeteroData

from .. import _features
from .._arrays import Ids, as_ids
from .._cluster import Cluster
from .._errors import InvalidInputError, MemoryFullError, UnavailableError
from .._graph import Graph
from .._graph_checks import EDGE_TYPE, NODE_TYPE, EdgeType, Owner
from .._samples import Edges
from . import _note
from ._layout import WEIGHT, Layout
from ._note import Note
from ._values import Reader

# What the edges' times are usually called.
_TIME_NAMES = ("time", "edge_time", "t", "timestamp")
# About as many bytes go in one write, or fewer if the servers' memory has no room for that.
_WRITE_BYTES, _LEAST_WRITE_BYTES = 64 << 20, 256 << 10


@dataclass
class _Part:
    """One type of nodes or of edges."""

    owner: Owner
    count: int
    features: dict[str, Any]
    ends: Any = None
    weights: Any = None
    times: Any = None


def from_data(
    cluster: Cluster, name: str, data: Data | HeteroData, *, time_attr: str | None = None
) -> Graph:
    """Makes a graph whose loaders give the batches that PyG's give for `data`.

    The ids of nodes and edges are their positions. `time_attr` is the attribute that becomes the
    edges' own times, if it has none of the usual names. A graph that was made from the same data is
    opened, so every worker of a job may call this.
    """
    if not isinstance(data, Data | HeteroData):
        raise InvalidInputError(f"data must be Data or HeteroData, not {type(data).__name__}")
    note = Note(is_hetero=isinstance(data, HeteroData))
    parts = list(_parts(data, note, time_attr))
    if time_attr is not None and not any(time_attr in it for it in data.stores):
        raise InvalidInputError(f"the data has no attribute {time_attr!r}")
    note.check_others()
    digest = _digest(parts, note)
    graph = cluster.graph(name, in_edges=True)
    is_empty = not any(graph.num_nodes(node_type=it) for it in graph.node_types)
    is_first = is_empty and Note.read(graph) is None and graph._native.take_ticket(_note.NAME) == 0
    if is_first or _takes_over(graph, note, is_empty):
        _fill(graph, parts, note, digest)
    elif (Note.read(graph) or Note()).digest != digest or not _has_all(graph, parts):
        raise InvalidInputError(
            f"graph {graph.name!r} exists, and does not hold this data; open it with "
            "cluster.graph, or drop it first"
        )
    return graph


def _parts(data: Any, note: Note, time_attr: str | None) -> Iterator[_Part]:
    """Sorts the attributes as PyG's loaders do. What is not of nodes or edges goes to the note."""
    if note.is_hetero:
        nodes, edges = dict(data.node_items()), dict(data.edge_items())
        note.others[None] = {key: _plain(it) for key, it in data._global_store.items()}
    else:
        nodes, edges = {NODE_TYPE: data._store}, {EDGE_TYPE: data._store}
    for store in edges.values():
        if "edge_index" not in store and ("adj_t" in store or "adj" in store):
            raise InvalidInputError("give the edges as edge_index, and not as a sparse matrix")

    def features(owner: Owner, store: Any) -> dict[str, Any]:
        own = {}
        for key, value in store.items():
            is_of_edges = "edge_index" in store and store.is_edge_attr(key)
            if key in ("num_nodes", "edge_index"):
                continue
            if not is_of_edges and not store.is_node_attr(key):
                note.others.setdefault(owner if note.is_hetero else None, {})[key] = _plain(value)
            elif is_of_edges != isinstance(owner, str):
                own[key] = _by_row(owner, key, value, data.__cat_dim__(key, value, store), note)
        return own

    counts = {kind: store.num_nodes or 0 for kind, store in nodes.items()}
    for kind, store in nodes.items():
        note.counted += [kind] if "num_nodes" in store else []
        yield _Part(kind, counts[kind], features(kind, store))
    for kind, store in edges.items():
        own = features(kind, store)
        if "edge_index" in store or not note.is_hetero:
            ends = _ends(kind, store.get("edge_index", np.zeros((2, 0), int)), counts)
            yield _edge_part(_Part(kind, ends.shape[1], own, ends), kind, note, time_attr)


def _plain(value: Any) -> Any:
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biuf":
        return torch.as_tensor(value)
    return value.detach().cpu().clone() if isinstance(value, torch.Tensor) else value


def _by_row(owner: Owner, name: str, value: Any, axis: Any, note: Note) -> Any:
    """With its nodes or edges along the first axis."""
    if isinstance(value, torch.Tensor):
        if value.layout != torch.strided:
            raise InvalidInputError(f"the attribute {name!r} is sparse; make it dense")
        if value.dtype == torch.bfloat16:
            note.bfloat16.append((owner, name))
            value = value.view(torch.int16)
        value = value.numpy(force=True)
    if isinstance(value, np.ndarray) and value.ndim > 1 and axis != 0:
        note.transposed.append((owner, name))
        return np.moveaxis(value, -1, 0)
    if not isinstance(value, np.ndarray | list | tuple):
        raise InvalidInputError(f"the attribute {name!r} is a {type(value).__name__}, not a tensor")
    return value


def _ends(kind: EdgeType, edge_index: Any, counts: dict[str, int]) -> Ids:
    ends = as_ids(getattr(edge_index, "as_tensor", lambda: edge_index)(), "edge_index")
    if ends.ndim != 2 or len(ends) != 2:
        raise InvalidInputError(f"the edge_index of {kind} has the shape {ends.shape}, not (2, n)")
    for ids, node_type in zip(ends, kind[::2], strict=True):
        count = counts.get(node_type, 0)
        if ids.size and not 0 <= ids.min() <= ids.max() < count:
            raise InvalidInputError(
                f"the edge_index of {kind} has nodes from {ids.min()} to {ids.max()}, and there "
                f"are {count} of type {node_type!r}"
            )
    return ends


def _edge_part(part: _Part, kind: EdgeType, note: Note, time_attr: str | None) -> _Part:
    """Makes the edges' own weights and times of the attributes that can be."""

    def is_column(name: str, dtype: Any) -> bool:
        value = part.features.get(name)
        return isinstance(value, np.ndarray) and value.ndim == 1 and value.dtype == dtype

    weights = part.features.get(WEIGHT, 0)
    if is_column(WEIGHT, np.float32) and (np.isfinite(weights) & ~np.signbit(weights)).all():
        part.weights = part.features.pop(WEIGHT)
    if time_attr in part.features and not is_column(str(time_attr), np.int64):
        raise InvalidInputError(f"the times {time_attr!r} must be an int64 for each edge")
    for name in _TIME_NAMES if time_attr is None else [time_attr]:
        if is_column(name, np.int64):
            part.times, note.time_names[kind] = part.features.pop(name), name
            break
    return part


def _digest(parts: list[_Part], note: Note) -> str:
    digest = hashlib.sha256()

    def add(value: Any) -> None:
        if isinstance(value, torch.Tensor):
            value = value.to_dense().contiguous().reshape(-1).view(torch.uint8).numpy()
        if isinstance(value, np.ndarray) and value.dtype != object:
            digest.update(f"{value.dtype}{value.shape}".encode())
            digest.update(np.ascontiguousarray(value).reshape(-1).view(np.uint8).data)
        elif isinstance(value, dict | list | tuple | np.ndarray):
            digest.update(str(len(value)).encode())
            for item in value.items() if isinstance(value, dict) else value:
                add(item)
        else:
            digest.update(repr(value).encode())

    add([vars(it) for it in (note, *parts)])
    return digest.hexdigest()


def _fill(graph: Graph, parts: list[_Part], note: Note, digest: str) -> None:
    try:
        for part in parts:
            _fill_part(graph, part, note)
        if not _has_all(graph, parts):
            raise UnavailableError(
                f"another process wrote to graph {graph.name!r} while it was being made"
            )
        note.digest = digest
        note.write(graph)
    except BaseException:
        graph._empty(None, None, drops=True)
        raise


def _fill_part(graph: Graph, part: _Part, note: Note) -> None:
    size = sum(getattr(it, "nbytes", 64 * len(it)) for it in part.features.values())
    row_bytes, most, start = 64 + size // max(1, part.count), _WRITE_BYTES, 0
    while True:
        Note(progress=note.progress).write(graph)
        note.progress += 1
        rows, left = max(1, most // row_bytes), part.count - start
        # Servers take a small write of edges for the start of a stream, and keep room for more.
        if most == _WRITE_BYTES and not isinstance(part.owner, str):
            rows = max(rows, start // 8)
        end = start + math.ceil(left / max(1, math.ceil(left / rows)))
        try:
            _write(graph, part, slice(start, end))
            if (start := end) == part.count:
                return
        except MemoryFullError:
            if (most := most // 4) < _LEAST_WRITE_BYTES:
                raise


def _write(graph: Graph, part: _Part, rows: slice) -> None:
    ids, owner = np.arange(rows.start, rows.stop), part.owner
    features = [
        _features.encode(name, owner, values[rows], ids, None, _is_ragged(values))
        for name, values in part.features.items()
    ]
    if not isinstance(owner, str):
        weights, times = (
            None if it is None else np.ascontiguousarray(it[rows])
            for it in (part.weights, part.times)
        )
        ends = part.ends[0, rows], part.ends[1, rows]
        graph._native.add_edges(ends, weights, (times, ids), features, owner, (False, False))
    elif features:
        graph._native.set_features(ids, features)
    else:
        graph.add_nodes(ids, node_type=owner)


def _is_ragged(values: Any) -> bool:
    """A list of lists is, even where one write's happen to be equally long."""
    return isinstance(values, list | tuple) and len(values) > 0 and np.ndim(values[0]) == 1


def _takes_over(graph: Graph, own: Note, is_expected: bool) -> bool:
    """Waits for the process that makes the graph. If that has been silent for the connection's
    timeout, one of those that wait removes what it has left, and is to begin again.
    """
    progress, since = -1, time.monotonic()
    while not (note := Note.read(graph) or Note(progress=-1)).digest:
        if note.progress != progress:
            progress, since = note.progress, time.monotonic()
        if progress < 0 and not is_expected:
            break
        # Each further timeout has a ticket of its own, in case the winner of the last has died too.
        silences = int((time.monotonic() - since) / graph._cluster._timeout)
        if silences and graph._native.take_ticket(f"{_note.NAME} {progress} {silences}") == 0:
            logging.getLogger("shardwell").warning(
                "shardwell: the process that was making graph %r has stopped", graph.name
            )
            own.progress = progress + 1
            Note(progress=own.progress).write(graph)
            for node_type in graph.node_types:
                graph.drop_type(node_type=node_type)
            return True
        is_expected &= progress < 0
        time.sleep(0.05)
    return False


def _has_all(graph: Graph, parts: list[_Part]) -> bool:
    def count(owner: Owner) -> int:
        if isinstance(owner, str):
            return graph.num_nodes(node_type=owner) if owner in graph.node_types else 0
        return graph.num_edges(edge_type=owner) if owner in graph.edge_types else 0

    return all(count(it.owner) == it.count for it in parts)


def ordered_edges(graph: Graph, edge_type: EdgeType) -> Edges:
    """All edges of a type, by their ids, or else by their ends."""
    batches = list(graph.edges(edge_type=edge_type))
    if not batches:
        none = np.zeros(0, np.int64)
        return Edges(none, none, np.zeros(0, np.float32), none, none)
    columns = zip(*batches, strict=True)
    edges = Edges._make(None if it[0] is None else np.concatenate(it) for it in columns)
    order = np.argsort(edges.src if edges.edge_ids is None else edges.edge_ids, kind="stable")
    return Edges._make(None if it is None else it[order] for it in edges)


def are_positions(ids: Ids) -> bool:
    return np.array_equal(ids, np.arange(len(ids)))


def to_data(g: Graph, *, default: Any = None) -> Data | HeteroData:
    """The whole graph, with all its features. It is the inverse of `from_data`.

    Nodes and edges are in the order of their ids, which `n_id` and `e_id` have if they are not the
    positions. `default` is that of `Graph.features`.
    """
    layout = Layout(g)
    data = HeteroData() if layout.is_hetero else Data()
    nodes = {kind: g.nodes(node_type=kind) for kind in layout.node_types}
    for owner, attributes in layout.every_attribute().items():
        store = data[owner] if layout.is_hetero else data
        if isinstance(owner, str):
            ids, name = nodes[owner], "n_id"
            if owner in layout.note.counted or not attributes:
                store.num_nodes = len(ids)
        else:
            ids, name = _put_edges(g, layout, owner, nodes, store), "e_id"
        if not are_positions(ids):
            store[name] = torch.from_numpy(ids)
        reader = Reader(g, owner, attributes, default, layout.note)
        values, gone = reader.read(ids)
        if gone is not None:
            raise _changed(g)
        store.update({name: reader.as_attribute(name, it) for name, it in values.items()})
    put_others(layout, data)
    return data


def _changed(graph: Graph) -> UnavailableError:
    return UnavailableError(f"graph {graph.name!r} changed while it was being read")


def _put_edges(
    graph: Graph, layout: Layout, kind: EdgeType, nodes: dict[str, Ids], store: Any
) -> Ids:
    """Returns their ids, if they have any."""
    edges = ordered_edges(graph, kind)
    ends = []
    for ids, known in [(edges.src, nodes[kind[0]]), (edges.dst, nodes[kind[2]])]:
        ends.append(known.searchsorted(ids))
        if len(ids) and not (len(known) and (known.take(ends[-1], mode="clip") == ids).all()):
            raise _changed(graph)
    store.edge_index = torch.from_numpy(np.stack(ends))
    if (edges.weights != 1).any() or getattr(layout.schema.edges.get(kind), "weighted", False):
        store[WEIGHT] = torch.from_numpy(edges.weights)
    if name := layout.time_name(kind):
        store[name] = torch.from_numpy(edges.times)
    return np.zeros(0, np.int64) if edges.edge_ids is None else edges.edge_ids


def put_others(layout: Layout, data: Any) -> None:
    """Gives it the attributes that are not of nodes or edges."""
    for owner, others in layout.note.others.items():
        store = data if owner is None else data[owner]
        for name, value in others.items():
            store[name] = value

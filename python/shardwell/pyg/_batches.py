"""From a sampler's output to a batch with attributes."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import accumulate, compress, pairwise
from typing import Any

import numpy as np
import torch
from torch_geometric.data import Data, HeteroData
from torch_geometric.sampler import HeteroSamplerOutput

from .._errors import InvalidInputError
from .._graph import Graph
from .._graph_checks import EdgeType, Owner, flat
from ._convert import put_others
from ._layout import Layout
from ._values import Reader


@dataclass
class Part:
    """A batch's nodes or edges of one type."""

    # Tensors that have an entry for each along their last axis, and then their features.
    columns: dict[str, Any]
    counts: list[int] | None
    values: dict[str, Any] = field(default_factory=dict)
    # Which of them are still in the graph, once some are known not to be.
    kept: Any = None

    def keep(self, kept: Any) -> None:
        self.columns = {name: it[..., kept] for name, it in self.columns.items()}
        self.values = {
            name: it[kept.numpy()] if isinstance(it, np.ndarray) else list(compress(it, kept))
            for name, it in self.values.items()
        }
        if self.counts is not None:
            bounds = pairwise(accumulate(self.counts, initial=0))
            self.counts = [int(kept[start:end].sum()) for start, end in bounds]


class Batches:
    def __init__(
        self, graph: Graph, layout: Layout, features: Mapping[Any, Any] | None, default: Any
    ) -> None:
        self._layout = layout
        self.readers = {
            owner: Reader(graph, owner, attributes, default, layout.note)
            for owner, attributes in layout.attributes(features).items()
            if attributes
        }

    def read(self, out: Any) -> dict[Owner, Part]:
        """The parts of a sampler's output, with their features."""
        parts = self._parts(out)
        for owner, part in parts.items():
            ids = part.columns.get("n_id" if isinstance(owner, str) else "e_id")
            if owner in self.readers and ids is not None:
                part.values, gone = self.readers[owner].read(flat(ids))
                part.kept = None if gone is None else torch.from_numpy(~gone)
        return parts

    def _parts(self, out: Any) -> dict[Owner, Part]:
        def by_type(name: str, types: list[Any]) -> dict[Any, Any]:
            value = getattr(out, name)
            is_typed = isinstance(out, HeteroSamplerOutput) or value is None
            return value or {} if is_typed else dict.fromkeys(types, value)

        nodes, batch, counts = (
            by_type(it, self._layout.node_types) for it in ("node", "batch", "num_sampled_nodes")
        )
        parts: dict[Owner, Part] = {
            kind: Part(_given(n_id=ids, batch=batch.get(kind)), counts.get(kind))
            for kind, ids in nodes.items()
        }
        rows, cols, ids, counts = (
            by_type(it, self._layout.edge_types)
            for it in ("row", "col", "edge", "num_sampled_edges")
        )
        for kind, row in rows.items():
            own = getattr(out, "columns", {}).get(kind, {})
            columns = _with_index(own, row, cols[kind]) | _given(e_id=ids.get(kind))
            parts[kind] = Part(columns, counts.get(kind))
        return parts

    def data(self, parts: dict[Owner, Part], custom_cls: Any) -> Any:
        layout = self._layout
        data = (custom_cls or (HeteroData if layout.is_hetero else Data))()
        put_others(layout, data)
        if not layout.is_hetero:
            data.edge_index = torch.zeros(2, 0, dtype=torch.int64)
        for owner, part in parts.items():
            store = data[owner] if layout.is_hetero else data
            is_of_nodes = isinstance(owner, str)
            if is_of_nodes and (
                owner in layout.note.counted or "x" not in part.values or not layout.is_converted
            ):
                store.num_nodes = len(part.columns["n_id"])
            store["num_sampled_nodes" if is_of_nodes else "num_sampled_edges"] = part.counts
            for name, column in part.columns.items():
                store[name] = column
            for name, values in part.values.items():
                if name not in ("batch", "edge_index") or name not in part.columns:
                    store[name] = self.readers[owner].as_attribute(name, values)
        return data


def _given(**columns: Any) -> dict[str, Any]:
    return {name: it for name, it in columns.items() if it is not None}


def _with_index(own: dict[str, Any], row: Any, col: Any) -> dict[str, Any]:
    """The sampler's columns, whose `edge_index` is no copy unless a transform has replaced it."""
    index = own.get("edge_index")
    if index is not None and all(
        it.is_set_to(its) or torch.equal(it, its) for it, its in zip((row, col), index, strict=True)
    ):
        return own
    if len(own) > 1 and len(row) != own["edge_index"].shape[1]:
        raise InvalidInputError(
            "transform_sampler_output has changed the number of edges, which have weights or "
            "times; change the batch with transform instead"
        )
    return own | {"edge_index": torch.stack([row, col])}


def prune(parts: dict[Owner, Part]) -> dict[str, Any]:
    """Takes out what is not `kept`, and the edges of such nodes. Returns the new positions."""
    nodes = {kind: part for kind, part in parts.items() if isinstance(kind, str)}
    kept = {kind: kept_in(part) for kind, part in nodes.items()}
    positions = {kind: its.cumsum(0) - 1 for kind, its in kept.items()}
    edges: dict[EdgeType, Part] = {
        it: part for it, part in parts.items() if not isinstance(it, str)
    }
    for (source, _, target), part in edges.items():
        row, col = part.columns["edge_index"]
        part.columns = part.columns | {
            "edge_index": torch.stack([positions[source][row], positions[target][col]])
        }
        part.keep(kept_in(part) & kept[source][row] & kept[target][col])
    for kind, part in nodes.items():
        part.keep(kept[kind])
    return positions


def kept_in(part: Part) -> Any:
    count = next(iter(part.columns.values())).shape[-1]
    return torch.ones(count, dtype=torch.bool) if part.kept is None else part.kept


def drop_subgraphs(parts: dict[Owner, Part], kept_seeds: Any) -> None:
    """In a disjoint batch, the nodes of a seed that has gone go too. The rest are renumbered."""
    for part in parts.values():
        if (batch := part.columns.get("batch")) is not None:
            part.kept = kept_in(part) & kept_seeds[batch]
            part.columns["batch"] = (kept_seeds.cumsum(0) - 1)[batch]

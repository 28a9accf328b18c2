"""Reads the attributes of a batch's nodes and edges."""

from __future__ import annotations

import json
import time
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from .. import _features
from .._arrays import Ids
from .._errors import InvalidInputError
from .._graph import Graph
from .._graph_checks import Owner
from .._graph_schema import Described
from ._note import Note

Mask = NDArray[np.bool_]

# How long a value may be on its way, behind a write that keeps the graph busy.
_WRITE_SECONDS = 30


class Reader:
    """Reads some features of one type. `default` is that of `Graph.features`."""

    def __init__(
        self, graph: Graph, owner: Owner, attributes: dict[str, Described], default: Any, note: Note
    ) -> None:
        self._graph, self._owner, self._attributes, self._note = graph, owner, attributes, note
        self._fixed = [name for name, it in attributes.items() if not it["ragged"]]
        self._ragged = [name for name, it in attributes.items() if it["ragged"]]
        self._request = json.dumps([attributes[name] for name in self._fixed])
        names = {attribute: it["name"] for attribute, it in attributes.items()}
        self._defaults = {
            attribute: default.get(name) if isinstance(default, Mapping) else default
            for attribute, name in names.items()
        }

    def read(self, ids: Ids) -> tuple[dict[str, Any], Mask | None]:
        """The attributes, and which ids are of nodes or edges that have gone, if any are.

        A write is applied server by server. So a value may be missing because its node or edge has
        just been removed, or has just come. One that is missing for good raises.
        """
        values, lacking = self._read(ids)
        if not lacking:
            return values, None
        gone = np.zeros(len(ids), bool)
        deadline, is_quiet = time.monotonic() + _WRITE_SECONDS, False
        while lacking:
            at = np.flatnonzero(np.logical_or.reduce(list(lacking.values())) & ~gone)
            gone[at] = ~self._graph._native.contains(ids[at], self._owner)
            if gone[at].all():
                break
            if is_quiet or time.monotonic() > deadline:
                first = at[gone[at].argmin()]
                attribute = next(name for name, absent in lacking.items() if absent[first])
                raise _features.missing(self._attributes[attribute], ids[first])
            is_quiet = not any(
                it["staged_steps"] for it in self._graph._cluster.status()["servers"]
            )
            values, lacking = self._read(ids)
        return values, gone if gone.any() else None

    @property
    def needs_values(self) -> bool:
        return any(default is None for default in self._defaults.values())

    def as_attribute(self, attribute: str, values: Any) -> Any:
        """As it was in the data that the graph was made from."""
        if not isinstance(values, np.ndarray):
            return values
        tensor, key = torch.from_numpy(values), (self._owner, self._attributes[attribute]["name"])
        tensor = tensor.view(torch.bfloat16) if key in self._note.bfloat16 else tensor
        return tensor.movedim(0, -1).contiguous() if key in self._note.transposed else tensor

    def _read(self, ids: Ids) -> tuple[dict[str, Any], dict[str, Mask]]:
        """The values, and where an attribute without a default lacks any."""
        values: dict[str, Any] = {}
        absent = {}
        found = self._graph._native.feature_rows(self._request, ids) if self._fixed else []
        for attribute, (rows, present) in zip(self._fixed, found, strict=True):
            feature = self._attributes[attribute]
            values[attribute] = rows.view(feature["dtype"]).reshape(len(ids), *feature["shape"])
            if not present.all():
                absent[attribute] = present == 0
                self._fill(attribute, values[attribute], absent[attribute])
        names = [self._attributes[it]["name"] for it in self._ragged]
        lists = self._graph._native.features(names, ids, self._owner) if names else []
        for attribute, its in zip(self._ragged, lists, strict=True):
            default = self._defaults[attribute]
            values[attribute] = _features.decode(its, ids, "" if default is None else default)
            if (its[1] < 0).any():
                absent[attribute] = its[1] < 0
        return values, {name: it for name, it in absent.items() if self._defaults[name] is None}

    def _fill(self, attribute: str, rows: NDArray[Any], absent: Mask) -> None:
        try:
            if self._defaults[attribute] is not None:
                rows[absent] = self._defaults[attribute]
        except (TypeError, ValueError, OverflowError) as error:
            name = self._attributes[attribute]["name"]
            raise InvalidInputError(f"the default does not fit feature {name!r}: {error}") from None

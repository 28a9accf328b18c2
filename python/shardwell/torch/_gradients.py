"""The gradients of one table's rows, from `backward()` until they are discarded."""

from __future__ import annotations

import threading
from typing import NamedTuple

import numpy as np
import torch

from .. import _native
from .._arrays import Ids, Rows
from ._binding import Binding

# More lookups than this are merged, so that long accumulation holds each row about once.
_MOST_PARTS = 32


def flat(tensor: torch.Tensor) -> Rows:
    """The tensor's numbers in one row: without a copy, if it is contiguous and on the CPU."""
    is_plain = tensor.is_cpu and not tensor.requires_grad and not tensor.is_neg()
    return tensor.contiguous().numpy(force=not is_plain).reshape(-1)


class Part(NamedTuple):
    """The distinct ids of one lookup or of several, and a float32 gradient for each."""

    distinct: _native.Distinct
    values: torch.Tensor
    # How often each id occurred and was clicked, with whether any clicks were given. It is absent
    # if `distinct` itself tells all.
    tallies: tuple[Rows, bool] | None = None

    def counts(self) -> Rows:
        return self.tallies[0] if self.tallies else self.distinct.tallies(None)

    def has_clicks(self) -> bool:
        return self.tallies is not None and self.tallies[1]


def part_of(
    binding: Binding, ids: Ids, values: Rows, tallies: Rows | None = None, has_clicks: bool = False
) -> Part:
    """Sums the flat values, and the tallies, of each repeated id."""
    distinct, dim = binding.cluster._native.distinct(ids, None), binding.table.dim
    [sums] = _native.collect([(distinct, dim, values, None)])
    part = Part(distinct, torch.from_numpy(sums.reshape(-1, dim)))
    if tallies is None:
        return part
    [counts] = _native.collect([(distinct, 2, tallies, None)])
    return part._replace(tallies=(counts, has_clicks))


def merge(binding: Binding, parts: list[Part]) -> Part:
    if len(parts) == 1:
        return parts[0]
    merged = part_of(
        binding,
        np.concatenate([np.empty(0, np.int64), *(it.distinct.ids() for it in parts)]),
        np.concatenate([np.empty(0, np.float32), *(flat(it.values) for it in parts)]),
        np.concatenate([np.empty(0, np.float32), *(it.counts() for it in parts)]),
        any(it.has_clicks() for it in parts),
    )
    return merged._replace(values=merged.values.to(parts[0].values.device)) if parts else merged


class Sum:
    """One gradient of a table, in parts that are merged when it is read."""

    __slots__ = ("binding", "parts")
    # Threads that share a model may run their backward passes at once.
    _lock = threading.RLock()

    def __init__(self, binding: Binding, parts: list[Part]) -> None:
        self.binding = binding
        self.parts = parts

    def add(self, parts: list[Part]) -> None:
        with self._lock:
            self.parts += parts
            if len(self.parts) > _MOST_PARTS:
                self.merged()

    def merged(self) -> Part:
        """It has each id once."""
        if len(self.parts) != 1:
            with self._lock:
                self.parts = [merge(self.binding, self.parts)]
        return self.parts[0]


class Slot:
    """Where a weight's gradient is. Weights of one table that train together share one."""

    __slots__ = ("owner", "sum")

    def __init__(self, owner: int) -> None:
        # The `id` of the one weight that shows it as its `grad`, so that it is counted once.
        self.owner = owner
        self.sum: Sum | None = None

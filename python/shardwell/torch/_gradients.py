"""The gradients of one table's rows, from `backward()` until they are discarded."""

from __future__ import annotations

import threading
from collections.abc import Sequence
from itertools import chain
from operator import attrgetter
from typing import NamedTuple

import numpy as np
import torch

from .. import _native
from .._arrays import Ids, Rows
from ._binding import Binding
from ._bulk import set_all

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
    sums = torch.from_numpy(distinct.reduce(dim, values).reshape(-1, dim))
    return Part(
        distinct, sums, None if tallies is None else (distinct.reduce(2, tallies), has_clicks)
    )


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
    """Where a weight's gradient is. Weights of one table that train together share one.

    A plan leaves its gradients in the extension, where a step finds them. They come here if read.
    """

    __slots__ = ("binding", "feeds", "held", "owner")

    def __init__(self, owner: int, binding: Binding) -> None:
        # The `id` of the one weight that shows it as its `grad`, so that it is counted once.
        self.owner = owner
        self.binding = binding
        # The part of the gradient that is here.
        self.held: Sum | None = None
        # Where plans leave the rest.
        self.feeds: tuple[_native.Feed, ...] = ()

    @property
    def sum(self) -> Sum | None:
        """All of the gradient."""
        for pending, feature in self.feeds:
            for distinct, values, tallies in pending.take(feature):
                rows = torch.from_numpy(values.reshape(-1, self.binding.table.dim))
                self.held = self.held or Sum(self.binding, [])
                self.held.add([Part(distinct, rows, None if tallies is None else (tallies, False))])
        return self.held

    @sum.setter
    def sum(self, sum: Sum | None) -> None:
        if self.feeds:
            _native.discard(self.feeds)
        self.held = sum

    def has_sum(self) -> bool:
        return self.held is not None or any(pending.has(at) for pending, at in self.feeds)


held_of = attrgetter("held")
feeds_of = attrgetter("feeds")


def discard(slots: Sequence[Slot]) -> None:
    """Sets each one's `sum` to `None`."""
    _native.discard(list(chain.from_iterable(map(feeds_of, slots))))
    set_all(slots, "held", None)

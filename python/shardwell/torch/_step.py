"""What a step sends for its tables. An optimizer keeps it for as long as nothing has changed."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import compress
from operator import attrgetter
from typing import Any

import numpy as np
import torch

from .. import _native
from .._errors import MemoryFullError
from ._bulk import flatten
from ._device import to_host
from ._fetch import by_cluster
from ._gradients import flat, held_of
from ._revision import Watch
from ._stand_in import as_plain
from ._stepping import Stepping
from ._weight import Weight

_traits_of = attrgetter(
    *("requires_grad", "_slot.owner", "_slot.feeds", "_slot"),
    *("_binding.table", "_binding.token", "_binding.adopts", "_binding.replicas", "_binding.job"),
)
aliases_of = attrgetter("_binding.aliases")
binding_of = attrgetter("_binding")
# An optimizer's parameter groups, and its state.
Tuned = tuple[list[dict[str, Any]], dict[Any, Any]]


class Share:
    """The tables of one connection."""

    def __init__(self, steppings: list[Stepping]) -> None:
        self.steppings = steppings
        self.slots = [stepping.weight._slot for stepping in steppings]
        fed = [it for it in steppings if it.weight._slot.feeds]
        rules = [(it.weight.table._native, it.sent, it.weight._slot.feeds) for it in fed]
        self._rules = _native.Rules(rules) if rules else None

    def update(self) -> tuple[_native.Rules | None, list[_native.RowsUpdate]]:
        """The gradients that plans have left pending, and those that are held here."""
        held = compress(self.steppings, map(held_of, self.slots))
        return self._rules, rows_updates([(stepping, 1.0) for stepping in held])


class Step:
    """Tables whose rows have the optimizer's state, with their rules."""

    def __init__(self, steppings: list[Stepping]) -> None:
        self.steppings = steppings
        self.weights = [stepping.weight for stepping in steppings]
        groups = by_cluster(weight.table for weight in self.weights)
        self.shares = {it: Share([steppings[at] for at in its]) for it, its in groups}
        self._basis: tuple[list[Any], _native.Snapshot, Watch, list[Weight]] | None = None

    def keep(self, weights: list[Weight], optimizers: Sequence[Tuned]) -> None:
        """Lets it be used again, unless a group has a setting that can change in place."""
        groups = [group for its, _ in optimizers for group in its]
        settings = [it for group in groups for name, it in group.items() if "param" not in name]
        numbers = flatten(it if isinstance(it, tuple) else (it,) for it in settings)
        params = [group["params"] for group in groups]
        states = [state for _, state in optimizers]
        if any(isinstance(it, torch.Tensor | np.ndarray | list) for it in numbers) or not all(
            isinstance(it, list) for it in [*params, *(its for its, _ in optimizers)]
        ):
            return
        entries = [state[weight] for state in states for weight in weights if weight in state]
        dicts, lists = [*groups, *states, *entries], [*params, *(its for its, _ in optimizers)]
        snapshot = _native.Snapshot(dicts, lists)
        self._basis = list(flatten(optimizers)), snapshot, Watch(_look_at, weights), weights

    def is_current(self, optimizers: Sequence[Tuned]) -> bool:
        if self._basis is None:
            return False
        containers, snapshot, watch, weights = self._basis
        is_same = _native.are_same(list(flatten(optimizers)), containers)
        return is_same and snapshot.is_current() and watch.is_current(weights)

    def push(self) -> None:
        """One round trip for each connection."""
        full = None
        for cluster, share in self.shares.items():
            try:
                cluster.push_distinct((*share.update(), []))
            except MemoryFullError as error:
                full = error
        if full is not None:
            raise full


def _look_at(weights: Sequence[Weight]) -> list[Any]:
    with as_plain():
        return list(flatten(map(_traits_of, weights)))


def rows_updates(scaled: list[tuple[Stepping, float]]) -> list[_native.RowsUpdate]:
    """What is sent for each table that has a gradient, which is multiplied by its factor."""
    sums = [(it, it.weight._slot.sum, factor) for it, factor in scaled]
    parts = [(it, sum.merged(), factor) for it, sum, factor in sums if sum and sum.parts]
    values = [part.values if factor == 1 else part.values * factor for _, part, factor in parts]
    if not all(it.is_cpu for it in values):
        values = to_host(values)
    return [
        (it.weight._binding.table._native, part.distinct, flat(its), it.sent, part.tallies)
        for (it, part, _), its in zip(parts, values, strict=True)
    ]

"""The gradients of one table's rows, between `backward()` and `step()`."""

import threading
from typing import Any, NamedTuple

import numpy as np
import torch

from .. import _native
from .._arrays import Rows
from .._sparse import SparseTable

# More lookups than this are merged, so that long accumulation holds each row about once.
_MOST_LOOKUPS = 32


def flat(tensor: torch.Tensor) -> Rows:
    """The tensor's numbers in one row: without a copy, if it is contiguous and on the CPU."""
    is_plain = tensor.is_cpu and not tensor.requires_grad and not tensor.is_neg()
    return tensor.contiguous().numpy(force=not is_plain).reshape(-1)


class Seen(NamedTuple):
    """The distinct ids of one lookup or of several, and how often each occurred."""

    distinct: _native.Distinct
    # With whether any clicks were given. Absent if `distinct` itself tells all.
    tallies: tuple[Rows, bool] | None = None

    def counts(self) -> Rows:
        return self.tallies[0] if self.tallies else self.distinct.tallies(None)


class Gradients:
    """Shared by every module of one table, and by its parameter group.

    A lookup counts once a gradient has reached it, so a forward pass alone leaves nothing here.
    """

    def __init__(self, table: SparseTable) -> None:
        self.table = table
        # The list is the group's "params": it is changed in place and never replaced.
        self.leaves: list[torch.Tensor] = []
        self.steps = 0
        self._seen: list[Seen] = []
        self._lock = threading.RLock()

    def add(self, seen: Seen, leaf: torch.Tensor) -> None:
        """Takes note of pulled rows that have received a gradient."""
        with self._lock:
            if not (self.leaves and any(leaf is known for known in self.leaves)):
                self.leaves.append(leaf)
                self._seen.append(seen)
            if len(self.leaves) > _MOST_LOOKUPS:
                self.merge()

    def merge(self) -> tuple[Seen, torch.Tensor] | None:
        """Leaves a single lookup in which each id appears once, and gives its gradient."""
        with self._lock:
            if len(self.leaves) == 1 and (only := self.leaves[0].grad) is not None:
                return self._seen[0], only
            lookups = zip(self._seen, self.leaves, strict=True)
            live = [(seen, leaf.grad) for seen, leaf in lookups if leaf.grad is not None]
            if len(live) <= 1:
                return live[0] if live else None
            ids = np.concatenate([seen.distinct.ids() for seen, _ in live])
            distinct = self.table._cluster._native.distinct(ids, None)
            values = np.concatenate([flat(gradient) for _, gradient in live])
            tallies, dim = np.concatenate([seen.counts() for seen, _ in live]), self.table.dim
            sums, counts = _native.collect(
                [(distinct, dim, values, None), (distinct, 2, tallies, None)]
            )
            gradient = torch.from_numpy(sums.reshape(-1, dim)).to(live[0][1].device)
            # Only the gradient matters from here on, so the rows need no memory.
            leaf = gradient.new_zeros(()).expand(gradient.shape).requires_grad_()
            leaf.grad = gradient
            merged = Seen(distinct, (counts, any(it.tallies and it.tallies[1] for it, _ in live)))
            self.clear()
            self.add(merged, leaf)
            return merged, gradient

    def clear(self) -> None:
        """Discards the gradients."""
        if not self.leaves:
            return
        with self._lock:
            for leaf in self.leaves:
                leaf.grad = None
            self.leaves.clear()
            self._seen.clear()

    def __reduce__(self) -> tuple[Any, ...]:
        # As with a parameter's `grad`, a copy starts without any.
        return Gradients, (self.table,)

"""Plain tensors that act as if they shared a table's memory, as a `state_dict`'s entries must.

Nothing reports a write to a plain tensor. So its rows are compared with a second copy before the
table is used, and when the tensor is released. In turn it is given the rows that a step has moved.
"""

from __future__ import annotations

import os
import threading
import weakref
from collections.abc import Iterable
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch.utils.dlpack import from_dlpack

from .._arrays import Ids
from .._errors import InvalidInputError, ShardwellError
from . import _contents
from ._binding import Binding
from ._stand_in import versioned

if TYPE_CHECKING:
    from ._weight import Weight


class Alias:
    """The rows of some ascending ids, and the tensors over them that callers still hold."""

    def __init__(self, binding: Binding, ids: Ids, rows: torch.Tensor) -> None:
        self._binding = weakref.ref(binding)
        self._pid = os.getpid()
        self._lock = threading.Lock()
        self.ids = ids
        self.rows = rows
        # What `rows` held when it last agreed with the table.
        self._agreed = rows.clone()
        # For each tensor that is held, an empty one that shares its version counter, by `id`.
        self._counters: dict[int, torch.Tensor] = {}
        # The sum of those versions when all rows were last compared.
        self._version: int | None = 0
        # From a write at a release, which had no caller to raise it to.
        self._error: ShardwellError | None = None
        self.stepped_ids: list[Ids] = []

    def lend(self) -> torch.Tensor:
        """A tensor over the rows. Its storage is its own, so the end of its last view is seen."""
        tensor = from_dlpack(self.rows)
        counter = tensor.detach()
        counter.data = self.rows.new_empty(0)
        self._counters[id(counter)] = counter
        weakref.finalize(tensor.untyped_storage(), self._release, id(counter))
        return tensor

    def _release(self, key: int) -> None:
        del self._counters[key]
        self._version = None
        binding = self._binding()
        if binding is None or self._pid != os.getpid():
            return
        # The collector may run this in the middle of another method. The next use then writes.
        if any(alias._lock.locked() for alias in binding.aliases):
            return
        try:
            self.write_edits(None)
        except ShardwellError as error:
            self._error = error.with_traceback(None)
            if self not in binding.aliases:
                binding.aliases += (self,)

    def write_edits(self, ids: Ids | None) -> None:
        """Sends the table what has been changed here, at least for these ids."""
        binding = self._binding()
        if binding is None or self not in binding.aliases:
            return
        if not self._counters:
            binding.aliases = tuple(it for it in binding.aliases if it is not self)
        if (error := self._error) is not None:
            self._error = None
            raise error
        with self._lock:
            changed = self._changed(ids)
            if not len(changed):
                return
            try:
                self._write(binding, changed)
            except InvalidInputError:
                self.rows[changed] = self._agreed[changed]
                raise
        binding.outdate(self.ids[changed.numpy()])

    def _changed(self, ids: Ids | None) -> torch.Tensor:
        """Positions. Writes through `.data` or NumPy count no version, so values decide."""
        version = sum(counter._version for counter in list(self._counters.values()))
        if ids is not None and version == self._version:
            positions = self._positions(ids)
            if torch.equal(self.rows[positions], self._agreed[positions]):
                return positions[:0]
        self._version = version
        return (self.rows != self._agreed).any(dim=1).nonzero()[:, 0].cpu()

    def _write(self, binding: Binding, changed: torch.Tensor) -> None:
        binding.check_is_private()
        ids, rows = self.ids[changed.numpy()], self.rows[changed]
        _contents.check_rows(ids, rows, binding.table.dim)
        if not torch.equal(self._pull(binding, ids), self._agreed[changed]):
            raise InvalidInputError(
                f"rows of table {binding.table.name!r} were changed both in the table and in an "
                "earlier state_dict() or array of it, and the latter change is undone. Take the "
                "state_dict() just before changing it, or change a clone() of it"
            )
        _contents.write(binding.table._native, ids, rows)
        self._agreed[changed] = rows

    def follow(self, ids: Ids | None) -> None:
        """Reads these rows again, or all."""
        binding = self._binding()
        if binding is None or binding.table.dim != self.rows.shape[1]:
            return
        positions = torch.arange(len(self.ids)) if ids is None else self._positions(ids)
        with self._lock:
            rows = self._pull(binding, self.ids[positions.numpy()])
            self.rows[positions] = self._agreed[positions] = rows

    def take(self, rows: torch.Tensor) -> None:
        with self._lock:
            self.rows.copy_(rows)
            self._agreed.copy_(rows)

    def _positions(self, ids: Ids) -> torch.Tensor:
        positions = self.ids.searchsorted(ids).clip(max=len(self.ids) - 1)
        return torch.from_numpy(positions[self.ids[positions] == ids])

    def _pull(self, binding: Binding, ids: Ids) -> torch.Tensor:
        return torch.from_numpy(binding.table._exact().pull(ids)).to(self.rows)


def lend(weight: Weight, ids: torch.Tensor | None, rows: torch.Tensor) -> torch.Tensor:
    """Turns rows that were just read, whose ids count from 0 unless given, into an alias."""
    binding = weight._binding
    with versioned():
        rows = rows.to(weight.device, weight.dtype, copy=rows.is_inference())
        if not len(rows):
            return rows
        array = np.arange(len(rows), dtype=np.int64) if ids is None else ids.numpy().copy()
        for alias in binding.aliases:
            is_alike = (alias.rows.dtype, alias.rows.device) == (rows.dtype, rows.device)
            if is_alike and alias.rows.shape == rows.shape and np.array_equal(alias.ids, array):
                alias.take(rows)
                break
        else:
            alias = Alias(binding, array, rows)
        tensor = alias.lend()
    if alias not in binding.aliases:
        binding.aliases += (alias,)
    return tensor


def is_alias(binding: Binding, rows: object) -> bool:
    """Whether the tensor is one that `lend` gave for this table."""
    return type(rows) is torch.Tensor and any(
        (rows.shape, rows.dtype) == (alias.rows.shape, alias.rows.dtype)
        and rows.is_contiguous()
        and rows.data_ptr() == alias.rows.data_ptr()
        for alias in binding.aliases
    )


def before_step(weights: Iterable[Weight]) -> None:
    """Writes the edits that the step must start from, and notes the rows that it will move."""
    for weight in weights:
        if weight._binding.aliases and weight._slot.sum is not None:
            ids = weight._slot.sum.merged().distinct.ids()
            weight._binding.write_edits(ids)
            for alias in weight._binding.aliases:
                alias.stepped_ids.append(ids)


def after_step(weights: Iterable[Weight]) -> None:
    for weight in weights:
        for alias in weight._binding.aliases:
            if alias.stepped_ids:
                alias.follow(np.concatenate(alias.stepped_ids))
                alias.stepped_ids.clear()

"""What gives a parameter new memory: `weight.data = rows`, and a cast of its module."""

from __future__ import annotations

import numpy as np
import torch

from .._errors import InvalidInputError
from . import _contents
from ._weight import Detached, Weight


def set_data(weight: Weight, source: torch.Tensor) -> None:
    """The table takes these rows, and their number as its size."""
    binding, dim = weight._binding, weight.table.dim
    if source.ndim != 2 or source.shape[1] != dim:
        raise InvalidInputError(
            f"table {weight.table.name!r} has rows of {dim} numbers, so it cannot take the shape "
            f"{tuple(source.shape)}. Assign the tensor before convert()"
        )
    old = Detached.of(weight)._copy("weight.data = rows").tensor
    rows = source.detach().clone()
    ids = _contents.check_rows(None, rows, dim)
    is_same = old.shape == rows.shape and torch.equal(old, rows.to(old.device))
    if not is_same:
        weight._check_writable()
    _leave_old_rows_to_views(weight)
    if not is_same:
        removed = np.arange(len(rows), len(old), dtype=np.int64)
        _contents.replace_rows(binding, ids, rows, removed)
        binding.size = len(rows)
    if isinstance(source, Detached) and source._weight._holds_old_rows:
        weight._add_view(source)
    weight._move(rows.dtype, rows.device)


def _leave_old_rows_to_views(weight: Weight) -> None:
    """`backup = weight.data` keeps the memory that the parameter gives up."""
    binding = weight._binding
    if views := list(weight._views.values()):
        keeper = Weight.of(binding.snapshot(), False, weight.dtype, weight.device)
        keeper._holds_old_rows = True
        keeper._binding.version = binding.version
        for view in views:
            keeper._add_view(view)
    binding.aliases = ()


def cast(weight: Weight, dtype: torch.dtype, device: torch.device) -> None:
    """Lookups round to a narrow dtype, so the rows need rounding only when it is left."""
    binding, old = weight._binding, weight.dtype
    binding.write_edits()
    binding.aliases = ()
    # Other programs may be using a table that has a name, and other ranks that of a job.
    if dtype != old and old.itemsize < 4 and binding.is_temporary and not binding.is_in_job:
        binding.fork()
        _round(weight, old)
    weight._move(dtype, device)


def _round(weight: Weight, dtype: torch.dtype) -> None:
    binding, table = weight._binding, weight.table
    ids = _contents.written_ids(table)
    if 4 * weight.numel() <= _contents.MOST_BYTES:
        ids = _contents.with_unwritten(binding, np.sort(ids))
    try:
        for chunk in _contents.chunks(len(ids), table.dim):
            rows = torch.from_numpy(table._exact().pull(ids[chunk])).to(dtype)
            _contents.write(table._native, ids[chunk], rows)
    finally:
        binding.outdate()

"""A table's rows as tensors, looked up and pooled with operators that ONNX has too."""

from __future__ import annotations

import itertools
import math
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from .._arrays import Ids, Rows, as_ids
from .._errors import InvalidInputError, NotFoundError
from ._initial_values import initial_rows


def is_recorded() -> bool:
    """Whether a graph is being made, whose steps must not depend on the values in tensors."""
    return torch.compiler.is_compiling() or bool(torch.jit.is_tracing())  # type: ignore[attr-defined, no-untyped-call]


def id_tensor(ids: Any, what: str = "ids") -> Tensor:
    if not isinstance(ids, Tensor):
        return torch.tensor(as_ids(ids, what))
    if (ids.is_floating_point() or ids.is_complex() or ids.dtype is torch.bool) and ids.numel():
        raise InvalidInputError(f"{what} must be integers, not {ids.dtype}")
    return ids.long()


class FrozenTable(torch.nn.Module):
    """The first `counted` ids have their rows in the modules' `weight`. All others are here.

    ONNX has no search in a sorted array. So the ids are in buckets by their remainder, and a few
    steps of bisection find an id in its bucket.
    """

    ids: Tensor
    starts: Tensor
    # One for each id, and then one of zeros.
    rows: Tensor
    # Which of the counted ids have a row, unless all do.
    written: Tensor | None

    def __init__(
        self, name: str, settings: dict[str, Any], ids: Ids, rows: Rows, counted: int
    ) -> None:
        super().__init__()
        self.name, self.dim, self.counted = name, rows.shape[1], counted
        self._settings = settings
        is_counted = (ids >= 0) & (ids < counted)
        written = np.zeros(counted, bool)
        written[ids[is_counted]] = True
        self.register_buffer("written", None if written.all() else torch.tensor(written))

        others = np.flatnonzero(~is_counted)
        self.count, self.modulus = len(others), _prime_from(len(others))
        buckets = ids[others] % self.modulus
        order = others[np.lexsort((ids[others], buckets))]
        sizes = np.bincount(buckets, minlength=self.modulus)
        self.steps = max(int(sizes.max()) - 1, 0).bit_length()
        # No step reaches beyond the padding.
        self.register_buffer("ids", torch.tensor(np.pad(ids[order], (0, 2**self.steps))))
        self.register_buffer("starts", torch.tensor(np.pad(sizes.cumsum(), (1, 0))))
        self.register_buffer("rows", torch.zeros(self.count + 1, self.dim, dtype=torch.float32))
        np.take(rows, order, axis=0, out=self.rows.numpy()[:-1], mode="clip")

    def forward(self, ids: Tensor, weight: Tensor, missing: str, padding: int | None) -> Tensor:
        """Each id's row in float32. Without a row, `padding` reads as zeros."""
        positions = self._find(ids)
        rows, absent = functional.embedding(positions, self.rows).float(), positions == self.count
        if self.counted:
            inside = (ids >= 0) & (ids < self.counted)
            positions = torch.where(inside, ids, 0)
            if self.written is not None:
                inside = inside & self.written[positions]
            rows = torch.where(inside.unsqueeze(-1), functional.embedding(positions, weight), rows)
            absent = absent & ~inside
        if missing == "zeros" or (missing == "init" and self._settings["admit_after"] > 1):
            return rows
        if padding is not None:
            absent = absent & (ids != padding)
        if is_recorded():
            if missing == "init":
                return torch.where(absent.unsqueeze(-1), initial_rows(ids, self._settings), rows)
            # ONNX drops assertions, but refuses an index that is out of bounds.
            return rows + functional.embedding(absent.long(), self.rows[-1:])
        if absent.any():
            if missing == "error":
                raise NotFoundError(f"table {self.name!r} has no row for id {ids[absent][0]}")
            rows[absent] = initial_rows(ids[absent], self._settings)
        return rows

    def extra_repr(self) -> str:
        return repr(self.name)

    def _find(self, ids: Tensor) -> Tensor:
        """Each id's position among the rows, or that of the zeros."""
        if not self.count:
            return torch.zeros_like(ids)
        buckets = torch.remainder(ids, self.modulus)
        positions, ends = self.starts[buckets], self.starts[buckets + 1]
        for step in reversed(range(self.steps)):
            onward = positions + 2**step
            positions = torch.where((onward < ends) & (self.ids[onward] <= ids), onward, positions)
        return torch.where(self.ids[positions] == ids, positions, self.count)


def _prime_from(least: int) -> int:
    """Ids at any even distance from one another spread over a prime's remainders."""
    numbers = itertools.count(max(least, 2))
    return next(it for it in numbers if all(it % by for by in range(2, math.isqrt(it) + 1)))


def pool(
    rows: Tensor,
    ids: Tensor,
    offsets: Any,
    factors: Any,
    mode: str,
    padding: int | None,
    include_last_offset: bool,
) -> Tensor:
    """`embedding_bag`, given each id's row. ONNX would run PyTorch's as a loop over the bags."""
    if factors is not None:
        factors = torch.as_tensor(factors, device=rows.device).to(rows.dtype)
        if mode != "sum":
            raise InvalidInputError(f"per_sample_weights need mode 'sum', not {mode!r}")
        if not is_recorded() and factors.shape != ids.shape:
            raise InvalidInputError(
                f"per_sample_weights must have the ids' shape {tuple(ids.shape)}, "
                f"not {tuple(factors.shape)}"
            )
        rows = rows * factors.unsqueeze(-1)
    bags, count = _bags_of(ids, offsets, include_last_offset)
    if padding is not None:
        # It goes into one more bag, which is left out.
        bags = torch.where(ids.reshape(-1) == padding, count, bags)
    dim = rows.shape[-1]
    rows, places = rows.reshape(-1, dim), bags.unsqueeze(1).expand(-1, dim)
    if mode == "max":
        pooled = rows.new_full((count + 1, dim), -math.inf).scatter_reduce(0, places, rows, "amax")
        return torch.where(pooled == -math.inf, 0.0, pooled)[:count]
    pooled = rows.new_zeros((count + 1, dim)).scatter_add(0, places, rows)
    if mode == "mean":
        sizes = bags.new_zeros(count + 1).scatter_add(0, bags, torch.ones_like(bags))
        pooled = pooled / sizes.to(rows.dtype).clamp(min=1).unsqueeze(1)
    return pooled[:count]


def _bags_of(ids: Tensor, offsets: Any, include_last_offset: bool) -> tuple[Tensor, int]:
    """The bag of each id, flat, and the number of bags."""
    if ids.ndim == 2 and offsets is None:
        bags = torch.arange(ids.shape[0], device=ids.device).unsqueeze(1).expand_as(ids)
        return bags.reshape(-1), ids.shape[0]
    given = None if offsets is None else id_tensor(offsets, "offsets").to(ids.device)
    if ids.ndim != 1 or given is None or given.ndim != 1:
        raise InvalidInputError("give 2-D ids and no offsets, or 1-D ids and 1-D offsets")
    if not is_recorded():
        bounds = given if include_last_offset else functional.pad(given, (0, 1), value=len(ids))
        if not len(bounds) or bounds[0] != 0 or bounds[-1] != len(ids) or (bounds.diff() < 0).any():
            raise InvalidInputError(f"offsets must rise from 0 to the number of ids, {len(ids)}")
    begun = given.new_zeros(ids.shape[0] + 1).scatter_add(0, given, torch.ones_like(given))
    return begun.cumsum(0)[:-1] - 1, given.shape[0] - int(include_last_offset)

"""`weight.grad`: a table's gradient, which holds only the rows that were looked up."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch

from .._arrays import as_ids
from .._errors import InvalidInputError
from ._binding import Binding
from ._contents import MOST_BYTES
from ._gradients import Part, Sum, flat, part_of
from ._stand_in import CASTS, Copy, Function, Opaque, is_moving_module, versioned

# These treat each number by itself, so they may leave the absent rows out if they keep a zero.
_ELEMENTWISE = frozenset(
    [
        *("mul", "div", "true_divide", "neg", "abs", "square", "pow", "sqrt", "sign", "clamp"),
        *("clip", "clamp_min", "clamp_max", "nan_to_num", "isnan", "isinf", "clone", "ne", "gt"),
        *("lt", "__mul__", "__rmul__", "__truediv__", "__pow__", "__imul__", "__itruediv__"),
    ]
)
# These give the same for the mean of several ranks' gradients whether they come before or after.
_LINEAR = frozenset(["mul", "div", "__imul__", "__itruediv__", "zero"])
_UNSCALE = "_amp_foreach_non_finite_check_and_unscale_"


class Gradient(Opaque):
    """Acts as the dense gradient would. Norms, scaling and clipping touch only its own rows."""

    _sum: Sum
    # It is this rank's alone, and the servers will take the mean.
    _is_local: bool

    @staticmethod
    def of(sum: Sum, is_local: bool = False) -> Gradient:
        empty = sum.parts[0].values[:0] if sum.parts else torch.empty(0, sum.binding.table.dim)
        gradient = torch.Tensor._make_subclass(Gradient, empty)
        gradient._sum, gradient._is_local = sum, is_local
        return gradient

    @property
    def ids(self) -> torch.Tensor:
        """The ids that have a gradient."""
        return torch.from_numpy(self._sum.merged().distinct.ids())

    @property
    def rows(self) -> torch.Tensor:
        """Each one's gradient."""
        return self._sum.merged().values

    def __repr__(self) -> str:  # type: ignore[override]
        return f"Gradient(ids={self.ids}, rows={self.rows})"

    def _full_shape(self) -> torch.Size:
        size = self._sum.binding.size
        return self.rows.shape if size is None else torch.Size((size, self.rows.shape[1]))

    def _check_is_whole(self, name: str) -> None:
        if self._is_local:
            raise InvalidInputError(
                f"{name} would see only this rank's gradient, since the servers take the mean of "
                "a sync job. Use optimizer.clip_grad_norm_(), which gives the norm of the mean"
            )

    def _copy(self, name: str) -> Copy:
        self._check_is_whole(name)
        return _DenseCopy(self._sum, name)

    def _shortcut(self, name: str, function: Function, arguments: Any, keywords: Any) -> Any:
        if not arguments:
            return NotImplemented
        first, *rest = arguments
        if name == _UNSCALE:
            return function([it.rows if isinstance(it, Gradient) else it for it in first], *rest)
        if name.startswith("_foreach_") and all(map(_is_scalar, rest)):
            return _one_by_one(name.removeprefix("_foreach_"), first, rest, keywords)
        if first is not self:
            return NotImplemented
        if name in ("detach", "detach_", "data", "requires_grad_") or is_moving_module():
            return self
        if name == "zero_":
            # Rows with a gradient of zeros would go on moving under momentum.
            self._sum.parts = []
            return self
        if name == "data=":
            self._sum.parts = list(sum_of(self._sum.binding, rest[0]).parts)
            return None
        plain = name if name.endswith("__") else name.removesuffix("_")
        if plain not in _LINEAR:
            self._check_is_whole(name)
        others = [*rest, *keywords.values()]
        if name in CASTS or (plain in _ELEMENTWISE and all(map(_is_scalar, others))):
            return self._elementwise(name, function, rest, keywords)
        return self._reduced(name, function, rest, keywords)

    def _elementwise(self, name: str, function: Function, rest: Any, keywords: Any) -> Any:
        part = self._sum.merged()
        # Scaling by a factor that is not finite spoils the rows that it holds, which is enough.
        if name not in CASTS and name.strip("_") not in ("mul", "div", "imul", "itruediv"):
            zero = function(part.values.new_zeros(1), *rest, **keywords)
            if zero.any():
                return NotImplemented
        values = function(part.values, *rest, **keywords)
        if not isinstance(values, torch.Tensor):
            return values
        if values is part.values:
            return self
        result = Gradient.of(Sum(self._sum.binding, [part._replace(values=values)]), self._is_local)
        return result

    def _reduced(self, name: str, function: Function, rest: Any, keywords: Any) -> Any:
        """Over the rows that it holds and one of zeros, if more zeros would change nothing."""
        values, size = self.rows, self._sum.binding.size
        if name == "isfinite" and not _fits(self._sum.binding):
            return values.isfinite()
        if name in ("norm", "linalg_norm", "linalg_vector_norm"):
            order = rest[0] if rest else keywords.get("p", keywords.get("ord"))
            dim = rest[1] if len(rest) > 1 else keywords.get("dim")
            is_vector = order in (None, "fro") or (name != "linalg_norm" and order != "nuc")
            if dim is not None or not is_vector or (_is_scalar(order) and (order or 0) < 0):
                return NotImplemented
            return function(values if len(values) else values.new_zeros(1, 1), *rest, **keywords)
        dim = rest[0] if rest else keywords.get("dim")
        is_over_rows = dim is None or (name in ("sum", "amax", "amin") and _is_zero(dim))
        if name in ("sum", "any", "max", "min", "amax", "amin", "count_nonzero") and is_over_rows:
            if len(values) != size:
                values = torch.nn.functional.pad(values, (0, 0, 0, 1))
            return function(values, *rest, **keywords)
        return NotImplemented


def _is_zero(value: Any) -> bool:
    return isinstance(value, int) and value == 0


def _is_scalar(value: Any) -> bool:
    if isinstance(value, torch.Tensor):
        return value.ndim == 0 or (value.ndim == 1 and len(value) == 1)
    return value is None or isinstance(value, int | float | np.number)


def _one_by_one(method: str, tensors: Any, rest: Any, keywords: Any) -> Any:
    return [getattr(tensor, method)(*rest, **keywords) for tensor in tensors]


def _fits(binding: Binding) -> bool:
    return binding.size is not None and 4 * binding.size * binding.table.dim <= MOST_BYTES


class _DenseCopy(Copy):
    def __init__(self, sum: Sum, name: str) -> None:
        binding, part = sum.binding, sum.merged()
        self._sum, self._part, self._ids = sum, part, torch.from_numpy(part.distinct.ids())
        size = binding.size or 0
        if not _fits(binding) or ((self._ids < 0) | (self._ids >= size)).any():
            raise InvalidInputError(
                f"{name} needs the gradient of table {binding.table.name!r} as a dense tensor, "
                "which it is too large or too sparse for. Use grad.ids and grad.rows"
            )
        with versioned():
            self.tensor = part.values.new_zeros(size, binding.table.dim)
            self.tensor[self._ids] = part.values

    def write_back(self) -> None:
        # A gradient that has been discarded or added to since is no longer this one's origin.
        if len(self._sum.parts) == 1 and self._sum.parts[0] is self._part:
            self._part = _nonzero_rows(self._sum.binding, self.tensor, self._part)
            self._sum.parts = [self._part]


def _nonzero_rows(binding: Binding, dense: torch.Tensor, before: Part | None) -> Part:
    """With the ids that had a gradient `before`, and their tallies."""
    dense = dense.detach().to("cpu", torch.float32)
    is_kept = (dense != 0).any(dim=1).numpy()
    tallies = np.tile(np.array([1, 0], np.float32), (len(dense), 1))
    if before is not None:
        had = before.distinct.ids()
        is_inside = (had >= 0) & (had < len(dense))
        is_kept[had[is_inside]] = True
        tallies[had[is_inside]] = before.counts().reshape(-1, 2)[is_inside]
    ids = is_kept.nonzero()[0]
    has_clicks = before is not None and before.has_clicks()
    return part_of(binding, ids, flat(dense[ids]), tallies[ids].reshape(-1), has_clicks)


def sum_of(binding: Binding, gradient: Any, before: Sum | None = None) -> Sum:
    """From what is assigned to `weight.grad`."""
    dim = binding.table.dim
    is_tensor = isinstance(gradient, torch.Tensor)
    if not is_tensor or gradient.ndim != 2 or gradient.shape[1] != dim:
        raise InvalidInputError(f"the gradient of a table is a tensor with rows of {dim} numbers")
    if isinstance(gradient, Gradient):
        part = gradient._sum.merged()
        if gradient._sum.binding is binding and part.values.dtype is torch.float32:
            return gradient._sum
        return Sum(binding, [part_of(binding, part.distinct.ids(), flat(part.values.float()))])
    if gradient.is_sparse and gradient.sparse_dim() == 1:
        ids, values = as_ids(gradient._indices()[0]), flat(gradient._values().float())
        return Sum(binding, [part_of(binding, ids, values)])
    if len(gradient) != binding.size:
        raise InvalidInputError(
            f"a dense gradient of {len(gradient)} rows does not say which ids of table "
            f"{binding.table.name!r} it is for. Change weight.grad.rows in place"
        )
    return Sum(
        binding, [_nonzero_rows(binding, gradient.to_dense(), before.merged() if before else None)]
    )

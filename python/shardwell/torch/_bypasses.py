"""Refuses the calls that pass `__torch_function__` by, and would take a stand-in for empty.

A weight cannot have a `__torch_dispatch__` for this, since `torch.compile` must trace it. Instead
its memory is a negated view, for which PyTorch has a dispatch key that other tensors seldom have.
"""

import weakref
from typing import Any

import torch

from .._errors import InvalidInputError
from ._stand_in import StandIn, as_plain

_library = torch.library.Library("aten", "IMPL")  # type: ignore[no-untyped-call]
_guarded: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()


def guarded(empty: torch.Tensor) -> torch.Tensor:
    """A tensor like this one, which `torch.tensor` and `torch.as_tensor` refuse to copy."""
    tensor = torch._neg_view(empty.clone())
    _guarded.add(tensor.untyped_storage())
    return tensor


def _copy(tensor: torch.Tensor, **options: Any) -> Any:
    with as_plain():
        if tensor.untyped_storage() in _guarded:
            raise InvalidInputError(
                "torch.tensor and torch.as_tensor cannot read a table's rows. Write "
                "weight.detach().clone(), or weight.to(dtype)"
            )
        return torch.ops.aten._to_copy.default(tensor.resolve_neg(), **options)


def _can_take_data(tensor: torch.Tensor, source: torch.Tensor) -> Any:
    """`tensor.data = source` asks this, and tells `source` nothing."""
    if isinstance(source, StandIn) and not isinstance(tensor, StandIn):
        raise InvalidInputError(
            "another tensor cannot share a table's memory. Write other.data = "
            "weight.detach().clone(), or tie two modules with other.weight = module.weight"
        )
    with as_plain():
        return torch.ops.aten._has_compatible_shallow_copy_type.default.decompose(tensor, source)


_library.impl("_to_copy", _copy, "Negative")  # type: ignore[no-untyped-call]
for _key in ("Negative", "CPU", "CUDA", "AutogradCPU", "AutogradCUDA"):
    _library.impl("_has_compatible_shallow_copy_type", _can_take_data, _key)  # type: ignore[no-untyped-call]

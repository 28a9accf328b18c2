"""Tensors whose numbers are elsewhere, and how any PyTorch function is run on them.

A function gets a real copy in place of each. If it changes a copy, the change is written back.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_map

from .._callers import is_inside
from .._errors import InvalidInputError
from ._eager import eager
from ._tracing import raise_traced

Function = Callable[..., Any]
# Inside this, a stand-in is the empty tensor that it is made of.
as_plain = torch._C.DisableTorchFunctionSubclass

# What can be asked of a tensor without touching its numbers or its size.
DESCRIBING = frozenset(
    [
        *("device", "dtype", "grad_dtype", "layout", "ndim", "dim", "ndimension", "names"),
        *("element_size", "itemsize", "get_device", "has_names", "is_contiguous", "is_shared"),
        *("is_cpu", "is_cuda", "is_meta", "is_mps", "is_xla", "is_xpu", "is_mtia", "is_pinned"),
        *("is_sparse", "is_sparse_csr", "is_mkldnn", "is_nested", "is_quantized", "is_signed"),
        *("is_complex", "is_floating_point", "is_conj", "is_neg", "is_inference", "_is_view"),
        *("requires_grad", "is_leaf", "retains_grad", "grad_fn", "output_nr", "_version", "_base"),
        *("_cdata", "_backward_hooks", "_post_accumulate_grad_hooks", "__hash__", "__dir__"),
        *("_has_compatible_shallow_copy_type", "result_type"),
        *("new_empty", "new_zeros", "new_ones", "new_full", "new_tensor", "new"),
    ]
)
# These give the tensor itself if it has the device and the dtype already.
CASTS = frozenset(
    ["to", "cpu", "cuda", "xpu", "float", "double", "half", "bfloat16", "type", "contiguous"]
)
# What these give would go on changing the copy, without anyone's seeing it.
_UNWATCHED = frozenset(
    ["data_ptr", "untyped_storage", "storage", "set_", "resize_", "resize_as_", "__dlpack__"]
)


def name_of(function: Function) -> str:
    """A property's is that of the property, with `=` after it for the setter."""
    name: str = getattr(function, "__name__", "")
    if name in ("__get__", "__set__"):
        name = function.__self__.__name__ + ("=" if name == "__set__" else "")  # type: ignore[attr-defined]
    return name


def is_moving_module() -> bool:
    """Whether `Module.to`, or one of its like, is going through the parameters."""
    return is_inside("torch.nn.modules.module", "_apply")


@contextlib.contextmanager
def versioned() -> Iterator[None]:
    """Tensors that are made inside count their changes, which those of inference mode do not."""
    has_grad = torch.is_grad_enabled()
    with torch.inference_mode(False), torch.set_grad_enabled(has_grad):
        yield


class Copy:
    """Real numbers, made for one call. Views of them keep it alive."""

    tensor: torch.Tensor

    def refresh(self) -> None:
        """Catches up with what has been written at the origin since."""

    def write_back(self) -> None:
        raise NotImplementedError


class StandIn(torch.Tensor):
    """An empty tensor that answers for a larger one."""

    def _full_shape(self) -> torch.Size:
        raise NotImplementedError

    def _copy(self, name: str) -> Copy:
        """All of its numbers, for the function of this name."""
        raise NotImplementedError

    def _shortcut(self, name: str, function: Function, arguments: Any, keywords: Any) -> Any:
        """The result, if it can be had without all of the numbers, and else `NotImplemented`."""
        return NotImplemented

    @property
    def shape(self) -> torch.Size:  # type: ignore[override]
        if not torch.compiler.is_dynamo_compiling() and _is_compiler_asking():
            return torch.Size((0, self._full_shape()[1]))
        return self._full_shape()

    def size(self, dim: int | None = None) -> Any:
        return self.shape if dim is None else self.shape[dim]

    def numel(self) -> int:
        return self.shape[0] * self.shape[1]

    nelement = numel

    @property
    def nbytes(self) -> int:  # type: ignore[override]
        return self.numel() * self.element_size()

    def __len__(self) -> int:
        return self.shape[0]

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return self.detach().clone()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._copy("pickle").tensor.detach().__reduce_ex__(protocol)  # type: ignore[no-untyped-call]

    def __format__(self, specification: str) -> str:
        return format(repr(self), specification)

    @classmethod
    def __torch_function__(
        cls, function: Function, types: Any, arguments: Any = (), keywords: Any = None
    ) -> Any:
        if function is torch.ops.shardwell.lookup.default:
            with as_plain():
                return function(*arguments, **(keywords or {}))
        name = name_of(function)
        if name in DESCRIBING:
            with as_plain():
                return function(*arguments, **(keywords or {}))
        return _call(name, function, arguments, keywords or {})


class Opaque(StandIn):
    """Also refuses the few functions, such as `torch.tensor`, that pass `__torch_function__` by."""

    @classmethod
    def __torch_dispatch__(cls, function: Any, *_: Any, **__: Any) -> Any:  # type: ignore[override]
        raise InvalidInputError(f"{function} cannot read a table's rows; give it their clone()")


def _is_compiler_asking() -> bool:
    """The compiler must see a stand-in as autograd does."""
    return torch._guards.CompileContext.try_get() is not None


@eager
def _call(name: str, function: Function, arguments: Any, keywords: Any) -> Any:
    if _is_compiler_asking():
        with as_plain():
            return function(*arguments, **keywords)
    if name == "numel":
        return arguments[0].numel()
    for value in (*arguments, *keywords.values()):
        items = value if isinstance(value, list | tuple) else (value,)
        if first := [it for it in items if isinstance(it, StandIn)][:1]:
            result = first[0]._shortcut(name, function, arguments, keywords)
            if result is not NotImplemented:
                return result
            break
    return call_on_copies(name, function, arguments, keywords)


def call_on_copies(
    name: str,
    function: Function,
    arguments: Any,
    keywords: Any,
    made: dict[int, Copy] | None = None,
) -> Any:
    """`made` has copies that are to be used, by the `id` of their stand-ins."""
    copies = made or {}
    # Each tensor that the function gets, with its version, its copy, and what the caller passed.
    given: list[tuple[torch.Tensor, int, Copy, torch.Tensor]] = []

    def real(value: Any) -> Any:
        tensor: torch.Tensor
        if isinstance(value, View):
            copy, tensor = value._origin, value
            copy.refresh()
        elif isinstance(value, StandIn):
            if name in _UNWATCHED:
                if is_inside("torch.export", "export"):
                    raise_traced()
                raise InvalidInputError(f"a table has no memory here for {name}; use its clone()")
            copy = copies.get(id(value)) or copies.setdefault(id(value), value._copy(name))
            tensor = copy.tensor
        else:
            return value
        given.append((tensor, tensor._version, copy, value))
        return tensor

    def watched(result: Any) -> Any:
        if isinstance(result, np.ndarray) and not result.flags.owndata:
            result.flags.writeable = False
        if type(result) is not torch.Tensor or result.layout is not torch.strided:
            return result
        for tensor, version, copy, passed in given:
            if result is tensor and tensor._version != version:
                return passed
            if result.untyped_storage().data_ptr() == tensor.untyped_storage().data_ptr():
                with versioned():
                    view = result.as_subclass(View)
                view._origin = copy
                return view
        return result

    arguments, keywords = tree_map(real, (arguments, keywords))
    with as_plain():
        result = function(*arguments, **keywords)
        changed = {copy for tensor, version, copy, _ in given if tensor._version != version}
        result = tree_map(watched, result)
    for copy in changed:
        copy.write_back()
    return result


class View(torch.Tensor):
    """Part of a copy, such as `weight[3]`. It follows the origin, and writes to it go through."""

    _origin: Copy

    @classmethod
    def __torch_function__(
        cls, function: Function, types: Any, arguments: Any = (), keywords: Any = None
    ) -> Any:
        name = name_of(function)
        if name in DESCRIBING or name in ("shape", "size", "numel", "stride"):
            with as_plain():
                return function(*arguments, **(keywords or {}))
        return _call(name, function, arguments, keywords or {})

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return self.detach().clone()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.detach().clone().__reduce_ex__(protocol)  # type: ignore[no-untyped-call]

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(self.detach().clone())

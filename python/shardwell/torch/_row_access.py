"""PyTorch functions on a weight: those that need a few rows get a few, and the rest get all."""

from __future__ import annotations

import inspect
from typing import Any

import numpy as np
import torch
from torch.nn import functional

from .. import _settings
from .._arrays import Ids, as_ids
from .._callers import frames, is_inside
from .._errors import InvalidInputError
from . import _aliases, _autograd, _contents, _rebinding
from ._fetch import Request
from ._lookup import Lookup, look_up
from ._revision import note_change
from ._stand_in import (
    CASTS,
    Copy,
    Function,
    StandIn,
    as_plain,
    call_on_copies,
    is_moving_module,
    versioned,
)
from ._tracing import check_not_traced
from ._weight import Detached, Weight

# These concern the parameter, and not its rows.
_OF_THE_PARAMETER = frozenset(
    [
        *("requires_grad_", "requires_grad=", "register_post_accumulate_grad_hook", "retain_grad"),
        *("backward", "share_memory_", "grad_dtype="),
    ]
)


class RowsCopy(Copy):
    """The rows of some distinct ids."""

    _weight: Weight

    def __init__(self, weight: Weight, ids: Ids, is_differentiable: bool) -> None:
        weight._binding.write_edits(ids)
        weight._add_view(self)
        self._ids = ids
        self._version = weight._binding.version
        with versioned():
            self.tensor = self._read(is_differentiable)

    def _read(self, is_differentiable: bool) -> torch.Tensor:
        weight, device = self._weight, self._weight._nothing.device
        request = Request(weight.table._exact(), None, False, "init", self._ids)
        lookup = Lookup(weight, request, None if device.type == "cpu" else device, self._ids.shape)
        with torch.set_grad_enabled(is_differentiable and torch.is_grad_enabled()):
            return look_up([lookup])[0]

    def refresh(self) -> None:
        self._weight._binding.write_edits(self._ids)
        if self._version is not self._weight._binding.version:
            self._version = self._weight._binding.version
            self.tensor.data.copy_(self._read(False))

    def write_back(self) -> None:
        binding, rows = self._weight._binding, self.tensor.detach()
        is_changed = (rows != self._read(False)).any(dim=1).cpu()
        if not is_changed.any():
            return
        self._weight._check_writable()
        ids = _contents.check_rows(self._ids, rows, binding.table.dim)[is_changed.numpy()]
        _contents.write(binding.table._native, ids, rows[is_changed])
        binding.outdate(ids)
        self._version = binding.version


class _IndexedCopy(RowsCopy):
    """Of `weight[ids]`, whose writes must stay inside the weight's shape."""

    def write_back(self) -> None:
        size = self._weight._binding.size
        if size is not None and ((self._ids < 0) | (self._ids >= size)).any():
            raise InvalidInputError(
                f"an index is out of bounds for the {size} rows of table "
                f"{self._weight.table.name!r}. Resize it with weight.data = all_rows, or write "
                "ids outside its shape with weight.table.assign(ids, rows)"
            )
        super().write_back()


def _is_too_large(weight: Weight) -> bool:
    return 4 * weight._full_shape().numel() > _contents.MOST_BYTES


def whole(weight: Weight, is_differentiable: bool, name: str) -> Copy:
    """The rows from 0 to the table's size."""
    size = weight._binding.size
    if size is None or _is_too_large(weight):
        why = (
            "has no size"
            if size is None
            else f"is over the limit of {_contents.MOST_BYTES / 2**30:g} GiB for that"
        )
        raise InvalidInputError(
            f"{name} needs all rows of table {weight.table.name!r} in one tensor, but the table "
            f"{why}. Read rows with weight[ids], write them with weight[ids] = rows, set their "
            "first values with init=, and decay them with the optimizer's weight_decay"
        )
    return RowsCopy(weight, np.arange(size, dtype=np.int64), is_differentiable)


def shortcut(
    stand_in: StandIn, weight: Weight, name: str, function: Function, arguments: Any, keywords: Any
) -> Any:
    """See `StandIn._shortcut`. `stand_in` is the weight, or a detached one."""
    if function is torch.autograd.grad:
        return _autograd.grad(*arguments, **keywords)
    if function is torch.autograd.backward and keywords.get("inputs"):
        return _autograd.backward(*arguments, **keywords)
    if function in (functional.embedding, functional.embedding_bag):
        return _embedding(stand_in, weight, function, arguments, keywords)
    if name in _OF_THE_PARAMETER and stand_in is weight:
        with as_plain():
            result = function(*arguments, **keywords)
        note_change()
        return result
    if (arguments[0] if arguments else keywords.get("tensor")) is not stand_in:
        return NotImplemented
    if name in CASTS or name == "empty_like":
        return _cast(stand_in, weight, name, function, arguments, keywords)
    match name, arguments[1:]:
        case "detach" | "data", ():
            # DDP broadcasts what this gives, but the ranks share the rows already.
            if is_inside("torch.distributed.utils", "_sync_module_states"):
                return weight._nothing
            if is_inside("torch.nn.parameter", "__new__") or _is_parametrizing():
                _refuse_as_parameter(weight)
            return Detached.of(weight)
        case "view_as", _ if is_inside("torch.distributed.optim.", "_apply_optimizer_in_backward"):
            # It looks for the node that accumulates the gradient, to hook it.
            note_change()
            with as_plain():
                return function(*arguments)
        case "set_" | "untyped_storage", _ if _is_parametrizing():
            _refuse_as_parameter(weight)
        case "numpy", () if stand_in.is_cpu and (keywords or not stand_in.requires_grad):
            rows = whole(weight, False, name).tensor
            return _aliases.lend(weight, None, rows).numpy(**keywords)
        case "full_like" | "zeros_like", _ if _is_optimizer_starting():
            # Adagrad makes its state at once, but that of a table is on the servers.
            return weight._nothing.clone()
        case "data=" | "copy_", (source, *_) if getattr(source, "_weight", source) is weight:
            return None if name == "data=" else stand_in
        case "data=", (rows,):
            _rebinding.set_data(weight, rows)
            return None
        case "__getitem__" | "__setitem__", (index, *value):
            return _indexed(stand_in, weight, name, function, index, value)
        case "index_select", (0, ids):
            return stand_in[ids]
        case "normal_" | "uniform_" | "zero_" | "fill_" | "constant_", rest:
            if _is_too_large(weight) and weight._binding.is_temporary:
                _start_over(weight, name, rest, keywords)
                return stand_in
    return NotImplemented


def _is_parametrizing() -> bool:
    return is_inside("torch.nn.utils.", "register_parametrization", "weight_norm", "spectral_norm")


def _refuse_as_parameter(weight: Weight) -> None:
    if _is_parametrizing():
        raise InvalidInputError(
            f"table {weight.table.name!r} cannot be parametrized. Leave its module out, with "
            "convert(..., modules=...), or transform the module's output"
        )
    raise InvalidInputError(
        f"a new parameter cannot share the rows of table {weight.table.name!r}. Give it "
        "weight.detach().clone(), or tie two modules with other.weight = module.weight"
    )


def _is_optimizer_starting() -> bool:
    return any(
        frame.f_code.co_name == "__init__"
        and isinstance(frame.f_locals.get("self"), torch.optim.Adagrad)
        for frame in frames()
    )


def _cast(
    stand_in: StandIn, weight: Weight, name: str, function: Function, arguments: Any, keywords: Any
) -> Any:
    is_moving = stand_in is weight and is_moving_module()
    if name == "empty_like" and not is_moving:
        return NotImplemented
    others = [it._nothing if isinstance(it, Weight) else it for it in arguments[1:]]
    with as_plain():
        cast = function(weight._nothing, *others, **keywords)
    if not isinstance(cast, torch.Tensor):
        return cast
    if cast is weight._nothing:
        return stand_in
    if not is_moving:
        return NotImplemented
    _rebinding.cast(weight, cast.dtype, weight._nothing.device if cast.is_meta else cast.device)
    return weight


def _indexed(
    stand_in: StandIn, weight: Weight, name: str, function: Function, index: Any, value: list[Any]
) -> Any:
    first, *rest = index if isinstance(index, tuple) and index else (index,)
    size = weight._binding.size
    if isinstance(first, slice):
        bounds = (first.start or 0, first.stop)
        if size is None and (bounds[1] is None or min(bounds) < 0):
            return NotImplemented
        ids = np.arange(*first.indices(first.stop if size is None else size), dtype=np.int64)
        if 4 * len(ids) * weight.table.dim > _contents.MOST_BYTES:
            return NotImplemented
        positions: Any = slice(None)
    else:
        array = np.asarray(first.cpu() if isinstance(first, torch.Tensor) else first)
        if array.dtype.kind not in "iu" or array.dtype == np.uint8:
            return NotImplemented
        wanted = as_ids(array)
        if size is not None:
            wanted = np.where((wanted < 0) & (wanted >= -size), wanted + size, wanted)
        ids, inverse = np.unique(wanted.reshape(-1), return_inverse=True)
        positions = torch.from_numpy(inverse).view(wanted.shape) if wanted.ndim else 0
    made: dict[int, Copy] = {id(stand_in): _IndexedCopy(weight, ids, stand_in is weight)}
    return call_on_copies(name, function, (stand_in, (positions, *rest), *value), {}, made)


def _embedding(
    stand_in: StandIn, weight: Weight, function: Function, arguments: Any, keywords: Any
) -> Any:
    """PyTorch's own function, with all its options, over the rows that the ids name."""
    call = inspect.signature(function).bind(*arguments, **keywords).arguments
    if call["weight"] is not stand_in:
        return NotImplemented
    check_not_traced()
    given = as_ids(call["input"])
    ids, inverse = np.unique(given.reshape(-1), return_inverse=True)
    if (padding := call.get("padding_idx")) is not None:
        padding += (weight._binding.size or 0) if padding < 0 else 0
        found = np.flatnonzero(ids == padding)
        call["padding_idx"] = int(found[0]) if len(found) else None
    call["input"] = torch.from_numpy(inverse).view(given.shape).to(weight._nothing.device)
    call["sparse"] = False
    made: dict[int, Copy] = {id(stand_in): RowsCopy(weight, ids, stand_in is weight)}
    return call_on_copies(function.__name__, function, (), call, made)


def _start_over(weight: Weight, name: str, rest: Any, keywords: Any) -> None:
    """Initializes a table that is too large to write, by changing what its rows start from."""
    weight._check_writable()
    seed = int(torch.randint(2**62, (), generator=keywords.get("generator"), device="cpu"))

    def argument(position: int, names: tuple[str, ...], default: float) -> float:
        named = [keywords[it] for it in names if it in keywords]
        return float([*rest[position : position + 1], *named, default][0])

    init: _settings.Init
    if name == "normal_":
        if argument(0, ("mean",), 0):
            raise InvalidInputError(f"the rows of table {weight.table.name!r} need a mean of 0")
        init = _settings.Normal(argument(1, ("std",), 1))
    elif name == "uniform_":
        init = _settings.Uniform(argument(0, ("a", "from"), 0), argument(1, ("b", "to"), 1))
    else:
        init = _settings.Constant(argument(0, ("val", "value"), 0))
    binding, cluster = weight._binding, weight._binding.cluster
    binding.reopen()
    settings = {**binding.table._settings, "init": _settings.to_wire(init), "init_key": seed}
    limits = cluster._limits.get(binding.table.name, {})
    binding.follow(cluster._open(binding.table.name, settings, replace=True, temporary=True))
    cluster._bindings[binding.table.name], cluster._limits[binding.table.name] = binding, limits
    padding_ids = list(binding.padding_ids)
    binding.table.assign(padding_ids, binding.table._exact().pull(padding_ids))

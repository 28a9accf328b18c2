"""`module.weight`: the parameter that stands for a table."""

from __future__ import annotations

import weakref
from collections import OrderedDict
from collections.abc import Callable
from operator import attrgetter
from typing import Any

import torch
from torch.utils.hooks import RemovableHandle

from .._callers import is_inside
from .._errors import InvalidInputError
from .._sparse import SparseTable
from ._binding import Binding
from ._bypasses import guarded
from ._grad import Gradient, sum_of
from ._gradients import Part, Slot, Sum
from ._revision import note_change
from ._stand_in import Copy, Function, Opaque, StandIn, as_plain


class Weight(StandIn, torch.nn.Parameter):
    """To autograd it is a leaf with no rows. Lookups hand it their rows' gradients on the side."""

    _binding: Binding
    _slot: Slot
    # Gradients that backward passes have computed and not yet accumulated, with each pass's id.
    _arrived: list[tuple[int, Part]]
    _hooks: OrderedDict[int, Callable[[torch.Tensor], torch.Tensor | None]]
    # What autograd is given as its gradient. It has the weight's dtype and device.
    _nothing: torch.Tensor
    _dtype: torch.dtype
    # An optimizer has sent its gradient, and is stepping the other parameters.
    _is_stepped = False
    # What reads the rows through this weight, as its `_weight`, by `id`.
    _views: weakref.WeakValueDictionary[int, Any]
    # It only serves the views of a weight that has been given other data.
    _holds_old_rows = False

    @staticmethod
    def of(
        binding: Binding,
        requires_grad: bool = True,
        dtype: torch.dtype = torch.float32,
        device: torch.device | str = "cpu",
    ) -> Weight:
        with torch.inference_mode(False):
            empty = torch.empty(0, binding.table.dim, dtype=dtype, device=device)
            return Weight.take_over(torch.nn.Parameter(empty, requires_grad), binding)

    @staticmethod
    def take_over(parameter: torch.nn.Parameter, binding: Binding) -> Weight:
        """Changes a parameter in place, so that all who hold it get the table."""
        requires_grad, dtype, device = parameter.requires_grad, parameter.dtype, parameter.device
        hooks = OrderedDict(parameter._backward_hooks or {})
        if parameter.is_meta:
            device = torch.device("cpu")
            torch.utils.swap_tensors(parameter, torch.nn.Parameter(torch.empty(0, device=device)))  # type: ignore[no-untyped-call]
        if parameter._backward_hooks:
            parameter._backward_hooks.clear()
        parameter.grad = None
        # Only a change of dtype makes autograd forget the shape that it expects of a gradient.
        parameter.data = torch.empty(0, dtype=torch.complex64, device=device)
        parameter.__class__ = Weight
        assert isinstance(parameter, Weight)
        parameter._binding, parameter._slot = binding, Slot(id(parameter), binding)
        parameter._arrived, parameter._hooks = [], hooks
        parameter._views = weakref.WeakValueDictionary()
        parameter._move(dtype, device)
        with as_plain():
            # The hooks that it has already must find the gradient in place, and so come after.
            later: Any = parameter._post_accumulate_grad_hooks or {}
            keys = list(later)
            parameter.requires_grad_().register_post_accumulate_grad_hook(_accumulate)  # type: ignore[no-untyped-call]
            later.update({key: later.pop(key) for key in keys})
            parameter.requires_grad_(requires_grad)
        return parameter

    @property
    def table(self) -> SparseTable:
        """The table that it stands for."""
        return self._binding.table

    @property
    def grad(self) -> Gradient | None:
        """The sum of the gradients of the rows that were looked up."""
        slot = self._slot
        if slot.owner != id(self) or self._is_stepped:
            return None
        replicas = self._binding.replicas() if self._binding.replicas else None
        is_local = replicas is not None and replicas.awaits_mean
        # All ranks clip, so this is a safe moment for them to exchange gradients.
        if replicas and is_local and is_inside("torch.", "clip_grad_norm_", "clip_grad_value_"):
            replicas.average()
            is_local = False
        return None if slot.sum is None else Gradient.of(slot.sum, is_local)

    @grad.setter
    def grad(self, gradient: torch.Tensor | None) -> None:
        slot = self._slot
        slot.sum = None if gradient is None else sum_of(self._binding, gradient, slot.sum)
        self._is_stepped = False

    @grad.deleter
    def grad(self) -> None:
        self.grad = None

    _grad = grad

    def register_hook(self, hook: Callable[[torch.Tensor], torch.Tensor | None]) -> RemovableHandle:
        handle = RemovableHandle(self._hooks)
        self._hooks[handle.id] = hook
        note_change()
        return handle

    def __repr__(self) -> str:  # type: ignore[override]
        return f"Parameter standing for {self.table!r}"

    def __deepcopy__(self, memo: dict[int, Any]) -> Weight:
        from ._copies import deep_copy

        return deep_copy(self, memo)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return Weight.of, (self._binding, self.requires_grad, self.dtype, self.device)

    def _has_gradient(self) -> bool:
        slot = self._slot
        return slot.has_sum() and slot.owner == id(self) and not self._is_stepped

    def _check_writable(self) -> None:
        self._binding.check_is_private()
        if self._is_stepped:
            raise InvalidInputError(
                f"table {self.table.name!r} has its own optimizer, and this one would change its "
                "rows as well. Leave the table's weight out of it"
            )

    def _add_view(self, view: Any) -> None:
        if (before := getattr(view, "_weight", None)) is not None:
            before._views.pop(id(view), None)
        view._weight = self
        self._views[id(view)] = view

    def _move(self, dtype: torch.dtype, device: torch.device) -> None:
        with as_plain(), torch.inference_mode(False):
            self._nothing = torch.empty(0, self.table.dim, dtype=dtype, device=device)
            self._dtype = dtype
            torch.Tensor.grad.__set__(self, None)  # type: ignore[union-attr]
            self.data = guarded(self._nothing)
        note_change()

    def _take_arrived(self, backward_pass: int | None) -> Sum | None:
        """The gradient of that pass, or of all, after the hooks."""
        arrived = self._arrived
        if len(arrived) == 1 and arrived[0][0] == backward_pass:
            parts = [arrived.pop()[1]]
        else:
            taken = [it for it in arrived if backward_pass in (None, it[0])]
            gone = set(map(id, taken))
            arrived[:] = [it for it in arrived if id(it) not in gone]
            parts = [part for _, part in taken]
        if not parts:
            return None
        sum = Sum(self._binding, parts)
        for hook in self._hooks.values():
            if (changed := hook(Gradient.of(sum))) is not None:
                sum = sum_of(self._binding, changed, sum)
        return sum

    def _full_shape(self) -> torch.Size:
        return torch.Size((self._binding.size or 0, self._nothing.shape[1]))

    def _copy(self, name: str) -> Copy:
        from ._row_access import whole

        return whole(self, True, name)

    def _shortcut(self, name: str, function: Function, arguments: Any, keywords: Any) -> Any:
        from ._row_access import shortcut

        return shortcut(self, self, name, function, arguments, keywords)


def _accumulate(weight: Weight) -> None:
    if weight._is_stepped:
        # A step that raised left it hidden, and its gradient, which was sent, past `zero_grad`.
        weight.grad = None
    if sum := weight._take_arrived(torch._C._current_graph_task_id()):
        if weight._slot.sum is None:
            weight._slot.sum = sum
        else:
            weight._slot.sum.add(sum.parts)


class Detached(Opaque):
    """`weight.detach()` and `weight.data`: the same rows, outside autograd."""

    _weight: Weight

    @staticmethod
    def of(weight: Weight) -> Detached:
        detached = torch.Tensor._make_subclass(Detached, weight._nothing)
        weight._add_view(detached)
        return detached

    def __repr__(self) -> str:  # type: ignore[override]
        return f"tensor standing for {self._weight.table!r}"

    def _full_shape(self) -> torch.Size:
        return self._weight._full_shape()

    def _copy(self, name: str) -> Copy:
        from ._row_access import whole

        return whole(self._weight, False, name)

    def _shortcut(self, name: str, function: Function, arguments: Any, keywords: Any) -> Any:
        from ._row_access import shortcut

        return shortcut(self, self._weight, name, function, arguments, keywords)


slot_of = attrgetter("_slot")
is_stepped = attrgetter("_is_stepped")


def weights_of(model: torch.nn.Module) -> list[Weight]:
    return [it for it in model.parameters() if isinstance(it, Weight)]


def link(weights: list[Weight]) -> list[Weight]:
    """Has the weights of each table share one gradient. Gives the first of each."""
    firsts: dict[SparseTable, Weight] = {}
    for weight in weights:
        first = firsts.setdefault(weight.table, weight)
        slot = first._slot
        slot.owner = id(first)
        if weight._slot is not slot:
            if weight._slot.sum is not None:
                earlier = slot.sum.parts if slot.sum else []
                slot.sum = Sum(first._binding, earlier + weight._slot.sum.parts)
            weight._slot = slot
    note_change()
    return list(firsts.values())

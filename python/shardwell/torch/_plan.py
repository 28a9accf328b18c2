"""All lookups of a call as one node of the graph, with no Python for each table.

A plan is made once, and serves until something that it was made from is no longer the same object.
What it cannot do, such as a member's hooks or ids on a GPU, is done member by member instead.
"""

from __future__ import annotations

import weakref
from collections.abc import Collection, Sequence
from itertools import compress, repeat
from operator import attrgetter, methodcaller
from typing import Any

import torch

from .. import _native
from . import _autograd
from ._bulk import flatten
from ._gradients import Part, held_of
from ._revision import Watch, note_change
from ._stand_in import as_plain
from ._tracing import check_not_traced
from ._weight import Weight, is_stepped

# `apply_optimizer_in_backward` leaves this on a parameter whose node in the graph it has hooked.
_IN_BACKWARD = "_in_backward_optimizers"
_OPTIONS = ("training", "missing", "padding_idx", "mode", "include_last_offset")
_dicts_of = attrgetter(
    *("_parameters", "_forward_hooks", "_forward_pre_hooks"),
    *("_backward_hooks", "_backward_pre_hooks"),
)
_traits_of = attrgetter(
    "requires_grad", "_nothing", "_slot", "_binding.aliases", "_binding.table", "_binding.replicas"
)
_tensor_hooks_of = attrgetter("_hooks", "_post_accumulate_grad_hooks")
# The plans that live, by the `id` of their pending gradients.
_in_use: weakref.WeakValueDictionary[int, Plan] = weakref.WeakValueDictionary()


class Plan:
    """For these modules, in this order. One may be there several times."""

    def __init__(self, modules: Sequence[Any], is_possible: bool) -> None:
        self._weights = weights = [module._weight() for module in modules]
        self._slots = [weight._slot for weight in weights]
        self.dims = [weight.table.dim for weight in weights]
        self.cluster = weights[0].table._cluster._native
        self._watch = Watch(_look_at_weights, weights)
        # It takes a call's inputs. There is none if the modules must go the general way.
        self.native: _native.Plan | None = None
        if (
            not is_possible
            or any(getattr(module, "mode", "") == "max" for module in modules)
            or any(weight._binding.aliases for weight in weights)
            or len({(it._binding.cluster, it._dtype) for it in weights}) != 1
        ):
            return
        self._dtype = weights[0]._dtype
        self._frozen = [not weight.requires_grad for weight in weights]
        self._learns = not all(self._frozen)
        self.native = _native.Plan([module._feature() for module in modules])
        self._proxy = None
        if _autograd.SEES_NAMED_WEIGHTS and not any(map(_is_watched, weights)):
            self._proxy = _autograd.Proxy(weights)
            self._feed_slots()

    def is_current(self) -> bool:
        return self._watch.is_current(self._weights)

    def look_up(self, batch: _native.Batch) -> Sequence[torch.Tensor]:
        check_not_traced()
        outputs: Sequence[torch.Tensor]
        if not (self._learns and torch.is_grad_enabled()):
            outputs = list(map(torch.from_numpy, batch.forward()[1]))
        elif self._proxy is None:
            outputs = _Lookups.apply(self, batch, *self._weights)
        else:
            outputs = _Lookups.apply(self, batch, self._proxy.leaf)
        if self._dtype is torch.float32:
            return outputs
        return list(map(methodcaller("to", self._dtype), outputs))

    def _feed_slots(self) -> None:
        self._pending = _native.Pending([weight.table._native for weight in self._weights])
        _in_use[id(self._pending)] = self
        for feature, slot in enumerate(self._slots):
            live = [it for it in slot.feeds if id(it[0]) in _in_use or it[0].has(it[1])]
            slot.feeds = (*live, (self._pending, feature))
        note_change()

    def _backward(self, trace: _native.Trace, gradients: Sequence[Any]) -> list[Any]:
        """Gives the gradients of the leaves that the forward pass took."""
        named = self._proxy and self._proxy.named
        if self._proxy and not named and self._may_defer():
            trace.defer(gradients, self._pending)
            return [None]
        each = [
            summed and Part(summed[0], torch.from_numpy(summed[1].reshape(-1, dim)))
            for summed, dim in zip(trace.sums(gradients), self.dims, strict=True)
        ]
        parts = [(weight, it) for weight, it in zip(self._weights, each, strict=True) if it]
        if self._proxy and not named:
            _autograd.deliver(parts)
            return [None]
        for weight, part in parts:
            if not named or id(weight) in named:
                weight._arrived.append((torch._C._current_graph_task_id(), part))
        pairs = zip(self._weights, each, strict=True)
        return [None] if named else [weight._nothing if it else None for weight, it in pairs]

    def _may_defer(self) -> bool:
        """Whether gradients may stay in the extension until a step, or somebody, asks for them."""
        return (
            self.is_current()
            # Whoever holds a weight's `grad` must see it grow.
            and not any(map(held_of, self._slots))
            and not any(map(is_stepped, self._weights))
        )


def _look_at_modules(modules: Collection[Any]) -> list[Any]:
    dicts: list[Any] = list(map(vars, modules))
    options = flatten(map(dict.get, dicts, repeat(name)) for name in _OPTIONS)
    # An overridden `forward` may hold its module, so only its presence is kept.
    overrides = map(dict.__contains__, dicts, repeat("forward"))
    return [*map(type, modules), *options, *overrides, *flatten(map(_dicts_of, modules))]


def _look_at_weights(weights: Sequence[Weight]) -> list[Any]:
    with as_plain():
        hook_counts = map(len, flatten(map(_tensor_hooks_of, weights)))
        return [
            *flatten(map(_traits_of, weights)),
            *hook_counts,
            *map(hasattr, weights, repeat(_IN_BACKWARD)),
        ]


class Plans:
    """A module's plans, by its features. They do not keep it alive, and its copies get none."""

    # A model that leaves other features out at each call must not pile plans up.
    _MOST = 16

    def __init__(self) -> None:
        self.clear()

    def clear(self) -> None:
        self._plans: dict[Any, Plan] = {}
        self._watched: tuple[Watch, _native.Snapshot] | None = None

    def get(self, key: Any, members: Collection[Any], registry: Any = None) -> Plan | None:
        """`members` are all modules that its plans may have, and `registry` their dict."""
        watched = self._watched
        if not (watched and watched[1].is_current() and watched[0].is_current(members)):
            # PyTorch changes these dicts without a word to their modules.
            dicts = [*flatten(map(_dicts_of, members)), *([] if registry is None else [registry])]
            self.clear()
            self._watched = Watch(_look_at_modules, members), _native.Snapshot(dicts, [])
        plan = self._plans.get(key)
        return plan if plan is not None and plan.is_current() else None

    def make(self, key: Any, modules: Sequence[Any], is_skipping_calls: bool = True) -> Plan:
        """A collection skips its members' calls, which it may only do if they do nothing else."""
        self._plans.pop(key, None)
        if len(self._plans) >= self._MOST:
            self._plans.clear()
        is_possible = not (is_skipping_calls and any(it._is_special() for it in modules))
        plan = self._plans[key] = Plan(modules, is_possible)
        return plan


def _is_watched(weight: Weight) -> bool:
    """Whether something must run when its gradient comes. Its own hook is always there."""
    hook_count = sum(map(len, _tensor_hooks_of(weight)))
    return hook_count > 1 or hasattr(weight, _IN_BACKWARD) or weight._binding.replicas is not None


class _Lookups(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, plan: Plan, batch: _native.Batch, *_: torch.Tensor) -> Any:
        ctx.plan = plan
        ctx.trace, arrays = batch.forward()
        outputs = tuple(map(torch.from_numpy, arrays))
        # An output that the loss does not use must not count as a gradient of zeros.
        ctx.set_materialize_grads(False)
        if len(outputs) > 1:
            ctx.mark_non_differentiable(*compress(outputs, plan._frozen))
        return outputs

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor | None) -> Any:
        return None, None, *ctx.plan._backward(ctx.trace, gradients)

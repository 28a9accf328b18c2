"""Tables under `DistributedDataParallel`, whose rows get the mean of the ranks' gradients."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch.nn.parallel import DistributedDataParallel

from .._errors import InvalidInputError
from ._eager import eager
from ._gradients import Sum, flat, part_of
from ._ranks import GroupRanks, describe, raise_described, share
from ._weight import Weight, link, weights_of

_of_wrappers: weakref.WeakKeyDictionary[DistributedDataParallel, Replicas] = (
    weakref.WeakKeyDictionary()
)


class Replicas(GroupRanks):
    """The ranks of one wrapper. They share its tables, and the first of them sends each step."""

    def __init__(self, wrapper: DistributedDataParallel, model: torch.nn.Module) -> None:
        super().__init__(wrapper.process_group)
        self._weights = weights_of(model)
        if any(hasattr(weight, "_in_backward_optimizers") for weight in self._weights):
            raise InvalidInputError(
                "under DDP a table cannot step in the backward pass. Leave its weight to the "
                "model's optimizer, or give it its own with convert(..., optimizer=...)"
            )
        self._device = self._weights[0].device
        # In a sync job the servers take the mean, and the ranks only do so when they clip.
        self.defers = False
        # The wrapper has been trained through, so from now on all ranks step together.
        self.is_active = False
        self.is_averaged = False
        self._is_due = False
        self._backward_pass: int | None = None
        share(self, [weight._binding for weight in self._weights])
        for weight in self._weights:
            weight._binding.replicas = weakref.ref(self)

    @property
    def awaits_mean(self) -> bool:
        return self.defers and self.is_active and not self.is_averaged

    def begin_forward(self, wrapper: DistributedDataParallel) -> None:
        if wrapper._join_config.enable:
            raise InvalidInputError(
                "DDP's join() does not cover tables. Give each rank as many batches, or train in "
                "a job with dense=shardwell.Adam(), whose ranks may finish early"
            )
        self._is_due = wrapper.require_backward_grad_sync
        if self.is_active:
            return
        self.is_active = True
        # A rank that looks nothing up must still take part, so then any gradient is the signal.
        may_skip = wrapper.find_unused_parameters or wrapper.static_graph
        on_gradient = weakref.WeakMethod(self._on_gradient)
        for parameter in wrapper.parameters() if may_skip else self._weights:
            if parameter.requires_grad:
                hook = parameter.register_post_accumulate_grad_hook(lambda _: on_gradient()())  # type: ignore[no-untyped-call,misc]
                weakref.finalize(self, hook.remove)

    def _on_gradient(self) -> None:
        self.is_averaged = False
        backward_pass = torch._C._current_graph_task_id()
        if self._is_due and not self.defers and backward_pass != self._backward_pass:
            self._backward_pass = backward_pass
            torch.autograd.Variable._execution_engine.queue_callback(self.average)

    def average(self) -> None:
        """Leaves every rank with the mean gradient of each table. All ranks call it."""
        weights, mine = link(self._weights), []
        for weight in weights:
            part = weight._slot.sum and weight._slot.sum.merged()
            mine.append(
                part and (part.distinct.ids(), flat(part.values), part.counts(), part.has_clicks())
            )
        gathered = self.gather(mine).values()
        for at, weight in enumerate(weights):
            if not (parts := [theirs[at] for theirs in gathered if theirs[at] is not None]):
                continue
            ids, values, counts = (np.concatenate([it[at] for it in parts]) for at in range(3))
            # Only one rank keeps the counts, or the next exchange would multiply them.
            counts *= self.rank == 0
            mean = part_of(weight._binding, ids, values, counts, any(it[3] for it in parts))
            mean.values.div_(self.size)
            weight._slot.sum = Sum(weight._binding, [mean])
        self.is_averaged = True

    def together(self, work: Callable[[], Any]) -> Any:
        """Gives the result of `work`, once each rank has done its own. If one fails, all raise.

        Ranks that have forked a table then share the first rank's again, which `work` has stepped.
        """
        result, error = None, None
        try:
            result = work()
        except Exception as caught:
            error = caught
        bindings = [weight._binding for weight in self._weights]
        flags = [error is not None, any(binding.is_forked for binding in bindings)]
        counts = torch.tensor(flags, dtype=torch.int64, device=self._device)
        torch.distributed.all_reduce(counts, group=self.group)
        failures, forks = counts.tolist()
        if forks:
            share(self, bindings)
        if failures:
            errors = self.gather(error and describe(error)).values()
            if error is not None:
                raise error
            raise_described(next(filter(None, errors)))
        return result


def replicas_of(weight: Weight) -> Replicas | None:
    return weight._binding.replicas() if weight._binding.replicas else None


@eager
def _before_forward(wrapper: DistributedDataParallel, _: Any) -> None:
    if wrapper not in _of_wrappers:  # It is a copy of another wrapper.
        _of_wrappers[wrapper] = Replicas(wrapper, wrapper.module)
    if torch.is_grad_enabled():
        _of_wrappers[wrapper].begin_forward(wrapper)


def _on_submodule(parent: torch.nn.Module, name: str, model: Any) -> None:
    if isinstance(parent, DistributedDataParallel) and name == "module" and weights_of(model):
        _of_wrappers[parent] = Replicas(parent, model)
        parent.register_forward_pre_hook(_before_forward)


# A wrapper has its process group by the time that it takes its module.
torch.nn.modules.module.register_module_module_registration_hook(_on_submodule)

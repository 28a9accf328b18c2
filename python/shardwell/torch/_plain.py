"""Has any `torch.optim` optimizer train the tables among its parameters."""

from __future__ import annotations

import functools
import json
import warnings
from collections.abc import Callable, Iterator
from itertools import compress, repeat
from operator import attrgetter, eq, is_, itemgetter
from typing import Any

import torch
from torch.optim import Optimizer
from torch.optim import optimizer as hooks

from .. import _checks
from .._errors import InvalidInputError
from . import _aliases, _contents, _rules, _stepping
from ._bulk import flatten, set_all
from ._eager import eager
from ._gradients import discard
from ._replicas import replicas_of
from ._step import Step, aliases_of, binding_of
from ._stepping import Stepping
from ._weight import Weight, is_stepped, link, slot_of

# The attribute for an optimizer's last step, and those of its weights that had no part in it.
_LAST_STEP = "_last_table_step"
_params_of = itemgetter("params")
_owner_of = attrgetter("owner")


def weights_in(optimizer: Optimizer) -> Iterator[tuple[int, Weight]]:
    """Each table's weight, with the number of its group."""
    for number, group in enumerate(optimizer.param_groups):
        yield from [(number, it) for it in group["params"] if type(it) is Weight]


def _weights(optimizer: Optimizer) -> list[Weight]:
    params = list(flatten(map(_params_of, optimizer.param_groups)))
    return list(compress(params, map(is_, map(type, params), repeat(Weight))))


def _is_plain(optimizer: Optimizer) -> bool:
    """One that PyTorch has not set up, such as TorchRec's combined one, only wraps others."""
    is_set_up = hasattr(optimizer, "_optimizer_state_dict_post_hooks")
    return is_set_up and not getattr(optimizer, "_steps_tables", False)


def _attach(optimizer: Optimizer) -> None:
    """Repeats are harmless."""
    if not _is_plain(optimizer):
        return
    rates = vars(optimizer).setdefault("_first_rates", [])
    for group in optimizer.param_groups[len(rates) :]:
        rate = group.get("initial_lr", group.get("lr"))
        rates.append(rate.item() if isinstance(rate, torch.Tensor) else rate)
    link([weight for _, weight in weights_in(optimizer)])
    # It may get tables later, if its model is converted.
    if _put_states not in optimizer._optimizer_state_dict_post_hooks.values():
        optimizer.register_state_dict_post_hook(_put_states, prepend=True)
        optimizer.register_load_state_dict_pre_hook(_take_states)
        optimizer.register_load_state_dict_post_hook(_keep_states, prepend=True)


def _then_attach(method: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(method)
    def wrapper(optimizer: Optimizer, *arguments: Any, **keywords: Any) -> None:
        method(optimizer, *arguments, **keywords)
        _attach(optimizer)

    return wrapper


def steppings_of(optimizer: Optimizer, weights: list[tuple[int, Weight]]) -> list[Stepping]:
    """It leaves out a table that has no optimizer, if the servers lack this one."""
    kind, steppings = _rules.kind_of(optimizer), []
    rules: dict[int, tuple[_rules.Rule, str]] = {}
    for number, weight in weights:
        group = optimizer.param_groups[number]
        if not weight._binding.adopts:
            rate = _scaled(weight, group, vars(optimizer)["_first_rates"][number])
            steppings.append(Stepping(weight, None, (rate, None), optimizer.state))
        elif kind is not None:
            if number not in rules:
                rule = _rules.of_group(kind, group)
                rules[number] = rule, json.dumps(rule)
            rule, text = rules[number]
            steppings.append(Stepping(weight, rule, (rule["lr"], text), optimizer.state))
    return steppings


def _scaled(weight: Weight, group: dict[str, Any], first_rate: float | None) -> float:
    """The table's own rate, times what a scheduler has made of the group's."""
    own: float = weight._binding.table._settings["optimizer"]["lr"]
    if first_rate is None or group.get("lr") is None:
        return own
    rate = _checks.real("lr", group["lr"])
    return rate if first_rate in (0, own) else own * rate / first_rate


def _before_step(optimizer: Optimizer, arguments: Any, keywords: Any) -> Any:
    if not _is_plain(optimizer) or not _weights(optimizer):
        return None
    closure = arguments[1] if len(arguments) > 1 else keywords.get("closure")
    if not callable(closure):
        _step_tables(optimizer)
        return None

    def closure_and_step() -> Any:
        _after_step(optimizer)
        loss = closure()
        _step_tables(optimizer)
        return loss

    if len(arguments) > 1:
        return (arguments[0], closure_and_step, *arguments[2:]), keywords
    return arguments, {**keywords, "closure": closure_and_step}


@eager
def _step_tables(optimizer: Optimizer) -> None:
    step, others = vars(optimizer).get(_LAST_STEP, (None, ()))
    is_scaled = getattr(optimizer, "found_inf", None) is not None
    if (
        step is None
        or is_scaled
        or not step.is_current([(optimizer.param_groups, optimizer.state)])
        or any(map(aliases_of, step.weights))
        or any(map(is_stepped, step.weights))
        or any(map(Weight._has_gradient, others))
    ):
        stepped = _make_step(optimizer)
    else:
        stepped = step.weights
        try:
            step.push()
        finally:
            set_all(map(binding_of, stepped), "version", object())
    # The optimizer passes over a parameter that shows no gradient.
    vars(optimizer)["_stepped_weights"] = stepped
    set_all(stepped, "_is_stepped", True)


def _make_step(optimizer: Optimizer) -> list[Weight]:
    """Gives the weights that it has dealt with."""
    vars(optimizer).pop(_LAST_STEP, None)
    if len(vars(optimizer).get("_first_rates", ())) < len(optimizer.param_groups):
        _attach(optimizer)
    every = list(weights_in(optimizer))
    all_replicas = _stepping.active_replicas(weight for _, weight in every)
    for replicas in all_replicas:
        if not replicas.is_averaged:
            replicas.average()
    weights = [(number, it) for number, it in every if it._has_gradient()]
    steppings = steppings_of(optimizer, weights)
    _check(optimizer, weights, steppings)
    # A fused optimizer is given scaled gradients, and is stepped even after an overflow.
    if getattr(optimizer, "found_inf", None):
        steppings, skipped = [], steppings
    else:
        skipped = []
    if (scale := getattr(optimizer, "grad_scale", None)) is not None:
        for stepping in steppings:
            stepping.weight.grad.mul_(scale.double().reciprocal().float())  # type: ignore[union-attr]
    aliased = [weight for _, weight in weights if weight._binding.aliases]
    _aliases.before_step(aliased)
    try:
        step = _send(steppings, all_replicas)
    finally:
        set_all([it.weight._binding for it in steppings], "version", object())
        _aliases.after_step(aliased)
    if not any(weight._binding.replicas for _, weight in every):
        step.keep([it for _, it in every], [(optimizer.param_groups, optimizer.state)])
        covered = set(map(id, step.weights))
        others = [weight for _, weight in every if id(weight) not in covered]
        vars(optimizer)[_LAST_STEP] = step, others
    return [it.weight for it in steppings + skipped]


def _send(steppings: list[Stepping], all_replicas: list[Any]) -> Step:
    """Gives the step of the tables that no other rank shares."""
    alone = steppings
    for replicas in all_replicas:
        shared = [it for it in alone if replicas_of(it.weight) is replicas]
        alone = [it for it in alone if replicas_of(it.weight) is not replicas]
        if shared:
            _stepping.claim(shared, replicas)
            replicas.together(Step(shared[: 0 if replicas.rank else None]).push)
    _stepping.claim(alone, None)
    step = Step(alone)
    step.push()
    return step


def _check(
    optimizer: Optimizer, weights: list[tuple[int, Weight]], steppings: list[Stepping]
) -> None:
    name = type(optimizer).__name__
    if steppings and isinstance(optimizer, torch.optim.LBFGS):
        raise InvalidInputError("LBFGS needs several gradients for a step, and tables take one")
    for _, weight in weights:
        binding = weight._binding
        if binding.job is not None and binding.job.size > 1 and binding.replicas is None:
            raise InvalidInputError(
                f"the ranks of job {binding.job.name!r} share table {binding.table.name!r}, so "
                "they must step together. Use shardwell.torch.Optimizer(model, dense, job), "
                "or wrap the model in DistributedDataParallel"
            )
        if len(steppings) == len(weights) or not binding.adopts:
            continue
        advice = (
            "Use SGD, Adagrad, Adam or AdamW, or give the table its own optimizer, as with "
            "convert(..., optimizer=shardwell.Adagrad())"
        )
        if not 0 < 4 * weight.numel() <= _contents.MOST_BYTES or binding.is_shared:
            raise InvalidInputError(f"{name} cannot step table {binding.table.name!r}. {advice}")
        warnings.warn(
            f"the servers have no {name}, so each step reads and writes whole tables. {advice}",
            stacklevel=1,
        )


def _after_step(optimizer: Optimizer, *_: Any) -> None:
    set_all(vars(optimizer).pop("_stepped_weights", ()), "_is_stepped", False)


def _discard_first(zero_grad: Callable[..., None]) -> Callable[..., None]:
    """PyTorch reads each gradient before it drops it, which would fetch those of a plan."""

    @functools.wraps(zero_grad)
    def wrapper(optimizer: Optimizer, set_to_none: bool = True) -> None:
        if set_to_none and not torch.compiler.is_compiling() and _LAST_STEP in vars(optimizer):
            weights = _weights(optimizer)
            slots = list(map(slot_of, weights))
            discard(list(compress(slots, map(eq, map(_owner_of, slots), map(id, weights)))))
        zero_grad(optimizer, set_to_none)

    return wrapper


def _served_weights(optimizer: Optimizer) -> set[Weight]:
    """Those whose state is on the servers."""
    is_known = _rules.kind_of(optimizer) is not None
    return {it for _, it in weights_in(optimizer) if is_known or not it._binding.adopts}


def _put_states(optimizer: Optimizer, state_dict: dict[str, Any]) -> None:
    served = _served_weights(optimizer)
    for group, packed in zip(optimizer.param_groups, state_dict["param_groups"], strict=True):
        for weight, key in zip(group["params"], packed["params"], strict=True):
            if weight in served:
                state_dict["state"].pop(key, None)
                if state := _stepping.state_of(weight, optimizer.state.get(weight, {})):
                    state_dict["state"][key] = state


def _take_states(optimizer: Optimizer, state_dict: dict[str, Any]) -> dict[str, Any] | None:
    """Keeps the tables' states from PyTorch, which would cast their ids to floats."""
    served, kind = _served_weights(optimizer), _rules.kind_of(optimizer)
    if not served or len(state_dict["param_groups"]) != len(optimizer.param_groups):
        return None
    states, groups, taken = dict(state_dict["state"]), [], {}
    for group, saved in zip(optimizer.param_groups, state_dict["param_groups"], strict=True):
        keys = list(saved["params"])
        if len(keys) == sum(type(it) is not Weight for it in group["params"]):
            # Shardwell 0.1 saved states in which tables were no parameters.
            rest = iter(keys)
            keys = [object() if type(it) is Weight else next(rest) for it in group["params"]]
        groups.append({**saved, "params": keys})
        for weight, key in zip(group["params"], keys, strict=False):
            if weight in served and key in states:
                adopted = _rules.of_group(kind, saved) if kind and weight._binding.adopts else None
                _stepping.check_loaded(weight, states[key], adopted)
                taken[weight] = _stepping.own_copy(states.pop(key))
    vars(optimizer)["_loaded_states"] = taken
    return {**state_dict, "state": states, "param_groups": groups}


def _keep_states(optimizer: Optimizer) -> None:
    optimizer.state.update(vars(optimizer).pop("_loaded_states", {}))


hooks.register_optimizer_step_pre_hook(_before_step)
hooks.register_optimizer_step_post_hook(_after_step)
# PyTorch has no global hook for an optimizer's making, and those for its state are each one's own.
Optimizer.add_param_group = _then_attach(Optimizer.add_param_group)  # type: ignore[method-assign]
Optimizer.__setstate__ = _then_attach(Optimizer.__setstate__)  # type: ignore[method-assign]
Optimizer.zero_grad = _discard_first(Optimizer.zero_grad)  # type: ignore[method-assign]

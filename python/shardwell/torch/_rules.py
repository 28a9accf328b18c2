"""Between PyTorch's parameter groups and rules: optimizers' settings, as they are sent."""

from __future__ import annotations

import inspect
import json
import operator
from collections.abc import Mapping
from typing import Any

import torch

from .. import _checks, _native
from .._errors import InvalidInputError

Rule = dict[str, Any]

_ADAM = {"eps": 1e-8, "weight_decay": 0.0, "amsgrad": False, "maximize": False}
# Each kind's settings beside the rate and the betas, with their values if a group lacks them.
_SETTINGS: dict[str, dict[str, Any]] = {
    "Sgd": {
        "momentum": 0.0,
        "dampening": 0.0,
        "weight_decay": 0.0,
        "nesterov": False,
        "maximize": False,
    },
    "Adagrad": {
        "lr_decay": 0.0,
        "weight_decay": 0.0,
        "initial_accumulator_value": 0.0,
        "eps": 1e-10,
        "maximize": False,
    },
    "Adam": _ADAM,
    "AdamW": _ADAM,
}
_KINDS: dict[type[torch.optim.Optimizer], str] = {
    torch.optim.SGD: "Sgd",
    torch.optim.Adagrad: "Adagrad",
    torch.optim.AdamW: "AdamW",
    torch.optim.Adam: "Adam",
    torch.optim.SparseAdam: "Adam",
}


def kind_of(optimizer: torch.optim.Optimizer) -> str | None:
    """`None` if the servers have no such optimizer. A subclass counts, unless it has a step."""
    for known, kind in _KINDS.items():
        if isinstance(optimizer, known):
            is_same = inspect.unwrap(type(optimizer).step) is inspect.unwrap(known.step)
            return kind if is_same else None
    return None


def of_group(kind: str, group: Mapping[str, Any]) -> Rule:
    """The rule of one of PyTorch's groups."""
    if kind == "Adam" and group.get("decoupled_weight_decay"):
        kind = "AdamW"
    rule = {"kind": kind, "lr": _checks.real("lr", group["lr"]), **_SETTINGS[kind]}
    return _overlaid(rule | ({"beta1": 0.9, "beta2": 0.999} if "Adam" in kind else {}), group)


def _overlaid(rule: Rule, group: Mapping[str, Any]) -> Rule:
    rule = dict(rule)
    for name, value in rule.items():
        if name in group and name not in ("kind", "lr"):
            is_flag = isinstance(value, bool)
            rule[name] = bool(group[name]) if is_flag else _checks.real(name, group[name])
    if "beta1" in rule and "betas" in group:
        rule["beta1"], rule["beta2"] = (_checks.real("betas", it) for it in group["betas"])
    return rule


def layout(rule: Rule | None) -> tuple[Any, ...]:
    """Rules that have the same can go on from one another's state."""
    if rule is None:
        return ()
    switches = ("momentum", "dampening", "lr_decay", "amsgrad")
    return rule["kind"], *[bool(rule.get(name)) for name in switches]


def as_group(rule: Rule) -> dict[str, Any]:
    """The rule's settings under the names that schedulers know."""
    group = {"weight_decay": 0.0, **{k: v for k, v in rule.items() if k != "kind"}}
    if "beta1" in group:
        group["betas"] = group.pop("beta1"), group.pop("beta2")
    return group


class Tuning:
    """Follows the group of a table that has its own optimizer, which keeps its kind."""

    def __init__(self, rule: Rule) -> None:
        settings = as_group(rule)
        del settings["lr"]
        self._read = operator.itemgetter(*settings)
        self._start = self._read(settings)

    def of(self, group: Mapping[str, Any], own: Rule) -> _native.Rule:
        """The rate, and the other settings if the group's are no longer those of the start."""
        rate = _checks.real("lr", group["lr"])
        if self._read(group) == self._start:
            return rate, None
        rule = _overlaid(own, group)
        if "max_momentum" in group and not own.get("momentum", True):
            # A scheduler cycles every group's momentum, but these rows store none.
            rule["momentum"] = 0.0
        if group["weight_decay"] and "weight_decay" not in own:
            raise InvalidInputError(f"{own['kind']} has no weight_decay; use its l2")
        return rate, json.dumps(rule)

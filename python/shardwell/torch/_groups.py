"""The parameter groups and the `state_dict` of `Optimizer`."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_map_only

from .._errors import InvalidInputError
from . import _rules, _stepping
from ._local import take_out
from ._served import Served
from ._weight import Weight, link


class Groups(torch.optim.Optimizer):
    """Shows tables and dense optimizers to schedulers and checkpoints as one optimizer."""

    _weights: list[Weight]
    _served: Served | None
    _local: list[Any]
    # Whether the dense optimizers were given as a list.
    _is_list: bool
    # The rule that tables without an optimizer take from the dense tables.
    _adopted: _rules.Rule | None
    _table_groups: list[dict[str, Any]]

    def _group_tables(self) -> None:
        """A table that takes on a `torch.optim` optimizer stays in that one's group."""
        firsts = link(self._weights)
        self._grouped = [it for it in firsts if self._adopted or not it._binding.adopts]
        take_out(self._local, [it for it in self._weights if not it._binding.adopts])
        self._table_groups = []
        self._tunings = []
        for first in self._grouped:
            rule = self._rule_of(first)
            params = [it for it in self._weights if it._slot is first._slot]
            group = {"params": params, "table": first.table.name, **_rules.as_group(rule)}
            self._table_groups.append(group)
            self._tunings.append(_rules.Tuning(rule))

    def _rule_of(self, weight: Weight) -> _rules.Rule:
        rule = self._adopted if weight._binding.adopts else weight.table._settings["optimizer"]
        assert rule
        return rule

    def _offer_momentum(self) -> None:
        """`OneCycleLR` and `CyclicLR` cycle every group's betas, or every group's momentum."""
        if any("betas" in group for group in self.param_groups):
            self.defaults["betas"] = (0.9, 0.999)
            for group in self.param_groups:
                if "betas" not in group:
                    group.update(betas=(0.9, 0.999), cycles_by_betas="momentum" in group)
        else:
            self.defaults["momentum"] = 0.0

    @property
    def _dense(self) -> list[Any]:
        return [self._served] if self._served else self._local

    @property
    def param_groups(self) -> list[dict[str, Any]]:
        """Those of the tables, and then those of `dense`."""
        return self._table_groups + [group for it in self._dense for group in it.param_groups]

    @param_groups.setter
    def param_groups(self, groups: list[dict[str, Any]]) -> None:
        self._table_groups = groups[: len(self._grouped)]

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Adds dense parameters to `dense`."""
        if isinstance(param_group["params"], list) and not param_group["params"]:
            return  # The placeholder from `__init__`.
        if len(self._dense) != 1:
            raise InvalidInputError(
                "add the group to one of the dense optimizers"
                if self._dense
                else "dense parameters need Optimizer(model, dense=...)"
            )
        params = param_group["params"]
        params = [params] if isinstance(params, torch.Tensor) else list(params)
        known = set(self._weights)
        if any(isinstance(it, Weight) and it not in known for it in params):
            raise InvalidInputError("make a new Optimizer for a model that has gained a table")
        grouped = {it for group in self._table_groups for it in group["params"]}
        self._dense[0].add_param_group(
            {**param_group, "params": [it for it in params if it not in grouped]}
        )
        self._offer_momentum()

    def state_dict(self) -> dict[str, Any]:
        """The tables' groups, their rows' state by group number, and the state of `dense`."""
        for before in self._optimizer_state_dict_pre_hooks.values():
            before(self)
        states = [_stepping.state_of(it, self.state.get(it, {})) for it in self._grouped]
        dense = [it.state_dict() for it in self._dense]
        state: dict[str, Any] = without_numpy(
            {
                "tables": [{**group, "params": []} for group in self._table_groups],
                "state": {number: it for number, it in enumerate(states) if it},
                "dense": dense if self._is_list else next(iter(dense), None),
            }
        )
        for after in self._optimizer_state_dict_post_hooks.values():
            state = after(self, state) or state
        return state

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Takes what `state_dict` gave. Tables are matched by their order in the model."""
        state_dict = dict(state_dict)
        for before in self._optimizer_load_state_dict_pre_hooks.values():
            state_dict = before(self, state_dict) or state_dict
        if "tables" not in state_dict:
            raise InvalidInputError(
                "this is the state of a torch.optim optimizer; load it into one"
            )
        groups, dense = state_dict["tables"], state_dict["dense"]
        dense = dense if isinstance(dense, list) else [dense] if dense is not None else []
        names, theirs = ([it["table"] for it in its] for its in (self._table_groups, groups))
        is_reordered = names != theirs and sorted(names) == sorted(theirs)
        if is_reordered or (len(names), len(self._dense)) != (len(theirs), len(dense)):
            raise InvalidInputError(
                f"the state is for the tables {theirs} and {len(dense)} dense optimizers, but this "
                f"optimizer has {names} and {len(self._dense)}"
            )
        states = {self._grouped[at]: it for at, it in state_dict.get("state", {}).items()}
        for weight, state in states.items():
            _stepping.check_loaded(weight, state, self._rule_of(weight))
        for optimizer, state in zip(self._dense, dense, strict=True):
            optimizer.load_state_dict(state)
        self._table_groups = [
            {**ours, **saved, "params": ours["params"], "table": ours["table"]}
            for ours, saved in zip(self._table_groups, groups, strict=True)
        ]
        self.state.clear()
        self.state.update({weight: _stepping.own_copy(it) for weight, it in states.items()})
        self._offer_momentum()
        for after in self._optimizer_load_state_dict_post_hooks.values():
            after(self)


def without_numpy(state: Any) -> Any:
    """A scheduler may leave a NumPy number as a rate, which `weights_only` would refuse."""
    return tree_map_only(np.generic, lambda number: number.item(), state)

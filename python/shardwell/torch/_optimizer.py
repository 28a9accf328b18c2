"""The optimizer that sends row gradients to the servers."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, overload

import torch

from .. import _checks
from .._errors import InvalidInputError, MemoryFullError, UnavailableError
from .._sparse import SparseTable
from ._eager import eager
from ._fetch import by_cluster
from ._gradients import Gradients, flat
from ._modules import TableModule


class Optimizer(torch.optim.Optimizer):
    """Trains a model's tables, each with its own optimizer, and its dense parameters with `dense`.

    `param_groups` has a group for each table, named by its `"table"`, and then the groups of
    `dense`. Schedulers and `GradScaler` therefore work on both. Row gradients add up over calls of
    `backward()`, and `step()` uses them up.
    """

    # GradScaler calls `step` even after an overflow, so that the rows' gradients are discarded.
    _step_supports_amp_scaling = True

    def __init__(self, model: torch.nn.Module, dense: torch.optim.Optimizer | None = None) -> None:
        if not isinstance(model, torch.nn.Module):
            raise InvalidInputError(f"pass the model itself, not {type(model).__name__}")
        _check_dense(model, dense)
        self._dense = dense
        self._tables = _share_gradients(model)
        if not self._tables and dense is None:
            raise InvalidInputError("the model has nothing to train")
        groups = [
            {"params": [], "table": it.table.name, "lr": _rate(it.table)} for it in self._tables
        ]
        super().__init__([{"params": []}], {})
        self._link(groups)

    def _link(self, table_groups: list[dict[str, Any]]) -> None:
        for group, gradients in zip(table_groups, self._tables, strict=True):
            group["params"] = gradients.leaves
        self.param_groups = table_groups + (self._dense.param_groups if self._dense else [])

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Adds dense parameters to `dense`."""
        if not param_group["params"] and not self.param_groups:
            return  # The placeholder from `__init__`.
        if self._dense is None:
            raise InvalidInputError("dense parameters need Optimizer(model, dense=...)")
        self._dense.add_param_group(param_group)
        self._link(self.param_groups[: len(self._tables)])

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Discards the gradients of rows and of dense parameters."""
        for gradients in self._tables:
            gradients.clear()
        if self._dense is not None:
            self._dense.zero_grad(set_to_none)

    def clip_grad_norm_(
        self, max_norm: float, norm_type: float = 2.0, error_if_nonfinite: bool = False
    ) -> torch.Tensor:
        """`torch.nn.utils.clip_grad_norm_` over rows and dense parameters together."""
        for gradients in self._tables:
            gradients.merge()
        # The infinity norm of no numbers is an error.
        parameters = [it for it in self._parameters() if it.numel()]
        return torch.nn.utils.clip_grad_norm_(parameters, max_norm, norm_type, error_if_nonfinite)

    @overload
    def step(self, closure: None = None) -> None: ...
    @overload
    def step(self, closure: Callable[[], float]) -> float: ...

    @eager
    def step(self, closure: Callable[[], float] | None = None) -> float | None:
        """Updates the rows, in one round trip to each server, and then the dense parameters.

        If the rows' update is refused, nothing moves. After `UnavailableError` the gradients are
        still there, and the step can be tried again. After `MemoryFullError` everything has moved
        but the rows that it names.
        """
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        if getattr(self, "found_inf", False):
            for gradients in self._tables:
                gradients.clear()
            return loss
        if (scale := getattr(self, "grad_scale", None)) is not None:
            self._unscale(scale)
        full = self._push()
        if self._dense is not None:
            self._dense.step()
        if full is not None:
            raise full
        return loss

    def _parameters(self) -> list[torch.Tensor]:
        return [it for group in self.param_groups for it in group["params"]]

    def _unscale(self, scale: torch.Tensor) -> None:
        factor = scale.double().reciprocal().float()
        for parameter in self._parameters():
            if parameter.grad is not None:
                parameter.grad.detach().mul_(factor.to(parameter.grad.device))

    def _push(self) -> MemoryFullError | None:
        full = None
        for cluster, positions in by_cluster(gradients.table for gradients in self._tables):
            pushes = []
            for position in positions:
                gradients, lr = self._tables[position], self.param_groups[position]["lr"]
                if merged := gradients.merge():
                    (seen, sums), table, lr = (
                        merged,
                        gradients.table._native,
                        _checks.real("lr", lr),
                    )
                    pushes.append((table, seen.distinct, flat(sums), lr, seen.tallies))
            spent = positions
            try:
                cluster.push_distinct(pushes)
            except MemoryFullError as error:
                full = error
            except UnavailableError:
                spent = []
                raise
            finally:
                for position in spent:
                    self._tables[position].clear()
                    self._tables[position].steps += 1
        return full

    def state_dict(self) -> dict[str, Any]:
        """The tables' groups and the state of `dense`. The rows' state lives on the servers."""
        groups = self.param_groups[: len(self._tables)]
        return {
            "tables": [{**group, "params": []} for group in groups],
            "dense": self._dense.state_dict() if self._dense else None,
        }

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Takes what `state_dict` gave."""
        ours = ([it.table.name for it in self._tables], self._dense is not None)
        groups = [dict(group) for group in state_dict.get("tables", [])]
        theirs = ([group["table"] for group in groups], state_dict.get("dense") is not None)
        if ours != theirs:
            raise InvalidInputError(
                f"the state is for (tables, dense) = {theirs}, but this optimizer has {ours}"
            )
        if self._dense is not None:
            self._dense.load_state_dict(state_dict["dense"])
        self._link(groups)

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_dense": self._dense, "_tables": self._tables}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._link(self.param_groups[: len(self._tables)])


def _rate(table: SparseTable) -> float:
    return float(table._settings["optimizer"]["lr"])


def _share_gradients(model: torch.nn.Module) -> list[Gradients]:
    """One for each table that can be trained, so that its modules' gradients are summed."""
    shared: dict[SparseTable, Gradients] = {}
    for module in model.modules():
        if not isinstance(module, TableModule):
            continue
        if module.table._settings["optimizer"] is not None:
            module._gradients = shared.setdefault(module.table, module._gradients)
        elif not module.freeze:
            raise InvalidInputError(
                f"table {module.table.name!r} has no optimizer; give it one, or pass freeze=True"
            )
    return list(shared.values())


def _check_dense(model: torch.nn.Module, dense: torch.optim.Optimizer | None) -> None:
    if dense is not None and not isinstance(dense, torch.optim.Optimizer):
        raise InvalidInputError(f"dense must be a torch.optim optimizer, not {dense!r}")
    covered = {it for group in dense.param_groups for it in group["params"]} if dense else set()
    left = [name for name, it in model.named_parameters() if it.requires_grad and it not in covered]
    if left:
        names = ", ".join(left[:5]) + (f" and {len(left) - 5} more" if len(left) > 5 else "")
        raise InvalidInputError(
            f"no optimizer would train {names}; pass one such as "
            "dense=torch.optim.Adam(model.parameters()), or turn off requires_grad"
        )

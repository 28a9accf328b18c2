"""The optimizer that sends row gradients to the servers."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any, overload

import torch

from .. import _checks, _native, _settings
from .._cluster import Cluster
from .._errors import InvalidInputError, MemoryFullError, UnavailableError
from .._job import Job
from .._sparse import SparseTable
from ._dense import Served, check_local, wrappers
from ._eager import eager
from ._fetch import by_cluster
from ._gradients import Gradients, flat
from ._modules import TableModule
from ._scaling import report_overflow


class Optimizer(torch.optim.Optimizer):
    """Trains a model's tables, each with its own optimizer, and its dense parameters with `dense`.

    `dense` is a `torch.optim` optimizer, which keeps the parameters in this process, or one of
    Shardwell's, which moves each to the dense table `f"{name}/{parameter}"`; if that exists, the
    model takes its values. With a `job`, `step()` is a step of that job.

    `param_groups` has a group for each table, named by its `"table"`, and then the groups of
    `dense`. Schedulers and `GradScaler` therefore work on both. Row gradients add up over calls of
    `backward()`, and `step()` uses them up.
    """

    # GradScaler calls `step` even after an overflow, so that the rows' gradients are discarded.
    _step_supports_amp_scaling = True
    # How far a step came that is to be tried again.
    _is_unscaled = _is_dense_sent = _is_applied = False

    def __init__(
        self,
        model: torch.nn.Module,
        dense: torch.optim.Optimizer | _settings.Optimizer | None = None,
        job: Job | None = None,
        *,
        name: str = "dense",
    ) -> None:
        if not isinstance(model, torch.nn.Module):
            raise InvalidInputError(f"pass the model itself, not {type(model).__name__}")
        if job is not None and not isinstance(job, Job):
            raise InvalidInputError(f"job must come from cluster.job(), not {job!r}")
        self._job, self._tables = job, _share_gradients(model)
        if job is not None:
            for gradients in self._tables:
                job._check(gradients.table)
        # Ranks that share local parameters must clip and skip alike, which only a sync job sees to.
        self._peers: list[Any] = []
        if isinstance(dense, _settings.Optimizer):
            dense = Served(model, dense, _cluster(model, job), _checks.text("name", name))
        else:
            check_local(model, dense, job)
            self._peers = wrappers(model)[:1] if not self._is_sync() else []
        self._dense = dense
        if not self._tables and dense is None:
            raise InvalidInputError("the model has nothing to train")
        groups = [
            {"params": [], "table": it.table.name, "lr": _rate(it.table)} for it in self._tables
        ]
        super().__init__([{"params": []}], {})
        self._link(groups)
        self._follow_dense()

    def _follow_dense(self) -> None:
        """Loading a state gives `dense` new groups."""
        if self._dense is not None:
            self._dense.register_load_state_dict_post_hook(lambda _: self._relink())

    def _relink(self) -> None:
        self._link(self.param_groups[: len(self._tables)])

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
        self._relink()

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Discards the gradients of rows and of dense parameters."""
        self._is_unscaled = self._is_dense_sent = self._is_applied = False
        for gradients in self._tables:
            gradients.clear()
        if self._dense is not None:
            self._dense.zero_grad(set_to_none)

    def clip_grad_norm_(
        self, max_norm: float, norm_type: float = 2.0, error_if_nonfinite: bool = False
    ) -> torch.Tensor:
        """`torch.nn.utils.clip_grad_norm_` over rows and dense parameters together.

        In a sync job all ranks call it, and all scale by one factor, from the largest norm.
        """
        for gradients in self._tables:
            gradients.merge()
        grads = [it.grad for it in self._parameters() if it.grad is not None and it.grad.numel()]
        norms = [
            torch.linalg.vector_norm(it.to_dense(), norm_type).float().to(grads[0].device)
            for it in grads
        ]
        norm: torch.Tensor = torch.linalg.vector_norm(
            torch.stack(norms or [torch.zeros(())]), norm_type
        )
        if self._job is not None and self._is_sync():
            norm.fill_(self._job._native.largest(norm.item()))
        norm = self._largest_of_peers(norm)
        if error_if_nonfinite and not norm.isfinite():
            raise RuntimeError(
                f"the gradients' norm is non-finite ({norm}), so it cannot be clipped"
            )
        factor = (max_norm / (norm + 1e-6)).clamp(max=1)
        for grad in grads:
            grad.detach().mul_(factor.to(grad.device))
        return norm

    @overload
    def step(self, closure: None = None) -> None: ...
    @overload
    def step(self, closure: Callable[[], float]) -> float: ...

    @eager
    def step(self, closure: Callable[[], float] | None = None) -> float | None:
        """Updates the tables, as the job's mode says or else at once, and then local parameters.

        If the update is refused, nothing moves. After `UnavailableError` the gradients are still
        there, and the step can be tried again. Without a job, `MemoryFullError` comes once
        everything has moved but the rows that it names.
        """
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        try:
            skip, full = (False, None) if self._is_applied else self._apply()
            self._is_applied = not skip
            if self._dense is not None and not skip:
                self._dense.step()
            self._is_applied = False
            if full is not None:
                raise full
        except BaseException:
            # A scaler leaves these behind, and would multiply its next scale into the old one.
            for name in ("grad_scale", "found_inf"):
                vars(self).pop(name, None)
            raise
        return loss

    def _apply(self) -> tuple[bool, MemoryFullError | None]:
        """The servers' part of a step. Gives whether it was skipped, and what is to be raised."""
        overflow = getattr(self, "found_inf", None)
        skip = overflow is not None and bool(
            self._largest_of_peers(torch.as_tensor(overflow).float())
        )
        if not (skip or self._is_unscaled or (scale := getattr(self, "grad_scale", None)) is None):
            self._unscale(scale)
        full, spent = None, True
        try:
            if self._job is not None:
                skip = not self._job._native.update(
                    self._update(range(len(self._tables)), True), skip
                )
            elif not skip:
                full = self._push()
        except UnavailableError:
            spent = False
            raise
        finally:
            self._is_unscaled, self._is_dense_sent = not spent, self._is_dense_sent and not spent
            for gradients in self._tables if spent else ():
                gradients.clear()
                gradients.steps += 1
        if skip and overflow is not None and not overflow:
            report_overflow(self)
        return skip, full

    def _is_sync(self) -> bool:
        return self._job is not None and self._job._mode == "sync"

    def _largest_of_peers(self, number: torch.Tensor) -> torch.Tensor:
        for wrapper in self._peers:
            number = number.to(wrapper.device, copy=True)
            torch.distributed.all_reduce(
                number, torch.distributed.ReduceOp.MAX, wrapper.process_group
            )
        return number

    def _parameters(self) -> list[torch.Tensor]:
        return [it for group in self.param_groups for it in group["params"]]

    def _unscale(self, scale: torch.Tensor) -> None:
        factor = scale.double().reciprocal().float()
        for parameter in self._parameters():
            if parameter.grad is not None:
                parameter.grad.detach().mul_(factor.to(parameter.grad.device))

    def _update(self, positions: Iterable[int], with_dense: bool) -> _native.Update:
        served = self._dense if with_dense and isinstance(self._dense, Served) else None
        update: _native.Update = ([], served.gradients() if served else [])
        for position in positions:
            gradients, lr = self._tables[position], self.param_groups[position]["lr"]
            if merged := gradients.merge():
                (seen, sums), table, lr = merged, gradients.table._native, _checks.real("lr", lr)
                update[0].append((table, seen.distinct, flat(sums), lr, seen.tallies))
        return update

    def _push(self) -> MemoryFullError | None:
        """One round trip for each connection."""
        full, groups = None, dict(by_cluster(gradients.table for gradients in self._tables))
        home = self._dense._cluster._native if isinstance(self._dense, Served) else None
        for cluster, positions in {**({home: []} if home else {}), **groups}.items():
            try:
                cluster.push_distinct(
                    self._update(positions, cluster is home and not self._is_dense_sent)
                )
            except MemoryFullError as error:
                full = error
            # Should a later connection fail, these must not be sent again.
            self._is_dense_sent |= cluster is home
            for position in positions:
                self._tables[position].clear()
        return full

    def state_dict(self) -> dict[str, Any]:
        """The tables' groups and the state of `dense`. The rows' state lives on the servers."""
        for before in self._optimizer_state_dict_pre_hooks.values():
            before(self)
        groups = self.param_groups[: len(self._tables)]
        state: dict[str, Any] = {
            "tables": [{**group, "params": []} for group in groups],
            "dense": self._dense.state_dict() if self._dense else None,
        }
        for after in self._optimizer_state_dict_post_hooks.values():
            state = after(self, state) or state
        return state

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Takes what `state_dict` gave."""
        state_dict = dict(state_dict)
        for before in self._optimizer_load_state_dict_pre_hooks.values():
            state_dict = before(self, state_dict) or state_dict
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
        for after in self._optimizer_load_state_dict_post_hooks.values():
            after(self)

    def __getstate__(self) -> dict[str, Any]:
        return {
            **super().__getstate__(),
            **{it: getattr(self, it) for it in ("_dense", "_tables", "_job", "_peers")},
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._relink()
        self._follow_dense()


def _cluster(model: torch.nn.Module, job: Job | None) -> Cluster:
    owners = [job] if job else [it.table for it in model.modules() if isinstance(it, TableModule)]
    if not owners:
        raise InvalidInputError("a model without tables needs a job, to say which cluster is meant")
    return owners[0]._cluster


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

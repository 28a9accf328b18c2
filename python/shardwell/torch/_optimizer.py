"""The optimizer for jobs, and for dense parameters on the servers."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterable, Sequence
from itertools import compress
from operator import attrgetter
from typing import Any, overload

import torch

from .. import _native, _settings
from .._errors import InvalidInputError, MemoryFullError, UnavailableError
from .._job import Geo, Job
from . import _aliases, _plain, _stepping
from ._bulk import set_all
from ._eager import eager
from ._gradients import discard
from ._groups import Groups
from ._local import check_local
from ._names import wrappers
from ._ranks import JobRanks, Ranks, share_in_job
from ._replicas import Replicas, replicas_of
from ._scaling import report_overflow
from ._served import Served
from ._step import Share, Step, aliases_of, binding_of, rows_updates
from ._stepping import Stepping
from ._weight import Weight, slot_of, weights_of

Dense = torch.optim.Optimizer | Sequence[torch.optim.Optimizer] | _settings.Optimizer
_wrapper_of = attrgetter("_binding.replicas")


class Optimizer(Groups):
    """Trains a model's tables and, with `dense`, its other parameters, as steps of a `job`.

    `dense` is one or more `torch.optim` optimizers, which keep the parameters in this process, or
    one of Shardwell's, which moves each to the dense table `f"{name}/{parameter}"`; if that
    exists, the model takes its values. `name` defaults to `"dense"`. A table that has no optimizer
    of its own takes that of `dense`.

    `param_groups` has a group for each table that is in none of `dense`'s, named by its `"table"`,
    and then the groups of `dense`. Schedulers and `GradScaler` therefore work on both. `step()`
    uses up the rows' gradients.
    """

    _steps_tables = True
    # GradScaler calls `step` even after an overflow, so that the rows' gradients are discarded.
    _step_supports_amp_scaling = True
    # How far a step came that is to be tried again.
    _is_unscaled = _is_dense_sent = _is_applied = False
    _dense_done = 0
    _step: Step | None = None

    def __init__(
        self,
        model: torch.nn.Module,
        dense: Dense | None = None,
        job: Job | None = None,
        *,
        name: str | None = None,
    ) -> None:
        if not isinstance(model, torch.nn.Module):
            raise InvalidInputError(f"pass the model itself, not {type(model).__name__}")
        if job is not None and not isinstance(job, Job):
            raise InvalidInputError(f"job must come from cluster.job(), not {job!r}")
        self._job, self._weights = job, weights_of(model)
        self._served = None
        self._is_list = isinstance(dense, list | tuple)
        self._local = []
        if not isinstance(dense, _settings.Optimizer):
            if name is not None:
                raise InvalidInputError(
                    "name is for dense tables, which need dense=shardwell.Adam()"
                )
            self._local = (
                list(dense)
                if isinstance(dense, list | tuple)
                else [dense]
                if dense is not None
                else []
            )
            check_local(model, self._local, job)
        if job is not None:
            for weight in self._weights:
                job._check(weight.table)
            share_in_job(job, [weight._binding for weight in self._weights])
        if isinstance(dense, _settings.Optimizer):
            self._served = Served(model, dense, job, name)
        # Ranks under DDP must clip and skip alike, which a sync job sees to by itself.
        self._peers = [] if self._is_sync() else wrappers(model)[:1]
        for replicas in filter(None, map(replicas_of, self._weights)):
            replicas.defers = self._is_sync()
        self._adopted = self._served._rule if self._served else None
        self._group_tables()
        if not self._table_groups and not self._dense:
            raise InvalidInputError("the model has nothing to train")
        groups = self._table_groups
        super().__init__([{"params": []}], {})
        self._table_groups = groups
        self._offer_momentum()

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Discards the gradients of rows and of dense parameters."""
        self._is_unscaled = self._is_dense_sent = self._is_applied = False
        self._dense_done = 0
        discard(list(map(slot_of, self._weights)))
        for dense in self._dense:
            dense.zero_grad(set_to_none)

    @torch.no_grad()
    def clip_grad_norm_(
        self, max_norm: float, norm_type: float = 2.0, error_if_nonfinite: bool = False
    ) -> torch.Tensor:
        """`torch.nn.utils.clip_grad_norm_` over rows and dense parameters together.

        In a sync job all ranks call it, and all scale by one factor, from the largest norm.
        """
        self._average()
        grads = [it for it in self._gradients() if it.numel()]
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
            grad.mul_(factor.to(grad.device))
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
            for dense in () if skip else self._dense[self._dense_done :]:
                dense.step()
                self._dense_done += 1
            _aliases.after_step(self._aliased())
            self._is_applied, self._dense_done = False, 0
            if full is not None:
                raise full
        except BaseException:
            # A scaler leaves these behind, and would multiply its next scale into the old one.
            for name in ("grad_scale", "found_inf"):
                vars(self).pop(name, None)
            raise
        return loss

    @torch.no_grad()
    def _apply(self) -> tuple[bool, MemoryFullError | None]:
        """The servers' part of a step. Gives whether it was skipped, and what is to be raised."""
        all_replicas = self._replicas()
        if not self._is_sync():
            self._average()
        overflow = getattr(self, "found_inf", None)
        skip = overflow is not None and bool(
            self._largest_of_peers(torch.as_tensor(overflow).float())
        )
        if not (skip or self._is_unscaled or (scale := getattr(self, "grad_scale", None)) is None):
            factor = scale.double().reciprocal().float()
            for gradient in self._gradients():
                gradient.mul_(factor.to(gradient.device))
        full, spent = None, True
        try:
            _aliases.before_step(self._aliased())
            step = self._current_step(all_replicas)
            if self._served is not None:
                self._served.open_unfrozen()
            if all_replicas and not self._is_sync():
                skip, full = all_replicas[0].together(lambda: self._send(step, skip))
            else:
                skip, full = self._send(step, skip)
        except UnavailableError:
            spent = False
            raise
        finally:
            self._is_unscaled, self._is_dense_sent = not spent, self._is_dense_sent and not spent
            if spent:
                set_all(map(binding_of, self._weights), "version", object())
                discard(list(map(slot_of, self._weights)))
        if skip and overflow is not None and not overflow:
            report_overflow(self)
        return skip, full

    def _aliased(self) -> Iterable[Weight]:
        return compress(self._weights, map(aliases_of, self._weights))

    def _replicas(self) -> list[Replicas]:
        wrapped = compress(self._weights, map(_wrapper_of, self._weights))
        return _stepping.active_replicas(wrapped)

    def _current_step(self, all_replicas: list[Replicas]) -> Step:
        tuned = [
            (self._table_groups, self.state),
            *((it.param_groups, it.state) for it in self._local),
        ]
        step = self._step
        if step is None or not step.is_current(tuned):
            steppings = self._steppings()
            covered = {id(it.weight._slot) for it in steppings}
            self._uncovered = [it for it in self._weights if id(it._slot) not in covered]
            self._check_uncovered()
            self._claim(steppings, all_replicas)
            step = self._step = Step(steppings)
            step.keep(self._weights, tuned)
        self._check_uncovered()
        return step

    def _check_uncovered(self) -> None:
        for weight in self._uncovered:
            if weight._slot.has_sum():
                raise InvalidInputError(
                    f"no optimizer would train table {weight.table.name!r}; add its weight to dense"
                )

    def _steppings(self) -> list[Stepping]:
        if "betas" in self.defaults:
            for group in self.param_groups:
                if group.get("cycles_by_betas") and "max_momentum" in group:
                    group["momentum"] = group["betas"][0]
        steppings = []
        for weight, group, tuning in zip(
            self._grouped, self._table_groups, self._tunings, strict=True
        ):
            rule = self._rule_of(weight)
            sent = tuning.of(group, rule)
            if weight._binding.adopts:
                steppings.append(
                    Stepping(weight, rule, (sent[0], sent[1] or json.dumps(rule)), self.state)
                )
            else:
                steppings.append(Stepping(weight, None, sent, self.state))
        if len(steppings) == len(self._weights):
            return steppings
        for dense in self._local:
            weights = [(at, it) for at, it in _plain.weights_in(dense) if it._slot.owner == id(it)]
            steppings += _plain.steppings_of(dense, weights)
        return steppings

    def _claim(self, steppings: list[Stepping], all_replicas: list[Replicas]) -> None:
        """All ranks settle the rows' state for the same tables, whichever they have looked up."""
        job = self._job
        claimed = [
            it
            for it in steppings
            if it.weight in it.states or (it.adopted and it.weight.requires_grad)
        ]
        if claimed:
            ranks: Ranks | None = all_replicas[0] if all_replicas else None
            if job is not None and job.size > 1:
                ranks = JobRanks(job)
            is_geo = job is not None and isinstance(job._mode, Geo)
            _stepping.claim(claimed, ranks, may_reset=not is_geo)

    def _average(self) -> None:
        for replicas in self._replicas():
            if not replicas.is_averaged:
                replicas.average()

    def _is_sync(self) -> bool:
        return self._job is not None and self._job._mode == "sync"

    def _largest_of_peers(self, number: torch.Tensor) -> torch.Tensor:
        for wrapper in self._peers:
            number = number.to(wrapper.device, copy=True)
            torch.distributed.all_reduce(
                number, torch.distributed.ReduceOp.MAX, wrapper.process_group
            )
        return number

    def _gradients(self) -> list[torch.Tensor]:
        """Of a table, just the rows that have one."""
        sums = [it._slot.sum for it in self._weights if it._slot.owner == id(it)]
        dense = [
            it for group in self.param_groups for it in group["params"] if type(it) is not Weight
        ]
        return [
            *(it.merged().values for it in sums if it is not None),
            *(it.grad for it in dense if it.grad is not None),
        ]

    def _share_of(self, weight: Weight) -> float:
        """What this rank's gradient is multiplied by. Once all have the mean, one sends it."""
        replicas, job = replicas_of(weight), self._job
        if replicas is None or not replicas.is_active or not replicas.is_averaged:
            return 1
        if job is not None and isinstance(job._mode, Geo):
            return 1  # Each rank trains a copy.
        # The servers divide a sync job's sum by its ranks.
        return 0 if replicas.rank else replicas.size if self._is_sync() else 1

    def _update(self, share: Share | None, with_dense: bool) -> _native.Update:
        served = self._served if with_dense else None
        # DDP has given every rank the mean of the dense gradients too.
        if served and self._peers and not all(map(self._share_of, self._weights)):
            served = None
        dense = served.gradients() if served else []
        if share is None or not self._replicas():
            return *(share.update() if share else (None, [])), dense
        scaled = [(it, self._share_of(it.weight)) for it in share.steppings]
        return None, rows_updates([(it, factor) for it, factor in scaled if factor]), dense

    def _send(self, step: Step, skip: bool) -> tuple[bool, MemoryFullError | None]:
        """Without a job, one round trip for each connection."""
        if self._job is not None:
            # The job's cluster may have been reached through several connections.
            shares = list(step.shares.values())
            whole = shares[0] if len(shares) == 1 else Share(step.steppings)
            return not self._job._native.update(self._update(whole, True), skip), None
        if skip:
            return True, None
        full = None
        home = self._served.cluster._native if self._served else None
        for cluster, share in {**({home: None} if home else {}), **step.shares}.items():
            try:
                cluster.push_distinct(
                    self._update(share, cluster is home and not self._is_dense_sent)
                )
            except MemoryFullError as error:
                full = error
            # Should a later connection fail, these must not be sent again.
            self._is_dense_sent |= cluster is home
            if share and len(step.shares) > 1:
                discard(share.slots)
        return False, full

    def __getstate__(self) -> dict[str, Any]:
        names = ["defaults", "state", "_job", "_weights", "_served", "_local", "_is_list", "_peers"]
        names += ["_adopted", "_grouped", "_table_groups", "_tunings"]
        return {name: getattr(self, name) for name in names}

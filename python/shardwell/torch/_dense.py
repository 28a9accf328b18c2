"""Where a model's dense parameters live: in dense tables, or in this process."""

from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel

from .. import _checks, _native, _settings
from .._arrays import Rows
from .._cluster import Cluster
from .._errors import InvalidInputError
from .._job import Job
from ._gradients import flat


class Served(torch.optim.Optimizer):
    """Keeps each trainable parameter as the copy of a dense table, which the servers train."""

    def __init__(
        self, model: torch.nn.Module, optimizer: _settings.Optimizer, cluster: Cluster, prefix: str
    ) -> None:
        named = {name: it for name, it in model.named_parameters() if it.requires_grad}
        self._cluster = cluster
        self._tables = [
            cluster.dense_table(f"{prefix}/{name}", it, optimizer=optimizer)
            for name, it in named.items()
        ]
        super().__init__([{"params": list(named.values())}], {"lr": optimizer.lr})
        self.pull()
        cluster._mirrors.add(self)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        if self.param_groups:
            raise InvalidInputError(
                "parameters on the servers are fixed when the Optimizer is made"
            )
        super().add_param_group(param_group)

    def gradients(self) -> list[tuple[_native.Dense, Rows, float]]:
        [group] = self.param_groups
        return [
            (table._native, flat(it.grad.to_dense().float()), _checks.real("lr", group["lr"]))
            for table, it in zip(self._tables, group["params"], strict=True)
            if it.grad is not None
        ]

    @torch.no_grad()
    def pull(self) -> None:
        """Reads straight into the parameters where it can."""
        parameters = self.param_groups[0]["params"]
        rooms = [
            it if _is_plain(it) else torch.empty(it.shape, dtype=torch.float32, device="cpu")
            for it in parameters
        ]
        pulls = zip(self._tables, rooms, strict=True)
        self._cluster._native.pull_dense([(table._native, flat(room)) for table, room in pulls])
        for parameter, room in zip(parameters, rooms, strict=True):
            if room is not parameter:
                parameter.copy_(room)

    def step(self, closure: Any = None) -> Any:
        """Follows the servers' step."""
        self.pull()
        for parameter in self.param_groups[0]["params"]:
            torch.autograd.graph.increment_version(parameter)

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_cluster": self._cluster, "_tables": self._tables}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._cluster._mirrors.add(self)


def _is_plain(parameter: torch.Tensor) -> bool:
    return parameter.is_cpu and parameter.dtype == torch.float32 and parameter.is_contiguous()


def wrappers(model: torch.nn.Module) -> list[DistributedDataParallel]:
    return [it for it in model.modules() if isinstance(it, DistributedDataParallel)]


def check_local(
    model: torch.nn.Module, dense: torch.optim.Optimizer | None, job: Job | None
) -> None:
    """Refuses parameters that nothing trains, or that would differ from rank to rank."""
    if dense is not None and not isinstance(dense, torch.optim.Optimizer):
        raise InvalidInputError(
            f"dense must be a Shardwell or torch.optim optimizer, not {dense!r}"
        )
    if isinstance(dense, torch.optim.LBFGS):
        raise InvalidInputError("LBFGS needs several gradients for a step, and tables take one")
    covered = {it for group in dense.param_groups for it in group["params"]} if dense else set()
    trainable = {name: it for name, it in model.named_parameters() if it.requires_grad}
    if left := [name for name, it in trainable.items() if it not in covered]:
        raise InvalidInputError(
            f"no optimizer would train {_some(left)}; pass one such as dense=shardwell.Adam() or "
            "dense=torch.optim.Adam(model.parameters()), or turn off requires_grad"
        )
    shared = {it for wrapper in wrappers(model) for it in wrapper.parameters()}
    if job and job.size > 1 and (left := [n for n, it in trainable.items() if it not in shared]):
        raise InvalidInputError(
            f"each of the {job.size} ranks would train its own {_some(left)}; put them on the "
            "servers with dense=shardwell.Adam(), or wrap the model in DistributedDataParallel"
        )


def _some(names: list[str]) -> str:
    return ", ".join(names[:5]) + (f" and {len(names) - 5} more" if len(names) > 5 else "")

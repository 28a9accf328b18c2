"""The `torch.optim` optimizers that keep a model's dense parameters in this process."""

from typing import Any

import torch

from .._errors import InvalidInputError
from .._job import Job
from . import _rules
from ._names import some, wrappers
from ._weight import Weight


def check_local(model: torch.nn.Module, optimizers: list[Any], job: Job | None) -> None:
    """Refuses parameters that nothing trains, or that would differ from rank to rank."""
    covered: dict[torch.Tensor, torch.optim.Optimizer] = {}
    for dense in optimizers:
        if not isinstance(dense, torch.optim.Optimizer):
            raise InvalidInputError(
                f"dense must be a Shardwell optimizer, or torch.optim ones, not {dense!r}"
            )
        if isinstance(dense, torch.optim.LBFGS):
            raise InvalidInputError("LBFGS needs several gradients for a step, and tables take one")
        covered |= {it: dense for group in dense.param_groups for it in group["params"]}
    trainable = {name: it for name, it in model.named_parameters() if it.requires_grad}
    for weight in trainable.values():
        if isinstance(weight, Weight) and weight._binding.adopts:
            _check_adopts(weight, covered.get(weight))
    local = {name: it for name, it in trainable.items() if not isinstance(it, Weight)}
    if left := [name for name, it in local.items() if it not in covered]:
        raise InvalidInputError(
            f"no optimizer would train {some(left)}; pass one such as dense=shardwell.Adam() or "
            "dense=torch.optim.Adam(model.parameters()), or turn off requires_grad"
        )
    shared = {it for wrapper in wrappers(model) for it in wrapper.parameters()}
    if job and job.size > 1 and (left := [name for name, it in local.items() if it not in shared]):
        raise InvalidInputError(
            f"each of the {job.size} ranks would train its own {some(left)}; put them on the "
            "servers with dense=shardwell.Adam(), or wrap the model in DistributedDataParallel"
        )


def _check_adopts(weight: Weight, dense: torch.optim.Optimizer | None) -> None:
    if dense is None:
        raise InvalidInputError(
            f"table {weight.table.name!r} has no optimizer; give it one, include its weight in "
            "dense, or pass freeze=True"
        )
    if _rules.kind_of(dense) is None:
        raise InvalidInputError(
            f"the servers have no {type(dense).__name__} for table {weight.table.name!r}; give "
            "it its own optimizer, as with convert(..., optimizer=shardwell.Adagrad())"
        )


def take_out(optimizers: list[torch.optim.Optimizer], weights: list[Weight]) -> None:
    """Removes tables that have their own groups, so that no row is scaled or stepped twice."""
    taken = set(weights)
    for dense in optimizers:
        for group in dense.param_groups:
            kept = [at for at, it in enumerate(group["params"]) if it not in taken]
            for key in {"params", "param_names"} & set(group):
                group[key][:] = [group[key][at] for at in kept]
        for weight in taken:
            dense.state.pop(weight, None)

"""A model's tables, saved beside a framework's own checkpoint, which has everything else."""

import torch

from .._checkpoints import Checkpoint
from .._errors import InvalidInputError
from ._checkpoint import carry_out, save_state, unpack
from ._dense import cluster_of
from ._matching import bindings_by_path, plan_restore
from ._ranks import GroupRanks, on_leader, share


def all_ranks() -> GroupRanks | None:
    is_distributed = torch.distributed.is_available() and torch.distributed.is_initialized()
    return GroupRanks() if is_distributed else None


def save_tables(model: torch.nn.Module, url: str) -> Checkpoint:
    """For one rank. The checkpoint before stays, since the framework's file may still name it."""
    tables = [binding.table for binding in bindings_by_path(model).values()]
    state = {"model": None, "optimizer": None}
    return save_state(cluster_of(model, None), url, model, state, tables=tables, keep=2)


def restore_tables(model: torch.nn.Module, url: str, number: int | None) -> None:
    """For all ranks."""
    cluster, ranks = cluster_of(model, None), all_ranks()
    bindings = list(dict.fromkeys(bindings_by_path(model).values()))
    if ranks is not None:
        share(ranks, bindings)

    def restore() -> list[int | None]:
        found = cluster.restore(url, tables=[], number=number)
        assert found is not None
        where = f"checkpoint {found.number} in {url}"
        try:
            plan = plan_restore(cluster, found, unpack(found, where)[1], model, is_warm=False)
        except InvalidInputError as error:
            raise InvalidInputError(f"{where} does not fit this model: {error}") from None
        carry_out(cluster, url, found, plan)
        return [binding.token for binding in bindings]

    for binding, token in zip(bindings, on_leader(ranks, restore), strict=True):
        binding.token = token
        binding.reopen()
        binding.outdate()

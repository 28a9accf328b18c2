"""What the ranks of a job, or of a process group, do together."""

from __future__ import annotations

import json
from collections.abc import Callable
from typing import Any, Protocol

import numpy as np
import torch.distributed as distributed

from .. import _errors
from .._errors import InvalidInputError, ShardwellError
from .._job import Job
from ._binding import Binding


class Ranks(Protocol):
    rank: int

    def gather(self, value: Any) -> dict[int, Any]:
        """Every rank's value, which JSON can hold. It returns once all have called it."""


class JobRanks:
    def __init__(self, job: Job) -> None:
        self._job, self.rank = job, job.rank

    def gather(self, value: Any) -> dict[int, Any]:
        text = np.frombuffer(json.dumps(value).encode(), np.uint8)
        gathered = self._job.gather("shardwell.torch", text)
        return {rank: json.loads(np.asarray(it).tobytes()) for rank, it in gathered.items()}


class GroupRanks:
    """Of a process group, or of the default one."""

    def __init__(self, group: Any = None) -> None:
        self.group = group
        self.rank, self.size = distributed.get_rank(group), distributed.get_world_size(group)

    def gather(self, value: Any) -> dict[int, Any]:
        values = [None] * self.size
        distributed.all_gather_object(values, value, self.group)
        return dict(enumerate(values))


def describe(error: Exception) -> list[str]:
    return [type(error).__name__, str(error)]


def raise_described(described: list[str]) -> None:
    raise getattr(_errors, described[0], ShardwellError)(described[1])


def on_leader(ranks: Ranks | None, work: Callable[[], Any]) -> Any:
    """The lowest rank does the work once all are here, and all get its result or its error."""
    if ranks is None:
        return work()
    leader = min(ranks.gather(None))
    if ranks.rank == leader:
        try:
            result = work()
        except Exception as error:
            ranks.gather({"error": describe(error)})
            raise
        ranks.gather({"result": result})
        return result
    outcome = ranks.gather(None).get(leader)
    if outcome is None:
        raise _errors.WorkerLostError(
            f"rank {leader} was lost while it set up the tables", [leader]
        )
    if "error" in outcome:
        raise_described(outcome["error"])
    return outcome["result"]


def share(ranks: Ranks, bindings: list[Binding]) -> None:
    """Has all ranks use the lowest one's tables. Each gives up its own temporary ones."""
    bindings = list(dict.fromkeys(bindings))
    for binding in bindings:
        binding.write_edits()
    mine = [
        [it.cluster._native.id, it.table.name, it.table.dim, it.is_temporary] for it in bindings
    ]
    gathered = ranks.gather(mine)
    first = gathered[min(gathered)]
    for rank, theirs in gathered.items():
        if [it[0] for it in theirs] != [it[0] for it in first]:
            raise InvalidInputError(
                f"rank {rank} has other tables than rank {min(gathered)}, or another cluster. "
                f"Start the script with `shardwell run --workers {len(gathered)}`, or set "
                "SHARDWELL_ADDRESS for all ranks"
            )
        for ours, its in zip(first, theirs, strict=True):
            if ours[2:] != its[2:] or (ours[1] != its[1] and not ours[3]):
                raise InvalidInputError(
                    f"rank {rank} has table {its[1]!r} where rank {min(gathered)} has {ours[1]!r}"
                )
    for binding, (_, name, _, _) in zip(bindings, first, strict=True):
        if binding.table.name != name:
            binding.move_to(name)
        binding.is_shared |= len(gathered) > 1
        binding.is_forked = False
    settle(ranks, bindings)


def settle(ranks: Ranks, bindings: list[Binding]) -> None:
    """Returns once every rank holds the tables, so that they outlive the rank that made them."""
    for cluster in {binding.cluster for binding in bindings}:
        cluster.tables()
    ranks.gather(None)


def share_in_job(job: Job, bindings: list[Binding]) -> None:
    """For tables that were converted before the job was joined. Named ones need nothing."""
    private = [it for it in bindings if it.is_temporary and not it.is_in_job]
    if private and job.size > 1:
        if job._is_returning:
            raise InvalidInputError(
                "a rank that comes back cannot find the job's tables. Call convert() after "
                "cluster.job(), or give the tables names"
            )
        share(JobRanks(job), private)
    for binding in bindings:
        binding.is_shared |= job.size > 1
        binding.is_in_job |= job.size > 1

"""The handle to one rank of a job, and its steps."""

from __future__ import annotations

import json
from collections.abc import Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal, overload

from numpy.typing import ArrayLike

from . import _checkpoints, _checks, _exit, _native
from ._checkpoints import Checkpoint, Url
from ._dense import DenseTable
from ._errors import InvalidInputError
from ._sparse import SparseTable
from ._values import SparseRows, Value, decode, encode

if TYPE_CHECKING:
    from ._cluster import Cluster


@dataclass(frozen=True)
class Bounded:
    """Steps apply at once, and wait while the rank is more than `k` ahead of the slowest."""

    k: int

    def __post_init__(self) -> None:
        _checks.integer("k", self.k, 0)


@dataclass(frozen=True)
class Geo:
    """Steps apply to a local copy, whose changes go to the servers every `k` steps."""

    k: int

    def __post_init__(self) -> None:
        _checks.integer("k", self.k, 1)


Mode = Literal["sync", "async"] | Bounded | Geo
OnLost = Literal["raise", "continue"]


def wire_mode(mode: Mode) -> tuple[str, int]:
    if isinstance(mode, Bounded | Geo):
        return "Geo" if isinstance(mode, Geo) else "Bounded", mode.k
    if not isinstance(mode, str) or mode not in ("sync", "async"):
        raise InvalidInputError(f'mode must be "sync", "async", Bounded(k) or Geo(k), not {mode!r}')
    return mode, 0


class Step:
    """The gradients of one step, from `Job.step`. It is a context manager.

    They are applied together when the block ends. An exception inside discards them all.
    """

    __slots__ = ("_job", "_native")

    def __init__(self, job: Job) -> None:
        self._job = job
        self._native: _native.Step | None = None

    @overload
    def push(
        self,
        table: SparseTable,
        ids: ArrayLike,
        grads: ArrayLike,
        lr: float | None = None,
        clicks: ArrayLike | None = None,
    ) -> None: ...
    @overload
    def push(self, table: DenseTable, grad: ArrayLike, lr: float | None = None) -> None: ...

    def push(self, table: SparseTable | DenseTable, *arguments: Any, **keywords: Any) -> None:
        """Adds gradients: `(table, ids, grads, lr=None, clicks=None)` or `(dense, grad, lr=None)`.

        The arrays can be reused at once.
        """
        if self._native is None:
            raise InvalidInputError("push inside `with job.step() as step:`")
        self._job._check(table)
        push: Any = _push_dense if isinstance(table, DenseTable) else _push_rows
        push(self._native, table, *arguments, **keywords)

    def __enter__(self) -> Step:
        self._native = self._job._native.step()
        return self

    def __exit__(self, kind: type[BaseException] | None, *exception: object) -> None:
        native, self._native = self._native, None
        if native is not None:
            native.commit() if kind is None else native.discard()


def _push_rows(
    step: _native.Step,
    table: SparseTable,
    ids: ArrayLike,
    grads: ArrayLike,
    lr: float | None = None,
    clicks: ArrayLike | None = None,
) -> None:
    step.push(table._push(ids, grads, clicks), _checks.rate(lr))


def _push_dense(
    step: _native.Step, table: DenseTable, grad: ArrayLike, lr: float | None = None
) -> None:
    step.push_dense(table._native, table._flat("gradient", grad), _checks.rate(lr))


class Job:
    """One rank's place among the workers that train together, from `Cluster.job`.

    It is a context manager, which finishes the rank, or after an exception gives it up as lost. The
    same happens when its connection is closed, and by the exit status when the script ends.
    """

    def __init__(self, cluster: Cluster, native: _native.Job, mode: Mode) -> None:
        self._cluster, self._native, self._mode = cluster, native, mode
        self._name, self._rank, self._size = native.place()
        self._has_ended = False
        # A rank that comes back to a running job must not wait for the others to set up again.
        self._is_returning = native.steps() > 0
        self._conversions = 0

    @property
    def name(self) -> str:
        """The job's name."""
        return self._name

    @property
    def rank(self) -> int:
        """This worker's number, from 0."""
        return self._rank

    @property
    def size(self) -> int:
        """The number of ranks."""
        return self._size

    @property
    def steps(self) -> int:
        """The steps that have been applied: the job's if it is sync, and else this rank's."""
        return self._native.steps()

    def step(self) -> Step:
        """Begins a step: `with job.step() as step: step.push(...)`."""
        return Step(self)

    def barrier(self) -> None:
        """Waits for every unfinished rank. After `finish`, it waits until all have finished."""
        self._cluster._write_mirrors(with_buffers=False)
        self._native.barrier()
        self._cluster._refresh()

    def finish(self) -> None:
        """Stops counting in the others' steps and barriers. Repeats are harmless."""
        if not self._has_ended:
            self._cluster._write_mirrors(with_buffers=True)
        self._native.finish()
        self._forget_exit()
        self._cluster._refresh()

    def workers(self) -> dict[int, str]:
        """Each rank's state: `"waiting"` to join, `"running"`, `"finished"` or `"lost"`."""
        return {rank: it["state"] for rank, it in enumerate(json.loads(self._native.workers()))}

    def publish(self, name: str, value: ArrayLike | SparseRows, wait: bool = False) -> None:
        """Offers a value until every other live rank has fetched it. `wait` waits for that.

        A name that is used again is a queue: the n-th fetch gets the n-th value.
        """
        self._native.publish(_checks.text("name", name), encode(value), bool(wait))

    def fetch(self, rank: int, name: str) -> Value:
        """Waits for another rank's next value of this name."""
        rank = _checks.integer("rank", rank, 0, self._size - 1)
        return decode(self._native.fetch(rank, _checks.text("name", name)))

    def gather(self, name: str, value: ArrayLike | SparseRows) -> dict[int, Value]:
        """Publishes, and gives every rank's value but for those that ended without publishing."""
        gathered = self._native.gather(_checks.text("name", name), encode(value))
        return {rank: decode(encoded) for rank, encoded in gathered}

    def save(
        self,
        url: Url,
        *,
        tables: Iterable[Any] | None = None,
        incremental: bool = False,
        keep: int | None = None,
        extra: bytes = b"",
    ) -> Checkpoint:
        """`Cluster.save`, called by all ranks and done once, as an exact cut between steps.

        After `finish` it waits for the others to finish. One rank's options and `extra` count.
        """
        self._cluster._write_mirrors(with_buffers=True)
        return _checkpoints.save(
            (self._cluster._native, self._native), url, tables, incremental, keep, extra
        )

    def restore(
        self,
        url: Url,
        *,
        tables: Iterable[Any] | None = None,
        number: int | None = None,
        missing_ok: bool = False,
    ) -> Checkpoint | None:
        """`Cluster.restore`, called by all ranks and done once. It brings back `steps` too.

        A rank that comes back to a job which went on without it gets `None`, and the live tables.
        After a restart under `on_lost="raise"`, even `missing_ok` raises `NotFoundError` if the job
        has made steps, since there is then no way back to the start.
        """
        return self._cluster._restore(self, url, tables, number, missing_ok)

    def __enter__(self) -> Job:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if _exit.is_failure(error):
            self._end(error)
        else:
            self.finish()

    def __repr__(self) -> str:
        return f"Job({self._name!r}, rank={self._rank}, size={self._size}, mode={self._mode!r})"

    def __reduce__(self) -> tuple[Any, ...]:
        return _resume, (self._cluster, self._native.describe(), self.steps, self._mode)

    def __deepcopy__(self, memo: dict[int, Any]) -> Job:
        return self

    def _check(self, table: object) -> None:
        if not isinstance(table, SparseTable | DenseTable):
            raise InvalidInputError(f"expected a sparse or a dense table, not {table!r}")
        if isinstance(self._mode, Geo) and table._cluster is not self._cluster:
            raise InvalidInputError(f"table {table.name!r} must come from a geo job's connection")

    def _end(self, error: BaseException | None) -> None:
        self._forget_exit()
        try:
            if not _exit.is_failure(error):
                self._native.finish()
        finally:
            self._native.abandon(
                f"failed with {type(error).__name__}" if error else "could not finish"
            )

    def _forget_exit(self) -> None:
        self._has_ended = True
        _exit.forget_job(self)


def _resume(cluster: Cluster, description: bytes, steps: int, mode: Mode) -> Job:
    return Job(cluster, _native.Job.resume(cluster._native, description, steps), mode)

"""The handle to a cluster."""

from __future__ import annotations

import json
import os
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from datetime import timedelta
from typing import Any
from weakref import WeakSet, WeakValueDictionary, finalize

from numpy.typing import ArrayLike

from . import _checkpoints, _checks, _exit, _native, _settings, _table_settings
from ._arrays import Rows, as_array, as_ids, as_rows
from ._callers import is_inside
from ._checkpoints import Checkpoint, Url
from ._checks import Missing
from ._dense import DenseTable
from ._errors import InvalidInputError, NotFoundError
from ._graph import Graph
from ._job import Job, Mode, OnLost, wire_mode
from ._sparse import SparseTable
from ._table_settings import LIMITS, UNNAMED, Dtype, OnFull, of_optimizer
from .federated._custom import Aggregate, Strategy
from .federated._federation import Federation, open_federation
from .federated._model import Names
from .federated._options import Upload
from .federated._privacy import Privacy, SecureAggregation
from .federated._selectors import Selector
from .federated._strategies import BuiltIn


class Cluster:
    """A connection to a cluster, from `connect`. It is a context manager.

    It and its tables can be shared between threads, pickled, and used on both sides of a `fork`.
    A pickle holds the token.
    """

    def __init__(
        self,
        address: str,
        token: str,
        timeout: float,
        tls: Sequence[str | None],
        id: int | None = None,
        wire_dtype: Dtype = "float32",
        private_server: _native.PrivateServer | None = None,
    ) -> None:
        self._native = _native.Cluster(address, token, timeout, tls, id, wire_dtype, private_server)
        self._arguments = (address, token, timeout, tls, self._native.id, wire_dtype)
        self._private_server, self._timeout = private_server, timeout
        # The local cluster that this came from, whose servers end when it is collected.
        self._origin: object = None
        self._when_collected: finalize[Any, Any] | None = None
        self._jobs: WeakSet[Job] = WeakSet()
        self._mirrors: WeakSet[Any] = WeakSet()
        # What `shardwell.torch` knows of the tables that are parameters, by name.
        self._bindings: WeakValueDictionary[str, Any] = WeakValueDictionary()
        # The parameters that dense tables were made for here, by the start of the tables' names.
        self._served: dict[str, Any] = {}
        # The limits that this script has named for each table.
        self._limits: dict[str, dict[str, Any]] = {}

    def sparse_table(
        self,
        name: str,
        dim: int | None = None,
        *,
        optimizer: _settings.Optimizer | None = UNNAMED,
        init: _settings.Init = UNNAMED,
        dtype: Dtype = UNNAMED,
        admit_after: int = UNNAMED,
        max_waiting: int = UNNAMED,
        ttl: float | timedelta | None = UNNAMED,
        max_rows: int | None = UNNAMED,
        track_scores: bool = UNNAMED,
        on_full: OnFull = UNNAMED,
        resident: bool = UNNAMED,
        replace: bool = False,
    ) -> SparseTable:
        """Creates a table, or opens it if it exists, so every worker can make the same call.

        A table that exists keeps the settings that are not named. Another `dim`, `dtype`, `init`
        or kind of optimizer is an error; a new learning rate or limit takes effect. Without `dim`
        the table must exist. With `replace`, it gives way to an empty one with these settings.

        By default rows start from `Normal()` as float32, and nothing limits them. A push creates a
        row once its id has occurred `admit_after` times, and at most `max_waiting` ids (7 million)
        are counted meanwhile. Rows go when they have not been written for `ttl` seconds, or are
        the least recently written beyond `max_rows`. `track_scores` allows `shrink`. With
        `on_full="drop"`, a row that memory has no room for is counted and raises nothing. A server
        with a data folder keeps the rows that are used least on its disk, unless they are
        `resident`.
        """
        name = _checks.text("a table's name", name)
        settings = _table_settings.to_wire(
            optimizer=UNNAMED if optimizer is None and dim is None else optimizer,
            init=init,
            dtype=dtype,
            admit_after=admit_after,
            max_waiting=max_waiting,
            ttl=ttl,
            max_rows=max_rows,
            track_scores=track_scores,
            on_full=on_full,
            resident=resident,
        )
        if dim is None:
            if replace:
                raise InvalidInputError(f"replacing table {name!r} needs its dim")
            table = SparseTable(self, name, self._native.open_sparse_table(name))
            if not settings:
                return table
            dim = table.dim
        settings["dim"] = _checks.integer("dim", dim, 1, _native.MAX_DIM)
        return self._open(name, settings, replace=bool(replace))

    def dense_table(
        self,
        name: str,
        initial: ArrayLike | None = None,
        *,
        optimizer: _settings.Optimizer | None = None,
    ) -> DenseTable:
        """Creates a table with these values, or opens it: the first creator's values win.

        Another shape or kind of optimizer is an error; a new learning rate takes effect. Without
        `initial` the table must exist.
        """
        name, first = _checks.text("a table's name", name), None
        if initial is not None:
            array = as_array("the initial values", initial)
            first = array.shape, as_rows("the initial values", array, array.shape)
        native = self._native.dense_table(name, first, json.dumps(of_optimizer(optimizer)))
        return DenseTable(self, name, native)

    def graph(self, name: str, *, in_edges: bool = False) -> Graph:
        """Creates a graph, or opens it. With `in_edges`, edges are also indexed by their target."""
        return Graph(self, _checks.text("a graph's name", name), bool(in_edges))

    def job(
        self,
        name: str = "default",
        *,
        rank: int | None = None,
        size: int | None = None,
        mode: Mode = "sync",
        on_lost: OnLost = "raise",
        heartbeat_timeout: float = 30.0,
        stall_timeout: float = 900.0,
    ) -> Job:
        """Joins a job. `rank` and `size` default to what the launcher set, or else to 0 and 1.

        A rank is lost when it dies, when its process is silent for `heartbeat_timeout` seconds, or
        when it neither joins, steps nor waits for others for `stall_timeout`. The others then get
        `WorkerLostError`, or with `on_lost="continue"` go on without it.
        """
        _checks.choice("on_lost", on_lost, OnLost)
        native = _native.Job(
            self._native,
            _checks.text("a job's name", name),
            (
                None if rank is None else _checks.integer("rank", rank, 0, 2**31),
                None if size is None else _checks.integer("size", size, 1, 2**31),
            ),
            wire_mode(mode),
            on_lost == "continue",
            (
                _checks.seconds("heartbeat_timeout", heartbeat_timeout),
                _checks.seconds("stall_timeout", stall_timeout),
            ),
        )
        self._jobs.add(job := Job(self, native, mode))
        _exit.watch_job(job)
        return job

    def federation(
        self,
        name: str,
        initial: Mapping[str, Any] | None = None,
        *,
        rounds: int = UNNAMED,
        clients_per_round: int = UNNAMED,
        min_clients: int = UNNAMED,
        retries: int = UNNAMED,
        deadline: float = UNNAMED,
        strategy: BuiltIn | Strategy | Aggregate = UNNAMED,
        selector: Selector | None = UNNAMED,
        buffers: Names | None = UNNAMED,
        frozen: Names | None = UNNAMED,
        personal: Names | None = UNNAMED,
        upload: Upload = UNNAMED,
        max_norm: float | None = UNNAMED,
        max_examples: int | None = UNNAMED,
        secure: SecureAggregation | None = UNNAMED,
        privacy: Privacy | None = UNNAMED,
        config: Mapping[str, Any] | None = UNNAMED,
        checkpoint: Url | None = UNNAMED,
        keep: int | None = UNNAMED,
    ) -> Federation:
        """Creates a federation, or goes on with one that is open or has a `checkpoint`.

        `initial` is a dict of arrays or a `state_dict()`; without it, the federation must be open.
        One that exists keeps the settings that are not named. A round waits up to `deadline=60`
        seconds for reports, and again for updates. With fewer than `min_clients=1` it is tried
        `retries=2` more times.

        `buffers`, by default BatchNorm's statistics, and integer tensors are only averaged.
        `frozen` tensors never change, and each client has its own `personal` ones. A change to the
        weights travels as `upload`, and is scaled down to `max_norm`. No client counts for more
        than `max_examples`. `config` goes to every task. `keep=2` is how many rounds stay in
        `checkpoint`, or `None` for all.
        """
        named = {key: it for key, it in locals().items() if it is not UNNAMED}
        return open_federation(named.pop("self"), named.pop("name"), named.pop("initial"), named)

    def tables(self) -> list[str]:
        """The names of the tables and graphs, in ascending order."""
        return self._native.tables()

    def drop(self, name: str) -> None:
        """Removes a table or a graph, and frees its memory."""
        self._native.drop_table(_checks.text("a table's name", name))
        self._forget(name)

    def create_token(
        self, name: str, *, tables: Iterable[Any] | None = None, follower: bool = False
    ) -> str:
        """A new token that can only read, on this cluster and its followers. It is shown once.

        `tables` limits it to some tables and graphs, which need not exist yet. With `follower` it
        is for `serve --follow`, which then admits the holders of the other tokens.
        """
        name = _checks.text("a token's name", name)
        return self._native.create_token(name, _checkpoints.as_names(tables), bool(follower))

    def revoke_token(self, name: str) -> None:
        """Ends a read-only token, also on the connections that use it."""
        self._native.revoke_token(_checks.text("a token's name", name))

    def tokens(self) -> dict[str, list[str] | None]:
        """Each read-only token's name, with the tables that it is limited to."""
        return dict(self._native.tokens())

    def pull(
        self, ids: Mapping[SparseTable, ArrayLike], /, *, missing: Missing = "init"
    ) -> dict[SparseTable, Rows]:
        """`SparseTable.pull` for several tables, in one round trip to each server."""
        _checks.choice("missing", missing, Missing)
        arrays = {table: as_ids(ids[table]) for table in _tables(ids)}
        pulls = [(table._native, array.reshape(-1)) for table, array in arrays.items()]
        pulled = zip(arrays.items(), self._native.pull(pulls, missing), strict=True)
        return {table: rows.reshape(*array.shape, table.dim) for (table, array), rows in pulled}

    def push(
        self,
        grads: Mapping[
            SparseTable, tuple[ArrayLike, ArrayLike] | tuple[ArrayLike, ArrayLike, ArrayLike | None]
        ],
        /,
        *,
        lr: float | None = None,
        wait: bool = True,
    ) -> None:
        """`SparseTable.push` for several tables, in one round trip to each server.

        Each table has `(ids, grads)` or `(ids, grads, clicks)`. If one's push is refused, all are.
        """
        pushes = []
        for table in _tables(grads):
            arrays = grads[table]
            if not isinstance(arrays, tuple | list) or len(arrays) not in (2, 3):
                raise InvalidInputError(
                    f"table {table.name!r} needs a pair, (ids, grads), or (ids, grads, clicks)"
                )
            pushes.append(table._push(*arrays))
        if not wait:
            self._flush_at_the_end()
        self._native.push(pushes, _checks.rate(lr), bool(wait))

    def save(
        self,
        url: Url,
        *,
        tables: Iterable[str | SparseTable | DenseTable | Graph] | None = None,
        incremental: bool = False,
        keep: int | None = None,
        extra: bytes = b"",
    ) -> Checkpoint:
        """Adds a checkpoint to a folder, or an `s3://`, `gs://` or `az://` prefix.

        Training can go on meanwhile. `incremental` writes only what has changed since the latest
        checkpoint there. `keep` then deletes all but that many of the newest, and those that they
        build on. `extra` comes back with the tables.
        """
        self._write_mirrors(with_buffers=True)
        return _checkpoints.save((self._native, None), url, tables, incremental, keep, extra)

    def restore(
        self,
        url: Url,
        *,
        tables: Iterable[str | SparseTable | DenseTable | Graph] | None = None,
        number: int | None = None,
        missing_ok: bool = False,
    ) -> Checkpoint | None:
        """Creates or replaces the tables of the latest checkpoint, or of the one with `number`.

        After an error no table has changed. Open handles go on working, and limits that were named
        on this connection stay. With `missing_ok`, the lack of a checkpoint gives `None`.
        """
        return self._restore(None, url, tables, number, missing_ok)

    def flush(self) -> None:
        """Waits until the pushes made with `wait=False` are applied, and raises their error."""
        self._native.flush()

    def status(self) -> dict[str, Any]:
        """The servers and tables, as `shardwell status --json` prints them."""
        status: dict[str, Any] = json.loads(self._native.status())
        return status

    @contextmanager
    def profile(self, path: str | os.PathLike[str]) -> Iterator[None]:
        """Records every server's requests during a `with` block, from all clients.

        It then writes them to `path` as a Chrome trace, which Perfetto opens.
        """
        profile = self._native.profile(_checks.path("path", path))
        try:
            yield
        finally:
            profile.finish()

    def close(self) -> None:
        """Finishes its jobs, flushes and disconnects. A private server made here stops."""
        self._close(None)

    def __enter__(self) -> Cluster:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._close(error)

    def __repr__(self) -> str:
        return f"Cluster({self._arguments[0]!r})"

    def __reduce__(self) -> tuple[Any, ...]:
        if is_inside("torch.serialization", "save"):
            raise InvalidInputError(
                "torch.save would write the cluster's token to the file. Keep no cluster, job, "
                "table or shardwell.torch.Optimizer in what it saves, or save their state_dict()"
            )
        # The copy connects when it is first used: an error while unpickling hangs a process pool.
        return Cluster, self._arguments

    def __deepcopy__(self, memo: dict[int, Any]) -> Cluster:
        return self

    def _close(self, error: BaseException | None) -> None:
        with ExitStack() as last_first:
            if self._private_server is not None:
                last_first.callback(self._private_server.stop)
            last_first.callback(self._native.close)
            for job in list(self._jobs):
                last_first.callback(job._end, error)

    def _open(
        self, name: str, settings: dict[str, Any], replace: bool = False, temporary: bool = False
    ) -> SparseTable:
        native = self._native.sparse_table(name, json.dumps(settings), replace, temporary)
        if replace:
            self._forget(name)
        if limits := {key: settings[key] for key in LIMITS if key in settings}:
            self._limits.setdefault(name, {}).update(limits)
        return SparseTable(self, name, native)

    def _forget(self, name: str) -> None:
        self._limits.pop(name, None)
        self._bindings.pop(name, None)

    def _restore(
        self,
        job: Job | None,
        url: Url,
        tables: Any,
        number: int | None,
        missing_ok: bool,
        targets: Sequence[_checkpoints.Target] = (),
    ) -> Checkpoint | None:
        names = _checkpoints.as_names(tables)
        if names is None:
            self._check_unnamed_tables(url, number)
        owner = (self._native, job._native if job else None)
        restored = _checkpoints.restore(owner, url, names, number, missing_ok, targets)
        if restored is not None:
            names = restored.tables if names is None else names
            for name in [*names, *(target.name for target in targets)]:
                self._follow_restore(name)
            for mirror in list(self._mirrors):
                mirror.follow_restore(names)
        self._refresh()
        return restored

    def _check_unnamed_tables(self, url: Url, number: int | None) -> None:
        """A restore by name must not pass a converted model by."""
        ours = {name for name in self._bindings if _checkpoints.is_unnamed(name)}
        found = ours and _checkpoints.restore((self._native, None), url, [], number, True)
        theirs = set(filter(_checkpoints.is_unnamed, found.tables)) if found else set()
        if theirs and not theirs & ours:
            raise InvalidInputError(
                f"the checkpoint's tables, such as {min(theirs)!r}, belong to another converted "
                "model. Use shardwell.torch.save and restore, which match tables by module path, "
                "or give the tables names with convert(..., name=...)"
            )

    def _follow_restore(self, name: str) -> None:
        if name not in self._limits and name not in self._bindings:
            return
        # The name may be a graph's or a dense table's now.
        with suppress(InvalidInputError):
            table = self.sparse_table(name)
            if limits := self._limits.get(name):
                table = self._open(name, {"dim": table.dim, **limits})
            if binding := self._bindings.get(name):
                binding.follow(table)

    def _write_mirrors(self, with_buffers: bool) -> None:
        """Sends what the script has changed in its local copies of dense tables."""
        if self._mirrors:
            # The error of a queued push must not be taken for one of theirs.
            self.flush()
        for mirror in list(self._mirrors):
            with suppress(NotFoundError):
                mirror.write_edits()
                if with_buffers:
                    mirror.write_buffers()

    def _refresh(self) -> None:
        """Brings the local copies of dense tables up to date."""
        for mirror in list(self._mirrors):
            # One whose tables have been dropped or replaced hears of that at its next step.
            with suppress(NotFoundError, InvalidInputError):
                mirror.refresh()

    def _flush_at_the_end(self) -> None:
        """Has queued pushes sent when this handle is collected or the process ends."""
        if sys.is_finalizing():
            return  # The extension needs no help from here on.
        _exit.watch()
        if self._when_collected is None:
            self._when_collected = finalize(self, self._native.close_unattended)
            self._when_collected.atexit = False


def _tables(mapping: Mapping[SparseTable, Any]) -> list[SparseTable]:
    if not isinstance(mapping, Mapping) or not all(isinstance(k, SparseTable) for k in mapping):
        raise InvalidInputError("expected a dict whose keys are tables from sparse_table()")
    return list(mapping)

"""The handle to a cluster."""

from __future__ import annotations

import json
import os
from collections.abc import Iterable, Mapping
from datetime import timedelta
from typing import Any

from numpy.typing import ArrayLike

from . import _checks, _native, _settings
from ._arrays import Rows, as_ids
from ._checkpoints import Checkpoint, Url, as_extra, as_names, as_url
from ._checks import Missing
from ._errors import InvalidInputError
from ._sparse import SparseTable
from ._table_settings import DEFAULT_INIT, DEFAULT_MAX_WAITING, Dtype, OnFull, given


class Cluster:
    """A connection to a cluster, from `connect`. It is a context manager.

    It and its tables can be shared between threads, pickled, and used on both sides of a `fork`.
    A pickle holds the token.
    """

    def __init__(self, address: str, token: str, timeout: float, id: int | None = None) -> None:
        self._native = _native.Cluster(address, token, timeout, id)
        self._arguments = (address, token, timeout, self._native.id)
        self._private_server: _native.PrivateServer | None = None
        # The local cluster that this came from, whose servers end when it is collected.
        self._origin: object = None
        self._flushing_pid: int | None = None

    def sparse_table(
        self,
        name: str,
        dim: int | None = None,
        *,
        optimizer: _settings.Optimizer | None = None,
        init: _settings.Init = DEFAULT_INIT,
        dtype: Dtype = "float32",
        admit_after: int = 1,
        max_waiting: int = DEFAULT_MAX_WAITING,
        ttl: float | timedelta | None = None,
        max_rows: int | None = None,
        track_scores: bool = False,
        on_full: OnFull = "raise",
    ) -> SparseTable:
        """Creates a table, or opens it if it exists, so every worker can make the same call.

        Another `dim`, `dtype`, `init` or kind of optimizer is an error; a new learning rate or
        limit takes effect. Without `dim` the table must exist, and what is left out stays as it is.

        A push creates a row once its id has occurred `admit_after` times, and at most `max_waiting`
        ids are counted meanwhile. Rows go when they have not been written for `ttl` seconds, or are
        the least recently written beyond `max_rows`. `track_scores` allows `shrink`. With
        `on_full="drop"`, a row that memory has no room for is counted and raises nothing.
        """
        name = _checks.text("a table's name", name)
        settings = given(
            optimizer, init, dtype, admit_after, max_waiting, ttl, max_rows, track_scores, on_full
        )
        if dim is None:
            table = SparseTable(self, name, self._native.sparse_table(name, None))
            if not settings:
                return table
            settings = {**table._settings, **settings}
        else:
            dim = _checks.integer("dim", dim, 1, _native.MAX_DIM)
            settings = {"dim": dim, "init": _settings.to_wire(DEFAULT_INIT), **settings}
        return SparseTable(self, name, self._native.sparse_table(name, json.dumps(settings)))

    def tables(self) -> list[str]:
        """The tables' names, in ascending order."""
        return self._native.tables()

    def drop(self, name: str) -> None:
        """Removes a table and frees its rows."""
        self._native.drop_table(_checks.text("a table's name", name))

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
        self._native.push(pushes, None if lr is None else _checks.real("lr", lr), bool(wait))

    def save(
        self,
        url: Url,
        *,
        tables: Iterable[str | SparseTable] | None = None,
        incremental: bool = False,
        keep: int | None = None,
        extra: bytes = b"",
    ) -> Checkpoint:
        """Adds a checkpoint to a folder, or an `s3://`, `gs://` or `az://` prefix.

        Training can go on meanwhile. `incremental` writes only what has changed since the latest
        checkpoint there. `keep` then deletes all but that many of the newest, and those that they
        build on. `extra` comes back with the tables.
        """
        keep, extra = None if keep is None else _checks.integer("keep", keep, 1), as_extra(extra)
        arguments = (as_url(url), as_names(tables), bool(incremental), keep, extra)
        return Checkpoint(*_native.save(self._native, *arguments), extra)

    def restore(
        self,
        url: Url,
        *,
        tables: Iterable[str | SparseTable] | None = None,
        number: int | None = None,
        missing_ok: bool = False,
    ) -> Checkpoint | None:
        """Creates or replaces the tables of the latest checkpoint, or of the one with `number`.

        After an error no table has changed. Open handles go on working. With `missing_ok`, the
        lack of a checkpoint gives `None`.
        """
        number = None if number is None else _checks.integer("number", number, 1)
        found = _native.restore(
            self._native, as_url(url), as_names(tables), number, bool(missing_ok)
        )
        return None if found is None else Checkpoint(*found[1], found[0])

    def flush(self) -> None:
        """Waits until the pushes made with `wait=False` are applied, and raises their error."""
        self._native.flush()

    def status(self) -> dict[str, Any]:
        """The servers and tables, as `shardwell status --json` prints them."""
        status: dict[str, Any] = json.loads(self._native.status())
        return status

    def close(self) -> None:
        """Flushes and disconnects. A private server stops, if this process started it."""
        try:
            self._native.close()
        finally:
            if self._private_server is not None:
                self._private_server.stop()

    def __enter__(self) -> Cluster:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"Cluster({self._arguments[0]!r})"

    def __reduce__(self) -> tuple[Any, ...]:
        # The copy connects when it is first used: an error while unpickling hangs a process pool.
        return Cluster, self._arguments

    def __deepcopy__(self, memo: dict[int, Any]) -> Cluster:
        return self

    def _flush_at_the_end(self) -> None:
        """Has queued pushes sent when this handle is collected or the process ends."""
        if self._flushing_pid == os.getpid():
            return
        self._flushing_pid = os.getpid()
        # Unlike `atexit`, this also runs in the children of `multiprocessing`.
        from multiprocessing.util import Finalize

        Finalize(self, _close, (self._native, self._private_server, self._origin), exitpriority=0)


def _close(native: _native.Cluster, *servers_kept_alive: object) -> None:
    native.close()


def _tables(mapping: Mapping[SparseTable, Any]) -> list[SparseTable]:
    if not isinstance(mapping, Mapping) or not all(isinstance(k, SparseTable) for k in mapping):
        raise InvalidInputError("expected a dict whose keys are tables from sparse_table()")
    return list(mapping)

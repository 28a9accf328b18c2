"""The handle to a cluster."""

from __future__ import annotations

import json
import os
from collections.abc import Mapping
from typing import Any

from numpy.typing import ArrayLike

from . import _checks, _native, _settings
from ._arrays import Rows, as_ids
from ._checks import Missing
from ._errors import InvalidInputError
from ._sparse import SparseTable

_DEFAULT_INIT = _settings.Normal()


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
        init: _settings.Init = _DEFAULT_INIT,
    ) -> SparseTable:
        """Creates a table, or opens it if it exists, so every worker can make the same call.

        Another `dim`, `init` or kind of optimizer is an error; a new learning rate takes effect.
        Without `dim` the table must exist, and settings that are left out stay as they are.
        """
        name = _checks.text("a table's name", name)
        if optimizer is not None and not isinstance(optimizer, _settings.Optimizer):
            raise InvalidInputError(
                f"optimizer must be one of Shardwell's, such as shardwell.Adagrad(), "
                f"not {optimizer!r}"
            )
        if not isinstance(init, _settings.Init):
            raise InvalidInputError(f"init must be a Normal, Uniform or Constant, not {init!r}")
        if dim is None:
            table = SparseTable(self, name, self._native.sparse_table(name, None))
            if optimizer is None and init is _DEFAULT_INIT:
                return table
            settings = table._settings
        else:
            settings = {"dim": _checks.integer("dim", dim, 1, _native.MAX_DIM)}
        if optimizer is not None:
            settings["optimizer"] = _settings.to_wire(optimizer)
        if dim is not None or init is not _DEFAULT_INIT:
            settings["init"] = _settings.to_wire(init)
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
        grads: Mapping[SparseTable, tuple[ArrayLike, ArrayLike]],
        /,
        *,
        lr: float | None = None,
        wait: bool = True,
    ) -> None:
        """`SparseTable.push` for several tables, in one round trip to each server.

        If one table's push is refused, all are.
        """
        pushes = []
        for table in _tables(grads):
            pair = grads[table]
            if not isinstance(pair, tuple | list) or len(pair) != 2:
                raise InvalidInputError(f"table {table.name!r} needs a pair, (ids, grads)")
            pushes.append((table._native, *table._flat(pair[0], "gradients", pair[1])))
        if not wait:
            self._flush_at_the_end()
        self._native.push(pushes, None if lr is None else _checks.real("lr", lr), bool(wait))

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

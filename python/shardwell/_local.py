"""Server processes on this machine."""

from __future__ import annotations

import os
from typing import Any

from . import _checks, _native
from ._cluster import Cluster
from ._command import PROGRAM
from ._connect import connect, data_folder
from ._errors import InvalidInputError
from ._tls import File

_NO_TLS = {"tls_ca": "", "tls_cert": "", "tls_key": ""}


class LocalCluster:
    """Server processes on loopback, from `local_cluster`. It is a context manager.

    The servers end when it is closed or collected, or when the process that made it ends in any
    way. A forked or pickled copy can connect to them, but never stops them.
    """

    def __init__(self, native: _native.LocalCluster) -> None:
        self._native: _native.LocalCluster | None = native
        self._address, self._token, self._pids = native.address, native.token, native.pids() or []

    @property
    def address(self) -> str:
        """Where to connect."""
        return self._address

    @property
    def pids(self) -> list[int]:
        """One for each server, by number. The coordinator runs in the process that made them."""
        self._pids = (self._native and self._native.pids()) or self._pids
        return list(self._pids)

    @property
    def env(self) -> dict[str, str]:
        """The variables that make `connect()` in a child process reach this cluster."""
        foreign = os.environ.keys() & {f"SHARDWELL_{name.upper()}" for name in _NO_TLS}
        own = {"SHARDWELL_ADDRESS": self._address, "SHARDWELL_TOKEN": self._token}
        return {**dict.fromkeys(foreign, ""), **own}

    def connect(self, **options: Any) -> Cluster:
        """Connects, with the options of `shardwell.connect`."""
        cluster = connect(self._address, **{"token": self._token, **_NO_TLS, **options})
        cluster._origin = self
        return cluster

    def add_server(self) -> int:
        """Starts one more server, and gives its number once it has its share of the slots."""
        number = self._native.add_server() if self._native else None
        if number is None:
            raise InvalidInputError("only the process that made a running cluster can add to it")
        return number

    def drain_server(self, index: int, *, force: bool = False) -> None:
        """Returns once that server has handed over its slots and left. Later ones move up.

        If it is down and has the only copy of some rows, this raises. `force` gives those rows up.
        """
        with self.connect() as cluster:
            cluster._native.drain(str(_checks.integer("index", index, 0)), force)

    def close(self) -> None:
        """Ends the servers, which discards their tables unless they have a `data` folder."""
        if self._native is not None:
            self._native.stop()

    def __enter__(self) -> LocalCluster:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"LocalCluster({self._address!r}, pids={self.pids})"

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_native": None, "_pids": self.pids}


def local_cluster(
    servers: int = 1,
    *,
    replicas: int = 1,
    max_memory: int | str | None = None,
    data: File | None = None,
    max_disk: int | str | None = None,
) -> LocalCluster:
    """Starts `servers` server processes on loopback, with a random token.

    With 2 or 3 `replicas`, every row has that many copies, and calls outlive a server.
    `max_memory` is each server's, in bytes or as text such as `"8GiB"`. By default they share nine
    tenths of the machine's memory, or of the cgroup's limit.

    The servers keep their tables in the folder `data`. Given it again, a cluster has them all, and
    at least as many servers as it had. Rows that memory has no room for are only there, and
    `max_disk` limits each server's part of it. By default they leave a tenth of the disk free.
    """
    count = _checks.integer("servers", servers, 1, _native.MAX_SERVERS)
    copies = _checks.integer("replicas", replicas, 1, _native.MAX_REPLICAS)
    if max_disk is not None and data is None:
        raise InvalidInputError("max_disk limits a data folder, so it needs data=")
    memory, disk = _size("max_memory", max_memory), _size("max_disk", max_disk)
    folder = data_folder(data)
    return LocalCluster(_native.LocalCluster(PROGRAM, count, copies, memory, disk, folder))


def _size(name: str, size: int | str | None) -> str | None:
    return size if size is None or isinstance(size, str) else str(_checks.integer(name, size, 1))

"""What this process knows of a table that is a parameter."""

from __future__ import annotations

import hashlib
import json
import secrets
import weakref
from typing import TYPE_CHECKING, Any

from .._arrays import Ids
from .._cluster import Cluster
from .._errors import InvalidInputError, MemoryFullError
from .._sparse import SparseTable
from ._revision import note_change

if TYPE_CHECKING:
    from .._job import Job
    from ._aliases import Alias
    from ._replicas import Replicas

_MOST_PATH_BYTES = 200


class Binding:
    """One for each table and connection, shared by all of the table's weights."""

    def __init__(self, table: SparseTable) -> None:
        self.table = table
        # The `num_embeddings` of the module that it came from, if there was one.
        self.size: int | None = None
        # It was given no optimizer, and takes that of whatever steps it.
        self.adopts = table._settings["optimizer"] is None
        # The optimizer whose `state` holds this same number owns the rows' state.
        self.token: int | None = None
        self.leaves_out_rows = False
        # Other ranks train this table too: in this job, or under this DDP wrapper.
        self.job: Job | None = None
        self.replicas: weakref.ref[Replicas] | None = None
        self.is_shared = False
        self.is_in_job = False
        # This rank has left the shared table for a copy of it, until the ranks' next step.
        self.is_forked = False
        # Those of its modules. Such an id reads as zeros unless it has a row.
        self.padding_ids: set[int] = set()
        self.aliases: tuple[Alias, ...] = ()
        # It is another object after each write, which tells a copy of some rows that it is old.
        self.version = object()
        self._release: weakref.finalize[Any, Any] | None = None
        table._cluster._bindings[table.name] = self

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        note_change()

    @staticmethod
    def of(table: SparseTable) -> Binding:
        binding: Binding | None = table._cluster._bindings.get(table.name)
        if binding is None or binding.table.dim != table.dim:
            return Binding(table)
        if not binding.adopts:
            binding.table = table
        return binding

    @staticmethod
    def create(cluster: Cluster, name: str, settings: dict[str, Any]) -> Binding:
        """A new temporary table."""
        cluster._native.hold(name)
        try:
            binding = Binding(cluster._open(name, settings, replace=True, temporary=True))
            binding.hold()
            return binding
        finally:
            cluster._native.release(name)

    @property
    def cluster(self) -> Cluster:
        return self.table._cluster

    @property
    def is_temporary(self) -> bool:
        return self._release is not None

    @property
    def traits(self) -> dict[str, Any]:
        """What a copy of the table takes over."""
        names = ("size", "adopts", "token", "leaves_out_rows")
        return {name: getattr(self, name) for name in names}

    def hold(self) -> None:
        """Keeps the table, which is a temporary one, for as long as this lives."""
        native, name = self.cluster._native, self.table.name
        native.hold(name)
        # Closing the connection ends its lease at once.
        self.cluster._flush_at_the_end()
        self._release = weakref.finalize(self, native.release, name)
        self._release.atexit = False

    def move_to(self, name: str) -> None:
        """Lets go of its temporary table, for another rank's."""
        old, release = self.table, self._release
        self.follow(self.cluster.sparse_table(name))
        self.hold()
        if release is not None:
            release()
        self.cluster._limits[name] = self.cluster._limits.get(old.name, {})
        self.cluster._forget(old.name)
        self.cluster._bindings[name] = self

    def fork(self) -> None:
        """Moves this rank to its own copy of a table that it shares under DDP, to change it there.

        The other ranks may still be reading the table, and waiting for them could hang.
        """
        if self.is_forked or self.is_in_job or not (self.is_shared and self.is_temporary):
            return
        try:
            twin = self.snapshot()
        except MemoryFullError:
            raise MemoryFullError(
                f"the servers have no memory for this rank's own copy of table {self.table.name!r}"
                ", which it needs until the next step. Add memory, or load the model before it is "
                "wrapped in DistributedDataParallel"
            ) from None
        self.move_to(twin.table.name)
        self.is_forked = True

    def check_is_private(self) -> None:
        if self.is_shared:
            raise InvalidInputError(
                f"all ranks share table {self.table.name!r}, so each one's change to its weight "
                "would be applied on top of the others'. Change it before the ranks share it, use "
                "load_state_dict, or call weight.table.assign(ids, rows) on one rank"
            )

    def write_edits(self, ids: Ids | None = None) -> None:
        """Comes before a use of these rows, or of all, since an alias may have changed them."""
        for alias in self.aliases:
            alias.write_edits(ids)

    def follow(self, table: SparseTable) -> None:
        """Takes a new handle, after the table was replaced."""
        self.table = table
        self.outdate()

    def reopen(self) -> None:
        """Learns the table's settings, which another rank may have changed."""
        self.table = self.cluster.sparse_table(self.table.name)

    def outdate(self, ids: Ids | None = None) -> None:
        """After a write that was no step, copies of these rows, or of all, are old."""
        self.version = object()
        for alias in self.aliases:
            alias.follow(ids)

    def snapshot(self) -> Binding:
        """A temporary copy, which the servers make."""
        self.write_edits()
        cluster, name = self.cluster, unnamed("copy")
        cluster._native.hold(name)
        try:
            cluster._native.copy_tables([(self.table.name, name, None, False)])
            twin = Binding(cluster.sparse_table(name))
            vars(twin).update(self.traits)
            twin.hold()
            return twin
        finally:
            cluster._native.release(name)


def unnamed(path: str, scope: str | None = None) -> str:
    """A name for a temporary table: a new one, or the same for the same `scope` and `path`."""
    text = secrets.token_hex() if scope is None else f"{scope}/{path}"
    digest = hashlib.sha256(text.encode()).hexdigest()[:12]
    return f"~{digest}/{path.encode()[:_MOST_PATH_BYTES].decode(errors='ignore')}"


def refit(changes: list[tuple[Binding, dict[str, Any], bool]]) -> None:
    """Gives each table an optimizer. The flag resets state that could otherwise be kept."""
    for cluster in {binding.cluster for binding, _, _ in changes}:
        copies = [
            (binding.table.name, binding.table.name, json.dumps(rule), not resets)
            for binding, rule, resets in changes
            if binding.cluster is cluster
        ]
        cluster._native.copy_tables(copies)
    for binding, _, _ in changes:
        binding.reopen()

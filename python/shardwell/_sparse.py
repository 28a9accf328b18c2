"""The handle to a sparse table."""

from __future__ import annotations

import json
import os
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from . import _checks, _frames, _graph_checks, _native, _search, _table_settings
from ._arrays import Ids, Rows, as_clicks, as_ids, as_rows
from ._checks import Missing
from ._exports import ExportDtype
from ._graph_checks import Column, IdKind
from ._search import Exclude, Metric

if TYPE_CHECKING:
    from ._cluster import Cluster


class SparseTable:
    """Rows of `dim` numbers, keyed by any 64-bit id. `Cluster.sparse_table` makes one.

    Ids may have any shape, and rows then have the shape `ids.shape + (dim,)`. A write is applied
    once, however often it is resent. A NaN, an infinity or a wrong shape refuses all of it.
    """

    def __init__(self, cluster: Cluster, name: str, native: _native.Table) -> None:
        self._cluster = cluster
        self._name = name
        self._native = native
        self._settings: dict[str, Any] = json.loads(native.settings())

    @property
    def name(self) -> str:
        """The table's name."""
        return self._name

    @property
    def dim(self) -> int:
        """The numbers in a row."""
        return int(self._settings["dim"])

    @property
    def settings(self) -> dict[str, Any]:
        """All the settings that the table has now, as the arguments of `Cluster.sparse_table`."""
        return _table_settings.from_wire(self._cluster.sparse_table(self._name)._settings)

    def pull(self, ids: ArrayLike, *, missing: Missing = "init") -> Rows:
        """Each id's row. Changes nothing.

        An id without a row reads as its initial value (`"init"`), as zeros (`"zeros"`), or raises
        `NotFoundError` (`"error"`).
        """
        return self._cluster.pull({self: ids}, missing=missing)[self]

    def push(
        self,
        ids: ArrayLike,
        grads: ArrayLike,
        *,
        lr: float | None = None,
        clicks: ArrayLike | None = None,
        wait: bool = True,
    ) -> None:
        """Sums the gradients of each repeated id, then takes one optimizer step on each row.

        `lr` overrides the table's rate for this push. `clicks`, for a table with `track_scores`,
        has the shape of the ids or of their leading axes. With `wait=False` the call returns once
        the gradients are copied. Later calls on this connection see the push, and the next of them
        (or `Cluster.flush`) raises its error if it has one.
        """
        self._cluster.push({self: (ids, grads, clicks)}, lr=lr, wait=wait)

    def assign(self, ids: ArrayLike, rows: ArrayLike) -> None:
        """Sets rows, and keeps the optimizer's state. Of a repeated id, the last row counts."""
        self._native.assign(*self._flat(ids, "rows", rows))

    def load(
        self, paths: Any, *, columns: Mapping[str, Column] | None = None, ids: IdKind = "int"
    ) -> int:
        """Assigns the rows in files, a data frame or an Arrow stream, and counts them.

        `columns` says where the `id` and the `vector` are. By default the vector is all that is
        beside the id: a list, or a column for each number. Nothing is set unless all is sound.
        """
        named = _graph_checks.columns(columns, ["id", "vector"])
        wanted, hashes = [named.get("id"), named.get("vector")], _graph_checks.hashes(ids)
        return _frames.logged(self._native.load(_frames.source(paths), wanted, hashes))

    def add(self, ids: ArrayLike, deltas: ArrayLike) -> None:
        """Adds to rows. One that does not exist starts from its initial value."""
        self._native.add(*self._flat(ids, "deltas", deltas))

    def remove(self, ids: ArrayLike) -> None:
        """Removes rows, with their optimizer state. An id without a row is no error."""
        self._native.remove(as_ids(ids).reshape(-1))

    def clear(self) -> None:
        """Removes every row."""
        self._native.clear()

    def shrink(self, *, decay: float = 1.0, min_score: float = 0.0) -> int:
        """Multiplies every row's occurrences and clicks by `decay`, then removes the rows that
        score below `min_score`, and gives their number.

        A score is `0.1 * (occurrences - clicks) + clicks`. The table needs `track_scores`.
        """
        return self._native.shrink(
            _checks.real("decay", decay), _checks.real("min_score", min_score)
        )

    def contains(self, ids: ArrayLike) -> NDArray[np.bool_]:
        """Whether each id has a row."""
        array = as_ids(ids)
        return self._native.contains(array.reshape(-1)).reshape(array.shape)

    def items(self, batch: int = 65536) -> Iterator[tuple[Ids, Rows]]:
        """Yields `(ids, rows)`, at most `batch` at a time, in no particular order.

        A row that exists throughout appears exactly once, whatever is written meanwhile.
        """
        batches = self._native.items(_checks.integer("batch", batch, 1))
        # The generator holds `self`, which keeps a private server running.
        return ((ids, rows.reshape(-1, self.dim)) for ids, rows in batches)

    def search(
        self, queries: ArrayLike, k: int, metric: Metric = "dot", exclude: Exclude = None
    ) -> tuple[Ids, Rows]:
        """The exact `k` nearest rows to each query, as `(ids, scores)` with the nearest first.

        Both have the queries' shape, with `k` in place of `dim`. The scores of `"l2"` are squared
        distances. Ties go to the smaller id. `exclude` is a list of ids, or one for each query.

        If there are too few rows, the arrays are narrower. A query that has fewer than another ends
        in ids of -1 with infinite scores.
        """
        return _search.search(self._native, self._name, queries, k, metric, exclude)

    def export(self, path: str | os.PathLike[str], dtype: ExportDtype = "float32") -> int:
        """Writes a `.safetensors` file for `open_export`, and gives the number of rows.

        `"int8"` and `"int4"` are FBGEMM's rows. The file is on this machine, and appears whole or
        not at all. It has the rows that `items` gives, and no optimizer state.
        """
        _checks.choice("dtype", dtype, ExportDtype)
        return _native.write_export(self._native, _checks.path("path", path), dtype)

    def __len__(self) -> int:
        return self._native.count()

    def __eq__(self, other: object) -> bool:
        return isinstance(other, SparseTable) and self._identity() == other._identity()

    def __hash__(self) -> int:
        return hash(self._identity())

    def __repr__(self) -> str:
        return f"SparseTable({self._name!r}, dim={self.dim})"

    def __reduce__(self) -> tuple[Any, ...]:
        return _resume, (self._cluster, self._name, self._native.describe())

    def __deepcopy__(self, memo: dict[int, Any]) -> SparseTable:
        return self

    def _exact(self) -> SparseTable:
        """A handle whose pulls `wire_dtype` does not round, for rows that are saved or changed."""
        exact = object.__new__(SparseTable)
        vars(exact).update(vars(self), _native=self._native.exact())
        return exact

    def _identity(self) -> tuple[int, str]:
        return self._cluster._native.id, self._name

    def _push(
        self, ids: ArrayLike, grads: ArrayLike, clicks: ArrayLike | None = None
    ) -> tuple[_native.Table, Ids, Rows, Rows | None]:
        array = as_ids(ids)
        flat_clicks = None if clicks is None else as_clicks(clicks, array.shape)
        return self._native, *self._flat(array, "gradients", grads), flat_clicks

    def _flat(self, ids: ArrayLike, what: str, values: ArrayLike) -> tuple[Ids, Rows]:
        array = as_ids(ids)
        shape = (*array.shape, self.dim)
        return array.reshape(-1), as_rows(f"the {what} for table {self._name!r}", values, shape)


def _resume(cluster: Cluster, name: str, description: bytes) -> SparseTable:
    return SparseTable(cluster, name, cluster._native.resume_table(description))

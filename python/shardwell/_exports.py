"""Tables that are read from a file, with no cluster."""

from __future__ import annotations

import json
import os
from collections.abc import Iterator
from typing import Any, Literal

import numpy as np
from numpy.typing import ArrayLike, NDArray

from . import _checks, _native, _table_settings
from ._arrays import Ids, Rows, as_ids
from ._checks import Missing
from ._errors import InvalidInputError

ExportDtype = Literal["float32", "float16", "int8", "int4"]


class Export:
    """A sparse table's export, which reads as the table did. `open_export` makes one.

    Threads and forked processes may share it. A pickle holds only its path. Each page is checked
    when it is first read, and damage raises `CorruptCheckpointError`.
    """

    def __init__(self, path: str, table: str | None) -> None:
        self._native = _native.Export(path, table)
        self._arguments = os.path.join(os.getcwd(), path), table
        self._name, self._dim, self._dtype, self._count, self._settings = self._native.describe()

    @property
    def name(self) -> str:
        """The table's name."""
        return self._name

    @property
    def dim(self) -> int:
        """The numbers in a row."""
        return self._dim

    @property
    def dtype(self) -> str:
        """How the file keeps its weights. They always read as float32."""
        return self._dtype

    @property
    def settings(self) -> dict[str, Any] | None:
        """The table's settings, or `None` if the export is too old to have them."""
        settings = json.loads(self._settings)
        return None if settings is None else _table_settings.from_wire(settings)

    def pull(self, ids: ArrayLike, *, missing: Missing = "init") -> Rows:
        """Each id's row, with the rules of `SparseTable.pull` for an id that has none."""
        _checks.choice("missing", missing, Missing)
        array = as_ids(ids)
        return self._native.pull(array.reshape(-1), missing).reshape(*array.shape, self._dim)

    def contains(self, ids: ArrayLike) -> NDArray[np.bool_]:
        """Whether each id has a row."""
        array = as_ids(ids)
        return self._native.contains(array.reshape(-1)).reshape(array.shape)

    def items(self, batch: int = 65536) -> Iterator[tuple[Ids, Rows]]:
        """Yields `(ids, rows)`, at most `batch` at a time, in the file's order."""
        size = _checks.integer("batch", batch, 1)
        batches = (self._native.rows(first, size) for first in range(0, self._count, size))
        return ((ids, rows.reshape(-1, self._dim)) for ids, rows in batches)

    def verify(self) -> None:
        """Reads and checks all of the file now, so that no later pull meets damage."""
        self._native.verify()

    def __len__(self) -> int:
        return self._count

    def __repr__(self) -> str:
        return f"Export({self._name!r}, dim={self._dim}, dtype={self._dtype!r})"

    def __reduce__(self) -> tuple[Any, ...]:
        return open_export, self._arguments

    def __deepcopy__(self, memo: dict[int, Any]) -> Export:
        return self


def open_export(path: str | os.PathLike[str], table: str | None = None) -> Export:
    """Maps a file that `SparseTable.export` or `shardwell checkpoint export` wrote.

    With `table`, the path is a folder that has all the tables of a checkpoint.
    """
    where = _checks.path("path", path)
    if table is None and os.path.isdir(where):
        raise InvalidInputError(f"{where!r} is a folder; say which table: open_export(path, table)")
    return Export(where, None if table is None else _checks.text("table", table))

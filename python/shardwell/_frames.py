"""Gives the extension an Arrow stream or a data frame, batch by batch."""

from __future__ import annotations

import logging
import os
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from . import _native
from ._arrays import as_exact_array
from ._errors import InvalidInputError

# A batch has at most this many rows, and about this many bytes.
_ROWS, _BYTES = 1 << 17, 16 << 20


def source(given: Any) -> _native.Source:
    """From paths, or from anything that has columns."""
    if hasattr(given, "__arrow_c_stream__") or isinstance(given, Mapping):
        frame = _Frame(given)
        return frame.columns(), frame.next
    listed = list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [given]
    if not all(isinstance(it, str | os.PathLike) for it in listed):
        raise InvalidInputError(
            "give a file, a folder, a glob, a list of those, a data frame or an Arrow stream, "
            f"not {given!r:.80}; put arrays in a dict by column, and collect a lazy frame first"
        )
    return [os.path.expanduser(it) for it in listed]


def logged(loaded: tuple[int, str]) -> int:
    """The count of a load, once the log has how its columns were understood."""
    count, columns = loaded
    logging.getLogger("shardwell").info("shardwell: %s", columns)
    return count


class _Frame:
    def __init__(self, given: Any) -> None:
        try:
            import pyarrow
        except ImportError:
            raise InvalidInputError("reading a data frame needs pyarrow; install it") from None
        self._arrow = pyarrow
        # pandas keeps an index that is a range out of the stream, even if it has a name.
        if any(getattr(getattr(given, "index", None), "names", ())):
            given = given.reset_index(drop=set(given.index.names) <= set(given.columns))
        try:
            table = pyarrow.table(_columns(given)) if isinstance(given, Mapping) else given
            self._reader = pyarrow.RecordBatchReader.from_stream(table)
        except (pyarrow.ArrowInvalid, pyarrow.ArrowTypeError) as error:
            raise InvalidInputError(f"the frame cannot be read: {error}") from None
        self._batches = (part for batch in self._reader for part in _parts(batch))

    def columns(self) -> list[tuple[str, bool]]:
        types = self._arrow.types
        tests = types.is_integer, types.is_floating, types.is_decimal, types.is_boolean
        return [(it.name, any(test(it.type) for test in tests)) for it in self._reader.schema]

    def next(self, wanted: list[int]) -> list[Any] | None:
        if (batch := next(self._batches, None)) is None:
            return None
        arrays = []
        for at in wanted:
            try:
                arrays.append(self._array(batch.column(at)))
            except (self._arrow.ArrowInvalid, self._arrow.ArrowNotImplementedError) as error:
                name = batch.schema.names[at]
                raise InvalidInputError(f"column {name!r} cannot be read: {error}") from None
        return arrays

    def _array(self, column: Any) -> tuple[Any, ...]:
        """As `PyArray` in the extension. Lists within lists are flattened."""
        import pyarrow.compute

        column, lists = self._plain(column), None
        while hasattr(column.type, "value_field"):
            lengths = pyarrow.compute.list_value_length(column).fill_null(0).to_numpy()
            starts = np.concatenate([[0], np.cumsum(lengths, dtype=np.int64)])
            if lists is None:
                absent = column.is_null().to_numpy(zero_copy_only=False)
                lists = np.stack([starts[:-1], starts[1:]], 1)
            else:
                lists = starts[lists]
            column = self._plain(column.flatten())
        if lists is not None:
            lists[absent, 1] = -1
            lists = lists.reshape(-1)
        nulls = column.is_null() if column.null_count else pyarrow.array([], pyarrow.bool_())
        return *self._items(column), nulls.to_numpy(zero_copy_only=False), lists

    def _plain(self, column: Any) -> Any:
        column = getattr(column, "storage", column)
        if not hasattr(column, "dictionary"):
            return column
        # Polars gives views of text, from which Arrow cannot take.
        is_view = str(column.dictionary.type).endswith("_view")
        values = column.dictionary.cast("large_binary") if is_view else column.dictionary
        return values.take(column.indices)

    def _items(self, column: Any) -> tuple[str, Any, Any]:
        arrow, types, given = self._arrow, self._arrow.types, column.type
        if types.is_timestamp(given) or types.is_date(given):
            nanos = column.cast(arrow.timestamp("ns", getattr(given, "tz", None)))
            return "time", nanos.cast("int64").fill_null(0).to_numpy(), None
        if types.is_floating(given) or types.is_integer(given) or types.is_boolean(given):
            kinds = {"halffloat": "float32", "float": "float32", "double": "float64"}
            kind = (kinds | {"uint64": "uint64"}).get(str(given), "int64")
            return kind, column.cast(kind).fill_null(0).to_numpy(), None
        if types.is_decimal(given):
            column = arrow.compute.replace_substring_regex(column.cast("string"), r"\.0*$", "")
        texts = column.cast("large_binary")
        _, offsets, data = texts.buffers()
        starts = np.frombuffer(offsets, np.int64, len(texts) + 1, 8 * texts.offset)
        return (
            "text",
            np.frombuffer(data or b"", np.uint8)[starts[0] : starts[-1]],
            starts - starts[0],
        )


def _columns(given: Mapping[str, Any]) -> dict[str, Any]:
    """Arrow takes neither tensors, nor an array with a row for each value."""
    arrays = {
        name: as_exact_array(it) if hasattr(it, "detach") else it for name, it in given.items()
    }
    return {
        name: list(it.reshape(len(it), -1)) if getattr(it, "ndim", 1) > 1 else it
        for name, it in arrays.items()
    }


def _parts(batch: Any) -> Iterable[Any]:
    rows = max(1, min(_ROWS, len(batch) * _BYTES // max(1, batch.nbytes)))
    return (batch.slice(start, rows) for start in range(0, len(batch), rows))

"""Reads a file of categorical columns and a label, and turns each value into an id."""

import itertools
import re
import unicodedata
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from csv_files import DataError, lines, plain
from numpy.typing import NDArray

import shardwell as sw

LABEL_NAMES = ("label", "click", "clicked", "isclick", "target")
LABELS = {"0": 0, "1": 1, "false": 0, "true": 1, "no": 0, "yes": 1}


def batches(
    path: Path, label: str | None, size: int
) -> Iterator[tuple[NDArray[np.int64], NDArray[np.float32]]]:
    """Yields ids of shape (rows, columns) and their labels, without holding the whole file."""
    names = [plain(label)] if label else LABEL_NAMES
    wanted = f"the label once: {label or ', '.join(names) + ', or the one given with --label'}"

    def is_header(cells: list[str]) -> bool:
        return sum(plain(cell) in names for cell in cells) == 1

    records = parquet(path) if is_parquet(path) else lines(path, is_header, wanted)
    header = [plain(name) for name in next(records)[1]]
    if not is_header(header):
        raise DataError(f"{path} needs columns that name {wanted}")
    at = next(at for at, name in enumerate(header) if name in names)
    # A column without a name is a spreadsheet's leftover, or a row number.
    columns = [(column, name) for column, name in enumerate(header) if name and column != at]
    if not columns:
        raise DataError(f"{path} has no column but the label")
    while batch := list(itertools.islice(records, size)):
        values = [[f"{name}={tidy(cells[it])}" for it, name in columns] for _, cells in batch]
        labels = [to_label(cells[at], where) for where, cells in batch]
        yield sw.hash_ids(values), np.array(labels, np.float32)


def tidy(value: str) -> str:
    """A column with gaps is often saved as floats, and 7.0 is then the category 7."""
    value = value if value.isascii() else unicodedata.normalize("NFKC", value)
    return re.sub(r"^(-?\d+)[.,]0{1,2}$", r"\1", value) if value.endswith("0") else value


def to_label(text: str, where: str) -> int:
    if (label := LABELS.get(tidy(text).lower())) is None:
        raise DataError(f"{where}: the label {text!r} is neither 0 nor 1")
    return label


def is_parquet(path: Path) -> bool:
    try:
        with path.open("rb") as file:
            return file.read(4) == b"PAR1"
    except OSError as error:
        raise DataError(f"cannot read {path}: {error.strerror}") from None


def parquet(path: Path) -> Iterator[tuple[str, list[str]]]:
    """Yields the names and then each row, as text, so that both formats give the same ids."""
    import pyarrow.parquet

    try:
        file = pyarrow.parquet.ParquetFile(path)
        names = [it for it in file.schema_arrow.names if not it.startswith("__index_level_")]
        yield str(path), names
        columns = (batch.to_pydict().values() for batch in file.iter_batches(columns=names))
        rows = itertools.chain.from_iterable(zip(*it, strict=True) for it in columns)
        for number, row in enumerate(rows, 1):
            yield (
                f"{path}, row {number}",
                ["" if it is None or it != it else str(it).strip() for it in row],
            )
    except (pyarrow.ArrowException, OSError) as error:
        raise DataError(f"{path} is not valid Parquet: {error}") from None

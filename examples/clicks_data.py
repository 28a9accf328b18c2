"""Reads a file of categorical columns and a label, and turns each value into an id."""

import re
import unicodedata
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pandas as pd
from csv_files import DataError, frames, plain, refuse
from numpy.typing import NDArray

import shardwell as sw

LABEL_NAMES = ("label", "click", "clicked", "isclick", "target")
LABELS = {"0": 0, "1": 1, "false": 0, "true": 1, "no": 0, "yes": 1}
# Criteo's logs have no header: a label, 13 counts and 26 categories, with tabs between them.
CRITEO = [f"I{at + 1}" for at in range(13)] + [f"C{at + 1}" for at in range(26)]

Batch = tuple[NDArray[np.int64], NDArray[np.float32]]


def batches(path: Path, label: str | None, size: int) -> Iterator[Batch]:
    """Yields ids of shape (rows, columns) and their labels, without holding the whole file."""
    left = None
    for chunk in chunks(path, label):
        ids, labels = map(np.concatenate, zip(left, chunk, strict=True)) if left else chunk
        whole = len(ids) - len(ids) % size
        yield from ((ids[at : at + size], labels[at : at + size]) for at in range(0, whole, size))
        left = (ids[whole:], labels[whole:]) if whole < len(ids) else None
    if left:
        yield left


def chunks(path: Path, label: str | None) -> Iterator[Batch]:
    names = [plain(label)] if label else LABEL_NAMES
    wanted = f"the label once: {label or ', '.join(names) + ', or the one given with --label'}"

    def is_header(cells: list[str]) -> bool:
        return sum(plain(cell) in names for cell in cells) == 1

    def criteo(separator: str, cells: list[str]) -> list[str] | None:
        fits = separator == "\t" and len(cells) >= 40 and not any(cells[40:])
        is_criteo = fits and tidy(cells[0]) in ("0", "1")
        return [names[0], *CRITEO] if is_criteo else None

    for frame in parquet(path) if is_parquet(path) else frames(path, is_header, wanted, criteo):
        header = [plain(name) for name in frame.columns]
        if not is_header(header):
            raise DataError(f"{path} needs columns that name {wanted}")
        at = next(at for at, name in enumerate(header) if name in names)
        # A column without a name is a spreadsheet's leftover, or a row number.
        columns = [(column, name) for column, name in enumerate(header) if name and column != at]
        if not columns:
            raise DataError(f"{path} has no column but the label")
        ids = [to_ids(name, frame.iloc[:, column]) for column, name in columns]
        yield np.stack(ids, 1), to_labels(path, frame.iloc[:, at])


def categories(column: pd.Series) -> tuple[NDArray[np.intp], list[str]]:
    """Each cell's position among the distinct values. As text, so all formats give the same ids."""
    codes, values = pd.factorize(column, use_na_sentinel=False)
    return codes, ["" if pd.isna(it) else tidy(str(it).strip()) for it in values.tolist()]


def tidy(value: str) -> str:
    """A column with gaps is often saved as floats, and 7.0 is then the category 7."""
    value = value if value.isascii() else unicodedata.normalize("NFKC", value)
    return re.sub(r"^(-?\d+)[.,]0{1,2}$", r"\1", value) if value.endswith("0") else value


def to_ids(name: str, column: pd.Series) -> NDArray[np.int64]:
    codes, values = categories(column)
    return sw.hash_ids([f"{name}={value}" for value in values])[codes]


def to_labels(path: Path, column: pd.Series) -> NDArray[np.float32]:
    codes, values = categories(column)
    labels = np.array([LABELS.get(value.lower(), -1) for value in values], np.float32)[codes]
    is_wrong = pd.Series(labels < 0, column.index)
    refuse(path, is_wrong, lambda at: f"the label {str(column[at])!r} is neither 0 nor 1")
    return labels


def is_parquet(path: Path) -> bool:
    try:
        with path.open("rb") as file:
            return file.read(4) == b"PAR1"
    except OSError as error:
        raise DataError(f"cannot read {path}: {error.strerror}") from None


def parquet(path: Path) -> Iterator[pd.DataFrame]:
    """Yields the rows in chunks, indexed by their number."""
    import pyarrow.parquet

    try:
        file, first = pyarrow.parquet.ParquetFile(path), 1
        names = [it for it in file.schema_arrow.names if not it.startswith("__index_level_")]
        for batch in file.iter_batches(columns=names):
            frame = batch.to_pandas(ignore_metadata=True, integer_object_nulls=True)
            yield frame.set_axis(range(first, first + len(frame)))
            first += len(frame)
    except (pyarrow.ArrowException, OSError) as error:
        raise DataError(f"{path} is not valid Parquet: {error}") from None

"""Reads delimited text with pandas, compressed or not, as people download and save it."""

import itertools
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import pandas as pd

SEPARATORS = ",;\t|:"
HEADER_WITHIN_LINES = 20
# Room for the empty cells that spreadsheets leave at the end of a line.
SPARE_COLUMNS = 8
CHUNK_LINES = 1 << 16

# Gives the columns' names, from the separator and a record of a file without a header.
Layout = Callable[[str, list[str]], list[str] | None]


class DataError(Exception):
    """A file cannot be read. The message says where and why."""


def plain(name: str) -> str:
    """A column's name, less case, spaces and punctuation."""
    return re.sub(r"[\W_]", "", name.lower())


def read(path: Path, separator: str, **options: Any) -> Any:
    """Every cell is text. A byte that is not UTF-8 becomes an escape, so values stay distinct."""
    return pd.read_csv(
        path,
        sep=separator,
        header=None,
        dtype=str,
        na_filter=False,
        skip_blank_lines=False,
        skipinitialspace=True,
        encoding_errors="backslashreplace",
        **options,
    )


def frames(
    path: Path, is_header: Callable[[list[str]], bool], wanted: str, layout: Layout | None = None
) -> Iterator[pd.DataFrame]:
    """Yields the records in chunks, indexed by their line. Any title above them is skipped."""
    try:
        skipped, separator, names = find_columns(path, is_header, wanted, layout)
        width = len(names)
        options = {"names": range(width + SPARE_COLUMNS), "index_col": False, "skiprows": skipped}
        with read(path, separator, chunksize=CHUNK_LINES, **options) as chunks:
            for chunk in chunks:
                chunk = chunk.fillna("").apply(lambda column: column.str.strip())
                chunk.index += skipped + 1
                is_filled = chunk != ""
                too_long = is_filled.iloc[:, width:].any(axis=1)
                refuse(path, too_long, lambda _: "more cells than columns; is a quote missing?")
                yield chunk[is_filled.any(axis=1)].iloc[:, :width].set_axis(names, axis=1)
    except (OSError, EOFError) as error:
        raise DataError(
            f"cannot read {path}: {getattr(error, 'strerror', None) or error}"
        ) from None
    except ValueError as error:
        raise DataError(f"{path} is not valid CSV: {str(error).strip()}") from None


def find_columns(
    path: Path, is_header: Callable[[list[str]], bool], wanted: str, layout: Layout | None
) -> tuple[int, str, list[str]]:
    """The number of lines before the first record, the separator, and the columns' names."""
    # By separator, the first line that has too many cells to be a title.
    first_record: dict[str, int] = {}
    for line, separator in itertools.product(range(HEADER_WITHIN_LINES), SEPARATORS):
        try:
            cells = [
                it.strip()
                for row in read(path, separator, skiprows=line, nrows=1).to_numpy()
                for it in row
            ]
        except (pd.errors.EmptyDataError, pd.errors.ParserError):
            continue
        if len(cells) > 1 and is_header(cells):
            return line + 1, separator, cells
        if sum(map(bool, cells)) > 2:
            first_record.setdefault(separator, line)
        if layout and (names := layout(separator, cells)):
            # A damaged record above this one must be refused, and not skipped as a title.
            return first_record.get(separator, line), separator, names
    raise DataError(f"{path} needs to be UTF-8, with a header that names {wanted}")


def refuse(path: Path, is_wrong: pd.Series, why: Callable[[int], str]) -> None:
    """Raises for the first record that is wrong. `why` gets its line."""
    if is_wrong.any():
        line = is_wrong.idxmax()
        raise DataError(f"{path}:{line}: {why(line)}")

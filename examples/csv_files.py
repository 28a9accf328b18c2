"""Reads CSV files as people and spreadsheets save them."""

import codecs
import csv
import re
from collections.abc import Callable, Iterator
from pathlib import Path

SEPARATORS = ",;\t|"
HEADER_WITHIN_LINES = 20


class DataError(Exception):
    """A file cannot be read. The message says where and why."""


def plain(name: str) -> str:
    """A column's name, less case, spaces and punctuation."""
    return re.sub(r"[\W_]", "", name.lower())


def lines(
    path: Path, is_header: Callable[[list[str]], bool], wanted: str
) -> Iterator[tuple[str, list[str]]]:
    """Yields the header and then each record, with where it is. Any title above is skipped."""
    try:
        with path.open(encoding=encoding_of(path), errors="replace", newline="") as file:
            found = find_header(file, is_header)
            if found is None:
                raise DataError(f"{path} needs a header that names {wanted}")
            line, separator, header = found
            yield f"{path}:{line}", header
            reader = csv.reader(file, delimiter=separator, skipinitialspace=True, strict=True)
            for record in reader:
                cells, where = [cell.strip() for cell in record], f"{path}:{line + reader.line_num}"
                if any(cells[len(header) :]):
                    raise DataError(f"{where}: more cells than the header has; is a quote missing?")
                if any(cells):
                    yield where, cells[: len(header)] + [""] * (len(header) - len(cells))
    except OSError as error:
        raise DataError(f"cannot read {path}: {error.strerror}") from None
    except (csv.Error, UnicodeError) as error:
        raise DataError(f"{path} is not valid CSV: {error}") from None


def encoding_of(path: Path) -> str:
    with path.open("rb") as file:
        start = file.read(1 << 20)
    if start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return "utf-16"
    try:
        codecs.getincrementaldecoder("utf-8")().decode(start)
    except UnicodeDecodeError:
        return "cp1252"
    return "utf-8-sig"


def find_header(
    lines: Iterator[str], is_header: Callable[[list[str]], bool]
) -> tuple[int, str, list[str]] | None:
    """The header's line number, separator and names."""
    for number, line in zip(range(1, HEADER_WITHIN_LINES + 1), lines, strict=False):
        for separator in SEPARATORS:
            cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])
            header = [cell.strip() for cell in cells]
            if len(header) > 1 and is_header(header):
                return number, separator, header
    return None

"""What a save made, or a restore read."""

import builtins
import os
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

from . import _checks, _native
from ._errors import InvalidInputError, NotFoundError

Url = str | os.PathLike[str]


@dataclass(frozen=True)
class Checkpoint:
    """A numbered state of some tables.

    `rows` and `bytes` count its own files: an incremental one, which has the number of its
    `parent`, holds only what had changed. `exact` says that all rows are from one moment.
    """

    number: int
    exact: bool
    rows: int
    bytes: int
    tables: list[str] = field(hash=False)
    parent: int | None
    _extra: builtins.bytes | Callable[[], builtins.bytes] = field(repr=False, compare=False)

    @property
    def extra(self) -> builtins.bytes:
        """What was saved with the tables. For one from `checkpoints`, each use reads it."""
        return self._extra() if callable(self._extra) else self._extra


def checkpoints(url: Url) -> list[Checkpoint]:
    """The checkpoints in a folder or under a prefix, oldest first. It needs no cluster."""
    place = as_url(url)
    listed = _native.checkpoints(place)
    # The extra may be read after a change of directory.
    place = place if "://" in place else os.path.join(os.getcwd(), place)
    return [Checkpoint(*it, partial(_read_extra, place, it[0], id)) for id, it in listed]


def _read_extra(url: str, number: int, id: int) -> bytes:
    extra = _native.read_extra(url, number, id)
    if extra is None:
        raise NotFoundError(f"checkpoint {number} in {url} has been replaced")
    return extra


Owner = tuple[_native.Cluster, _native.Job | None]


def save(
    owner: Owner, url: Url, tables: Any, incremental: bool, keep: int | None, extra: bytes
) -> Checkpoint:
    keep, extra = None if keep is None else _checks.integer("keep", keep, 1), as_extra(extra)
    return Checkpoint(
        *_native.save(owner, as_url(url), as_names(tables), bool(incremental), keep, extra), extra
    )


class Target(NamedTuple):
    """A live sparse table, and the checkpoint's table that is to take its place."""

    source: str
    name: str
    # Only the weights come from the checkpoint.
    warm: bool
    same_optimizer: bool


def is_unnamed(table: str) -> bool:
    """Whether `shardwell.torch` made this name up, for a temporary table."""
    return re.match("~[0-9a-f]{12}/", table) is not None


def restore(
    owner: Owner,
    url: Url,
    tables: Any,
    number: int | None,
    missing_ok: bool,
    targets: Sequence[Target] = (),
) -> Checkpoint | None:
    number = None if number is None else _checks.integer("number", number, 1)
    found = _native.restore(owner, as_url(url), as_names(tables), number, bool(missing_ok), targets)
    return None if found is None else Checkpoint(*found[1], found[0])


def as_url(url: Any) -> str:
    text = _checks.path("url", url)
    # pathlib drops a slash, and the result would be taken for a relative folder.
    if text.startswith(("s3:/", "gs:/", "az:/")) and text[4:5] != "/":
        raise InvalidInputError(f"{text!r} lacks a slash; give a URL as a string, not a Path")
    return os.path.expanduser(text)


def as_names(tables: Any) -> list[str] | None:
    """From names or tables."""
    if tables is None:
        return None
    if isinstance(tables, str) or not isinstance(tables, Iterable):
        raise InvalidInputError(f"tables must be a list of names or tables, not {tables!r}")
    return [_checks.text("a table's name", getattr(it, "name", it)) for it in tables]


def as_extra(extra: Any) -> bytes:
    if not isinstance(extra, bytes | bytearray | memoryview):
        raise InvalidInputError(f"extra must be bytes, not {type(extra).__name__}")
    return bytes(extra)

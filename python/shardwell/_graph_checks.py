"""Checks of the arguments that a graph's methods share."""

from __future__ import annotations

import os
from collections.abc import Iterable
from typing import Any, Literal

from numpy.typing import ArrayLike

from . import _checks, _native
from ._arrays import Ids, as_id, as_ids
from ._errors import InvalidInputError

EdgeType = tuple[str, str, str]
Direction = Literal["out", "in"]
IdKind = Literal["int", "hash"]
Path = str | os.PathLike[str]

NODE_TYPE = "node"
EDGE_TYPE = (NODE_TYPE, "to", NODE_TYPE)


def node_type(value: Any) -> str:
    return _checks.text("node_type", value)


def is_edge_type(value: Any) -> bool:
    return isinstance(value, tuple | list) and [type(it) for it in value] == [str] * 3


def edge_type(value: Any) -> EdgeType:
    if not is_edge_type(value):
        raise InvalidInputError(f'edge_type must be like ("user", "buys", "item"), not {value!r}')
    return value[0], value[1], value[2]


def edge_types(value: Any) -> list[EdgeType]:
    """From one, or a list."""
    several = isinstance(value, tuple | list) and not is_edge_type(value)
    return [edge_type(it) for it in (value if several else [value])]


def flat(ids: ArrayLike) -> Ids:
    return as_ids(ids).reshape(-1)


def fanout(k: Any) -> int | None:
    k = _checks.integer("k", k, -1)
    return None if k == -1 else min(k, 2**32 - 1)


def seed(value: Any) -> int | None:
    return None if value is None else as_id("seed", value) % 2**64


def incoming(direction: Direction) -> bool:
    if direction != "out":
        _checks.choice("direction", direction, Direction)
    return direction == "in"


def sampling(
    direction: Direction, weighted: bool, replace: bool, given_seed: int | None, via: int | None
) -> _native.Sampling:
    via = None if via is None else _checks.integer("via", via, 0)
    return incoming(direction), bool(weighted), bool(replace), seed(given_seed), via


def hashes(ids: IdKind) -> bool:
    _checks.choice("ids", ids, IdKind)
    return ids == "hash"


def paths(given: Any) -> list[str]:
    listed = list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [given]
    if not all(isinstance(it, str | os.PathLike) for it in listed):
        raise InvalidInputError(
            f"paths must be a file, a folder, a glob or a list, not {given!r:.80}"
        )
    return [os.path.expanduser(it) for it in listed]


def columns(given: Any) -> list[int | str]:
    if not isinstance(given, tuple | list | None):
        raise InvalidInputError(f"columns must be two or three names or positions, not {given!r}")
    return [it if isinstance(it, str) else _checks.integer("a column", it, 0) for it in given or ()]

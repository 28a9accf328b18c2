"""Checks of the arguments that a graph's methods share."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any, Literal

import numpy as np
from numpy.typing import ArrayLike

from . import _checks
from ._arrays import Ids, Rows, as_exact_array, as_id, as_ids, as_rows
from ._errors import InvalidInputError

EdgeType = tuple[str, str, str]
Direction = Literal["out", "in"]
IdKind = Literal["int", "hash"]
# Whose features they are: a type of nodes, or of edges.
Owner = str | EdgeType
Column = int | str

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


def owner(nodes: Any, edges: Any) -> Owner:
    if edges is None:
        return node_type(nodes)
    if nodes != NODE_TYPE:
        raise InvalidInputError("give node_type or edge_type, not both")
    return edge_type(edges)


def weights(given: ArrayLike, shape: tuple[int, ...]) -> Rows:
    """Refuses a whole number that float32 would change, since that is likely a time or an id."""
    exact = as_exact_array(given)
    rounded = as_rows("the weights", exact, shape)
    if exact.dtype != np.float32 and rounded.max(initial=0) >= 2**24:
        large = exact.reshape(-1)[(rounded >= 2**24) & (rounded < 2**63)]
        changed = large[
            (large == large // 1) & (large.astype(np.float32).astype(large.dtype) != large)
        ]
        if len(changed):
            raise InvalidInputError(
                f"the weight {changed[0]} would be rounded, as weights are float32; give times as "
                "times= and other whole numbers as features=, or convert the weights yourself"
            )
    return rounded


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


def hashes(ids: IdKind) -> bool:
    _checks.choice("ids", ids, IdKind)
    return ids == "hash"


def column(given: Any) -> Column:
    return given if isinstance(given, str) else _checks.integer("a column", given, 0)


def columns(given: Any, roles: Iterable[str], features: Iterable[str] = ()) -> dict[str, Column]:
    """From a dict whose keys are among the roles and the features."""
    if not isinstance(given, Mapping | None):
        raise InvalidInputError(f"columns must be a dict of names or positions, not {given!r:.80}")
    known = [*roles, *features]
    for key in given or {}:
        if known.count(key) != 1:
            raise InvalidInputError(
                f"columns has {key!r}, which must be either one of {list(roles)} or a feature "
                "whose type is in features"
            )
    return {key: column(it) for key, it in (given or {}).items()}


EDGE_ROLES = ("src", "dst", "weight", "time", "edge_id")


def edge_columns(given: Any, features: Iterable[str]) -> dict[str, Column]:
    """From a dict, or from the source, the target and perhaps the weight."""
    if isinstance(given, tuple | list):
        if len(given) not in (0, 2, 3):
            raise InvalidInputError(
                "columns are the source, the target and perhaps the weight; name others in a dict"
            )
        return {role: column(it) for role, it in zip(EDGE_ROLES, given, strict=False)}
    named = columns(given, EDGE_ROLES, features)
    if ("src" in named) != ("dst" in named):
        raise InvalidInputError("columns must have both src and dst, or neither")
    return named

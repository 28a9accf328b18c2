"""Checks of single arguments."""

import math
import operator
import os
import re
from typing import Any, Literal, get_args

from ._errors import InvalidInputError

Missing = Literal["init", "zeros", "error"]

_SURROGATE = re.compile("[\ud800-\udfff]")


def integer(name: str, value: Any, least: int, most: int = 2**63 - 1) -> int:
    """`value` as an int within the bounds."""
    try:
        number = operator.index(value)
    except TypeError:
        number = None
    if number is None or isinstance(value, bool) or not least <= number <= most:
        raise InvalidInputError(f"{name} must be an integer from {least} to {most}, not {value!r}")
    return number


def real(name: str, value: Any) -> float:
    """`value` as a finite float."""
    try:
        if math.isfinite(value):
            return float(value)
    except (TypeError, ValueError, OverflowError):
        pass
    raise InvalidInputError(f"{name} must be a finite number, not {value!r}")


def rate(value: Any) -> float | None:
    """A learning rate, or `None` for the table's."""
    return None if value is None else real("lr", value)


def seconds(name: str, value: Any) -> float:
    """`value` as a time above zero."""
    if real(name, value) <= 0:
        raise InvalidInputError(f"{name} must be above zero, not {value}")
    return float(value)


def text(name: str, value: Any) -> str:
    """`value` as a string that has a UTF-8 form."""
    if not isinstance(value, str) or _SURROGATE.search(value):
        raise InvalidInputError(f"{name} must be text, not {value!r}")
    return value


def choice(name: str, value: Any, choices: Any) -> None:
    """Checks `value` against a `Literal` type."""
    if not isinstance(value, str) or value not in get_args(choices):
        raise InvalidInputError(f"{name} must be one of {get_args(choices)}, not {value!r}")


def path(what: str, value: object) -> str:
    return text(what, os.fspath(value) if isinstance(value, os.PathLike) else value)

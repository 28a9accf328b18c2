"""Loops over many tables that run in C, since a step cannot afford Python for each."""

from collections.abc import Iterable, Iterator
from itertools import chain, repeat
from typing import Any

flatten = chain.from_iterable


def set_all(objects: Iterable[Any], name: str, value: Any) -> None:
    """It passes a class's own `__setattr__` by."""
    any(map(object.__setattr__, objects, repeat(name), repeat(value)))


def values_of(dicts: Iterable[dict[Any, Any]]) -> Iterator[Any]:
    return flatten(map(dict.values, dicts))

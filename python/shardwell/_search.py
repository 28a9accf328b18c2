"""The arguments and results of a search."""

from collections.abc import Iterable, Set
from typing import Any, Literal

import numpy as np
from numpy.typing import ArrayLike

from . import _checks, _native
from ._arrays import Ids, Rows, as_array, as_ids, as_rows
from ._errors import InvalidInputError

Metric = Literal["dot", "cosine", "l2"]
Exclude = ArrayLike | Set[int] | Iterable[ArrayLike | Set[int]] | None


def search(
    table: _native.Table, name: str, queries: ArrayLike, k: int, metric: Metric, exclude: Exclude
) -> tuple[Ids, Rows]:
    _checks.choice("metric", metric, Metric)
    k = _checks.integer("k", k, 1, _native.MAX_SEARCH_K)
    what = f"the queries for table {name!r}"
    array = as_array(what, queries)
    shape = array.shape[:-1]
    numbers = as_rows(what, array, (*shape, table.dim()))
    ids, scores, width = _native.nearest(table, numbers, k, metric, *_excluded(exclude, shape))
    return ids.reshape(*shape, width), scores.reshape(*shape, width)


def _excluded(exclude: Any, shape: tuple[int, ...]) -> tuple[Ids, list[int] | None]:
    """All the ids, and how many of them each query has unless all have the same."""
    if exclude is None:
        return np.empty(0, np.int64), None
    if isinstance(exclude, Iterable) and not hasattr(exclude, "ndim"):
        exclude = list(exclude)
    if _holds_lists(exclude):
        lists = [_flat(ids) for ids in exclude]
        return np.concatenate(lists), [len(ids) for ids in lists]
    ids = as_ids(exclude, "excluded ids")
    if ids.ndim <= 1:
        return ids.reshape(-1), None
    if ids.shape[:-1] != (shape or (1,)):
        raise InvalidInputError(
            f"exclude must have one axis, or one more than {shape}, not the shape {ids.shape}"
        )
    return ids.reshape(-1), [ids.shape[-1]] * int(np.prod(shape))


def _holds_lists(exclude: Any) -> bool:
    """It may also be an array or a pandas column of objects."""
    if not isinstance(exclude, list) and str(getattr(exclude, "dtype", "")) != "object":
        return False
    first = next(iter(exclude), None)
    return isinstance(first, Iterable) and getattr(first, "ndim", 1) > 0


def _flat(ids: Any) -> Ids:
    return as_ids(list(ids) if isinstance(ids, Set) else ids, "excluded ids").reshape(-1)

"""From what users give as times to int64."""

import datetime
from typing import Any

import numpy as np

from . import _checks
from ._arrays import Ids, as_exact_array
from ._errors import InvalidInputError
from ._graph_schema import EdgeSet


def as_times(values: Any, count: int, what: str = "times") -> Ids:
    """`count` times, from as many or from one. A date is nanoseconds since 1970, in UTC."""
    array = np.asarray(values, values.dtype.base) if _is_date(values) else as_exact_array(values)
    if array.dtype == object and all(isinstance(it, datetime.date) for it in array.flat):
        array = np.array([_in_utc(it) for it in array.flat]).reshape(array.shape)
    if array.ndim > 0 and array.size != count:
        raise InvalidInputError(f"there are {array.size} {what}, where {count} are needed")
    times = _whole(array.reshape(-1), what)
    return np.ascontiguousarray(times) if array.ndim else np.repeat(times, count)


def check_units(edges: EdgeSet | None, given: Any, times: Ids, window: Any = None) -> None:
    """Refuses dates for edges whose times are in some other unit, and the reverse."""
    if edges is None or not edges.has_times or not times.size:
        return
    sizes = np.abs(times, dtype=np.float64)
    first = given if _is_date(given) or hasattr(given, "detach") else np.ravel(given)[0]
    is_date = _is_date(first) or isinstance(first, datetime.date)
    if edges.dated and not is_date and ((sizes >= 1e8) & (sizes < 1e16)).any():
        raise InvalidInputError(
            "the edges' times are dates, and these look like seconds or milliseconds; give dates, "
            "or nanoseconds since 1970"
        )
    is_span = isinstance(window, datetime.timedelta | np.timedelta64)
    if not edges.dated and (is_span or (is_date and sizes.max() >= 1e16)):
        raise InvalidInputError(
            "the edges' times are plain numbers, and not dates; give numbers in their unit"
        )


def _is_date(values: Any) -> bool:
    return getattr(getattr(values, "dtype", None), "kind", "") == "M"


def _in_utc(date: Any) -> np.datetime64:
    if getattr(date, "tzinfo", None) is not None:
        date = date.astimezone(datetime.timezone.utc).replace(tzinfo=None)
    return np.datetime64(date.to_datetime64() if hasattr(date, "to_datetime64") else date)


def _whole(array: Any, what: str) -> Ids:
    kind = array.dtype.kind
    if kind == "M":
        days = array.astype("datetime64[D]")
        is_fit = (days >= np.datetime64("1678")) & (days < np.datetime64("2262"))
        why = "is no date from 1678 to 2261"
    elif kind == "f":
        is_fit = (np.abs(array) < 2.0 ** (np.finfo(array.dtype).nmant + 1)) & (array == array // 1)
        why = f"is no whole number that {array.dtype} holds exactly; give integers"
    elif kind in "iu":
        is_fit, why = array <= np.iinfo(np.int64).max, "is beyond int64"
    else:
        raise InvalidInputError(f"{what} must be integers or dates, not {array.dtype}")
    if not is_fit.all():
        raise InvalidInputError(f"of the {what}, {array[is_fit.argmin()]} {why}")
    whole: Ids = (array.astype("datetime64[ns]") if kind == "M" else array).astype(
        np.int64, copy=False
    )
    return whole


def as_window(window: Any) -> int | None:
    """A length of time. One with a unit is nanoseconds."""
    if isinstance(window, datetime.timedelta | np.timedelta64):
        window = int(np.timedelta64(window).astype("timedelta64[ns]").astype(np.int64))
    return None if window is None else _checks.integer("window", window, 0, 2**64 - 1)

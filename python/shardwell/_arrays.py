"""From what users pass to the arrays that the extension takes."""

import math
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from . import _checks, _native
from ._errors import InvalidInputError

Ids = NDArray[np.int64]
Rows = NDArray[np.float32]

_RAGGED = "; join lists of unequal length into one, and give an EmbeddingBag their offsets"


def as_array(what: str, values: Any, dtype: Any = None) -> NDArray[Any]:
    """From a tensor too, whose floats become float32."""
    if hasattr(values, "detach"):  # A tensor, recognized without importing its framework.
        values = values.detach().cpu()
        values = values.float() if values.is_floating_point() else values
    try:
        return np.asarray(values, dtype=dtype)
    except (TypeError, ValueError) as error:
        raise InvalidInputError(f"{what} do not form an array: {error}") from None


def as_exact_array(values: Any) -> NDArray[Any]:
    """A tensor keeps its type, if NumPy has that."""
    if str(getattr(values, "dtype", "")) in ("torch.float64", "torch.float16"):
        values = values.numpy(force=True)
    return as_array("the values", values)


def _plain(array: NDArray[Any], dtype: Any) -> NDArray[Any]:
    """Contiguous, aligned and of `dtype`: the array itself if it is all that already."""
    if array.dtype == dtype and array.flags.c_contiguous and array.flags.aligned:
        return array
    # What overflows becomes an infinity, which is refused with its id.
    with np.errstate(over="ignore"):
        return array.astype(dtype, order="C")


def as_id(name: str, value: Any) -> int:
    """The int64 with the bits of a signed or unsigned integer."""
    number = _checks.integer(name, value, -(2**63), 2**64 - 1)
    return number - 2**64 if number >= 2**63 else number


def as_ids(ids: ArrayLike, what: str = "ids") -> Ids:
    """An int64 array of the same shape and the same 64 bits."""
    try:
        array = as_array(what, ids)
    except InvalidInputError as error:
        raise InvalidInputError(f"{error}{_RAGGED if _is_ragged(ids) else ''}") from None
    if array.size > _native.MAX_IDS_PER_CALL:
        raise InvalidInputError(f"one call takes {_native.MAX_IDS_PER_CALL} ids, not {array.size}")
    if array.dtype == np.uint64:
        array = array.view(np.int64)
    if array.dtype.kind in "iu" or array.size == 0:
        return _plain(array, np.int64)
    if array.dtype != object and not isinstance(ids, list | tuple):
        raise InvalidInputError(f"{what} must be integers, not {array.dtype}{_hint(array)}")
    # NumPy turns a list of both negative and huge integers into floats, which lose bits.
    try:
        exact = [as_id(f"each of the {what}", id) for id in as_array(what, ids, object).flat]
    except InvalidInputError as error:
        raise InvalidInputError(f"{error}{_hint(array)}") from None
    return np.array(exact, np.int64).reshape(array.shape)


def _is_ragged(lists: Any) -> bool:
    nested = isinstance(lists, list | tuple) and all(isinstance(it, list | tuple) for it in lists)
    return nested and len(set(map(len, lists))) > 1


def _hint(array: NDArray[Any]) -> str:
    return "; hash_ids turns names into ids" if isinstance(array.flat[0], str) else ""


def as_rows(what: str, values: ArrayLike, shape: tuple[int, ...]) -> Rows:
    """A flat float32 array, from one of exactly this shape."""
    array = as_array(what, values)
    if array.dtype.kind not in "fiu":
        raise InvalidInputError(f"{what} must be real numbers, not {array.dtype}")
    if array.shape != shape and not (array.shape == (0,) and 0 in shape):
        raise InvalidInputError(f"{what} must have shape {shape}, not {array.shape}")
    return _plain(array, np.float32).reshape(-1)


def as_clicks(clicks: ArrayLike, shape: tuple[int, ...]) -> Rows:
    """A flat copy with one for each id, from one for each id or for each example."""
    array = as_array("clicks", clicks)
    if array.dtype.kind not in "bfiu" or array.shape != shape[: array.ndim]:
        raise InvalidInputError(
            f"clicks must be numbers of shape {shape}, or of its leading axes, "
            f"not {array.dtype} of shape {array.shape}"
        )
    array = _plain(array, np.float32)
    if not (np.isfinite(array) & (array >= 0)).all():
        raise InvalidInputError("clicks must be finite and not negative")
    return np.repeat(array.reshape(-1), math.prod(shape[array.ndim :]))


def hash_ids(strings: str | Iterable[Any]) -> Ids:
    """Turns names into ids of the same shape: XXH3-64 of the UTF-8 bytes, with seed 0.

    >>> hash_ids(["alice", "bob", "alice"]).tolist()
    [5593767425381308080, 1442208253991303397, 5593767425381308080]
    """
    names = as_array("names", list(strings) if isinstance(strings, Iterator) else strings, object)
    flat = names.reshape(-1).tolist()
    if _is_ragged(flat):
        raise InvalidInputError(f"the names do not form an array{_RAGGED}")
    return _native.hash_ids(flat).reshape(names.shape)

"""Settings and extra arrays, to and from the extension."""

from __future__ import annotations

import json
import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .. import _checks
from .._arrays import as_array, as_exact_array
from .._errors import InvalidInputError

Arrays = dict[str, NDArray[Any]]


def as_json(what: str, values: object) -> str:
    """From a dict, in which NumPy's and PyTorch's numbers will do too."""
    if not isinstance(values, Mapping):
        raise InvalidInputError(f"{what} must be a dict, not {type(values).__name__}")
    try:
        return json.dumps(dict(values), allow_nan=False, default=_plain)
    except (TypeError, ValueError, RecursionError) as error:
        raise InvalidInputError(f"{what} must have a form in JSON: {error}") from None


def _plain(value: Any) -> object:
    if not hasattr(value, "tolist"):
        raise TypeError(f"{value!r} has none")
    return value.tolist()


def as_arrays(what: str, given: object) -> Arrays:
    if not isinstance(given, Mapping):
        raise InvalidInputError(
            f"{what} is a dict of arrays, such as a state_dict(), not {type(given).__name__}"
        )
    arrays = {
        _checks.text("a tensor's name", name): (
            as_exact_array(it) if hasattr(it, "dtype") else as_array(f"the values of {name!r}", it)
        )
        for name, it in given.items()
    }
    for name, array in arrays.items():
        if array.dtype.kind not in "biuf":
            raise InvalidInputError(f"{name!r} must hold real numbers, not {array.dtype}")
    return arrays


def pack(what: str, given: object) -> bytes:
    """A line of JSON with each array's dtype and shape, and then their bytes. It may be empty."""
    arrays = as_arrays(what, given)
    head = json.dumps({name: [it.dtype.str, it.shape] for name, it in arrays.items()})
    return (
        b"".join([f"{head}\n".encode(), *(it.tobytes() for it in arrays.values())])
        if arrays
        else b""
    )


def unpack(what: str, packed: bytes) -> Arrays:
    arrays, start = {}, packed.find(b"\n") + 1
    try:
        for name, (dtype, shape) in json.loads(packed[:start] or "{}").items():
            array = np.frombuffer(packed, np.dtype(str(dtype)), math.prod(map(int, shape)), start)
            arrays[name], start = array.reshape(shape).copy(), start + array.nbytes
    except (AttributeError, OverflowError, RecursionError, TypeError, ValueError) as error:
        raise InvalidInputError(f"{what} cannot be read: {error}") from None
    return as_arrays(what, arrays)

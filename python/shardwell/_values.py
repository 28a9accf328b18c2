"""What ranks publish, and its form on the way. It is data, never a pickle."""

import io
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ._arrays import as_exact_array, as_ids
from ._errors import InvalidInputError


class SparseRows(NamedTuple):
    """Ids and a row for each, as a value for `Job.publish`."""

    ids: Any
    rows: Any


Value = NDArray[Any] | SparseRows


def encode(value: Any) -> bytes:
    if isinstance(value, SparseRows):
        arrays = [ids := as_ids(value.ids), rows := as_exact_array(value.rows)]
        if rows.shape[: ids.ndim] != ids.shape:
            raise InvalidInputError(f"rows of shape {rows.shape} do not go with ids of {ids.shape}")
    else:
        arrays = [as_exact_array(value)]
    file = io.BytesIO()
    for array in arrays:
        if array.dtype.hasobject:
            raise InvalidInputError(f"a value must be an array or SparseRows, not {value!r:.80}")
        np.save(file, array, allow_pickle=False)
    return file.getvalue()


def decode(encoded: bytes) -> Value:
    file = io.BytesIO(encoded)
    first: NDArray[Any] = np.load(file, allow_pickle=False)
    return (
        SparseRows(first, np.load(file, allow_pickle=False))
        if file.tell() < len(encoded)
        else first
    )

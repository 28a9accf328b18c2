"""The handle to a dense table."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike

from . import _checks, _native
from ._arrays import Rows, as_rows
from ._errors import InvalidInputError

if TYPE_CHECKING:
    from ._cluster import Cluster


class DenseTable:
    """A float32 array of any shape, spread over the servers. `Cluster.dense_table` makes one.

    A write is applied once, however often it is resent. A NaN, an infinity or a wrong shape
    refuses all of it.
    """

    def __init__(self, cluster: Cluster, name: str, native: _native.Dense) -> None:
        self._cluster, self._name, self._native = cluster, name, native
        self._shape = tuple(native.shape())

    @property
    def name(self) -> str:
        """The table's name."""
        return self._name

    @property
    def shape(self) -> tuple[int, ...]:
        """The length of each axis."""
        return self._shape

    def pull(self, out: Any = None) -> Any:
        """The numbers: in a new array, or in `out`, a contiguous float32 array or CPU tensor."""
        out = np.empty(self._shape, np.float32) if out is None else out
        self._cluster._native.pull_dense([(self._native, self._room(out))])
        return out

    def push(self, grad: ArrayLike, *, lr: float | None = None, wait: bool = True) -> None:
        """Takes one optimizer step. The options are those of `SparseTable.push`."""
        if not wait:
            self._cluster._flush_at_the_end()
        self._native.push(self._flat("gradient", grad), _checks.rate(lr), bool(wait))

    def assign(self, x: ArrayLike) -> None:
        """Sets the numbers, and keeps the optimizer's state."""
        self._native.assign(self._flat("values", x))

    def add(self, delta: ArrayLike) -> None:
        """Adds to the numbers."""
        self._native.add(self._flat("delta", delta))

    def __repr__(self) -> str:
        return f"DenseTable({self._name!r}, shape={self._shape})"

    def __reduce__(self) -> tuple[Any, ...]:
        return _resume, (self._cluster, self._name, self._native.describe())

    def __deepcopy__(self, memo: dict[int, Any]) -> DenseTable:
        return self

    def _flat(self, what: str, values: ArrayLike) -> Rows:
        return as_rows(f"the {what} for table {self._name!r}", values, self._shape)

    def _room(self, out: Any) -> Rows:
        is_tensor = getattr(out, "is_cpu", False) and str(out.dtype) == "torch.float32"
        array = out.detach().numpy() if is_tensor else out
        fits = isinstance(array, np.ndarray) and (array.dtype, array.shape) == (
            np.float32,
            self._shape,
        )
        if not (fits and array.flags.carray):
            raise InvalidInputError(
                f"out must be a writable, contiguous float32 CPU array of shape {self._shape}"
            )
        flat: Rows = array.reshape(-1)
        return flat


def _resume(cluster: Cluster, name: str, description: bytes) -> DenseTable:
    return DenseTable(cluster, name, cluster._native.resume_dense(description))

"""Models and settings, to and from the extension."""

from __future__ import annotations

import json
import math
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .. import _checks, _native
from .._arrays import as_array, as_rows
from .._errors import InvalidInputError

Model = dict[str, NDArray[Any]]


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


def as_arrays(model: object) -> Model:
    if not isinstance(model, Mapping):
        raise InvalidInputError(
            f"a model is a dict of arrays, such as a state_dict(), not {type(model).__name__}"
        )
    arrays = {
        _checks.text("a tensor's name", name): as_array(f"the values of {name!r}", it)
        for name, it in model.items()
    }
    for name, array in arrays.items():
        if array.dtype.kind not in "biuf":
            raise InvalidInputError(f"{name!r} must hold real numbers, not {array.dtype}")
    return arrays


def buffers_of(model: Model, names: Iterable[str] | None) -> dict[str, str]:
    """The dtypes of the tensors that are only averaged."""
    if names is None:
        names = (it for it in model if it.rpartition(".")[2] in ("running_mean", "running_var"))
    elif isinstance(names, str) or not isinstance(names, Iterable):
        raise InvalidInputError(f"buffers must be a list of names, not {names!r}")
    dtypes = {_checks.text("a buffer's name", name): "float32" for name in names}
    if strange := dtypes.keys() - model.keys():
        raise InvalidInputError(f"the model has no {min(strange)!r}, which buffers names")
    return dtypes | {name: it.dtype.name for name, it in model.items() if it.dtype.kind != "f"}


def to_wire(model: Model, buffers: Mapping[str, str]) -> list[_native.Tensor]:
    return [
        (name, it.shape, buffers[name], it.astype(np.float64).reshape(-1))
        if name in buffers
        else (name, it.shape, as_rows(repr(name), it, it.shape))
        for name, it in model.items()
    ]


def from_wire(wire: _native.Model) -> Model:
    """The weights are views of one array."""
    (tensors, words), model = wire, {}
    split = 2 * sum(math.prod(shape) for _, shape, dtype in tensors if dtype)
    rests: list[NDArray[Any]] = [words[:split].view(np.float64), words[split:]]
    for name, shape, dtype in tensors:
        values, rests[not dtype] = np.split(rests[not dtype], [math.prod(shape)])
        model[name] = values.reshape(shape).astype(dtype or np.float32, copy=False)
    return model

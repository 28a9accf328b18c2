"""From a feature's values to bytes and a type, and back."""

from __future__ import annotations

import json
from collections.abc import Mapping
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from . import _checks, _native
from ._arrays import Ids, as_exact_array
from ._errors import InvalidInputError, NotFoundError
from ._graph_checks import Owner

_BITS = (8, 16, 32, 64)
_FILE_DTYPES = (
    *(f"float{bits}" for bits in _BITS[1:]),
    *(f"{kind}{bits}" for kind in ("int", "uint") for bits in _BITS),
    "bool",
)


def described(
    name: str, owner: Owner, dtype: str, shape: Any = (), ragged: bool = False
) -> dict[str, Any]:
    """A feature as the extension takes it."""
    name = _checks.text("a feature's name", name)
    kind = {"name": name, "dtype": dtype, "shape": list(shape), "ragged": ragged}
    if isinstance(owner, str):
        return kind | {"node_type": owner}
    edge_type = dict(zip(("source", "relation", "target"), owner, strict=True))
    return kind | {"node_type": "", "edge_type": edge_type}


def of_file(features: Mapping[str, Any] | None, owner: Owner) -> dict[str, str]:
    """From `{name: "string" | "bytes" | dtype | (dtype, *shape)}`."""
    if not isinstance(features, Mapping | None):
        raise InvalidInputError(f"features must be a dict from names to types, not {features!r}")
    kinds = {}
    for name, given in (features or {}).items():
        dtype, *shape = (given or (None,)) if isinstance(given, tuple) else (given,)
        dtype = getattr(dtype, "__name__", str(dtype))
        if dtype in ("string", "str", "bytes") and not shape:
            kinds[name] = described(name, owner, dtype.replace("string", "str"), ragged=True)
        elif dtype in _FILE_DTYPES:
            shape = [_checks.integer("a feature's length", it, 1) for it in shape]
            kinds[name] = described(name, owner, dtype, shape, not isinstance(given, tuple))
        else:
            raise InvalidInputError(
                f'feature {name!r} must be "string", "bytes", a dtype such as "int64" for any '
                f"number of them, (dtype,) for one, or (dtype, length), not {given!r}"
            )
    return {name: json.dumps(kind) for name, kind in kinds.items()}


def encode(
    name: str, owner: Owner, values: Any, ids: Ids, known: dict[str, Any] | None, ragged: bool
) -> _native.Feature:
    """`known` is the feature's type, if it has one yet."""
    listed = isinstance(values, list | tuple) or str(getattr(values, "dtype", ""))[:2] in (
        "ob",
        "<U",
        "|S",
        "st",
        "St",
    )
    values = list(values) if listed else values
    if listed and values and isinstance(values[0], str | bytes):
        text = isinstance(values[0], str)
        if not all(isinstance(it, str if text else bytes) for it in values):
            raise InvalidInputError(
                f"feature {name!r} mixes {'text' if text else 'bytes'} with other values"
            )
        parts = [_checks.text("a value", it).encode() for it in values] if text else values
        kind = described(name, owner, "str" if text else "bytes", ragged=True)
        lengths, flat = [len(it) for it in parts], np.frombuffer(b"".join(parts), np.uint8)
    elif (
        ragged
        or (known and known["ragged"])
        or (listed and len({np.shape(it) for it in values}) > 1)
    ):
        rows = [as_exact_array(it) for it in values]
        if any(row.ndim != 1 for row in rows):
            raise InvalidInputError(
                f"each value of feature {name!r} must be a flat list of numbers"
            )
        flat = _cast(name, np.concatenate([it for it in rows if it.size] or [np.zeros(0)]), known)
        kind, lengths = (
            described(name, owner, flat.dtype.name, ragged=True),
            [len(it) * flat.itemsize for it in rows],
        )
    else:
        flat = _cast(name, as_exact_array(values), known)
        if flat.shape[: ids.ndim] != ids.shape:
            raise InvalidInputError(
                f"feature {name!r} has shape {flat.shape}, for ids of {ids.shape}"
            )
        kind = described(name, owner, flat.dtype.name, flat.shape[ids.ndim :])
        return (
            json.dumps(kind),
            np.full(ids.size, flat.nbytes // max(1, ids.size)),
            flat.reshape(-1).view(np.uint8),
        )
    if len(lengths) != ids.size:
        raise InvalidInputError(f"feature {name!r} has {len(lengths)} values for {ids.size} ids")
    return json.dumps(kind), np.array(lengths, np.int64), flat.view(np.uint8)


def _cast(name: str, array: Any, known: dict[str, Any] | None) -> Any:
    """Numbers take the feature's dtype, unless an integer would change."""
    numeric = known and known["dtype"] not in ("str", "bytes") and array.dtype.kind in "biuf"
    dtype = np.dtype(known["dtype"]) if known and numeric else array.dtype.newbyteorder("=")
    with np.errstate(invalid="ignore", over="ignore"):
        cast = np.asarray(array, dtype, order="C")
    if dtype != array.dtype and dtype.kind != "f" and not np.array_equal(cast, array):
        raise InvalidInputError(
            f"feature {name!r} holds {dtype}, and these {array.dtype} do not fit"
        )
    return cast


def missing(kind: dict[str, Any], id: Any) -> NotFoundError:
    what = "node" if kind["node_type"] else "edge"
    return NotFoundError(f"{what} {id} has no feature {kind['name']!r}; give a default")


def decode(found: _native.Feature, ids: Ids, default: Any) -> Any:
    (described, lengths, flat), absent = found, found[1] < 0
    kind = json.loads(described)
    name, dtype, shape = kind["name"], kind["dtype"], tuple(kind["shape"])
    if default is None and absent.any():
        raise missing(kind, ids.flat[absent.argmax()])
    if kind["ragged"]:
        ends = np.concatenate([[0], np.maximum(lengths, 0).cumsum()]).tolist()
        parts = (flat[start:end] for start, end in pairwise(ends))

        def convert(part: NDArray[np.uint8]) -> Any:
            if dtype in ("str", "bytes"):
                return part.tobytes().decode() if dtype == "str" else part.tobytes()
            return part.view(dtype)

        return [default if gone else convert(it) for gone, it in zip(absent, parts, strict=True)]
    values = flat.view(dtype).reshape(-1, *shape)
    if absent.any():
        present, values = values, np.empty((ids.size, *shape), dtype)
        try:
            values[~absent], values[absent] = present, default
        except (TypeError, ValueError, OverflowError) as error:
            raise InvalidInputError(f"the default does not fit feature {name!r}: {error}") from None
    return values.reshape(ids.shape + shape)

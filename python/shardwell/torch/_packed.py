"""FBGEMM's layout of bags: the ids of one feature after another, under one array of offsets."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from .._arrays import Ids, as_ids
from .._errors import InvalidInputError


class Packed(NamedTuple):
    """The bags of `keys` keys, and for each of a module's features the position of its key."""

    values: Any
    offsets: Any
    weights: Any
    keys: int
    order: Sequence[int]

    def checked_offsets(self, values: Ids) -> Ids:
        offsets, count = as_ids(self.offsets, "offsets"), self.keys
        if values.ndim != 1 or offsets.ndim != 1:
            raise InvalidInputError(
                f"values and offsets have one axis each, not {values.shape} and {offsets.shape}"
            )
        if not len(offsets) or (len(offsets) - 1) % count:
            raise InvalidInputError(
                f"{count} features need {count} * batch + 1 offsets, of which the last is the "
                f"number of values, not {len(offsets)}"
            )
        if (offsets[0], offsets[-1]) != (0, len(values)) or (offsets[1:] < offsets[:-1]).any():
            raise InvalidInputError(
                f"offsets must rise from 0 to the number of values, {len(values)}, but are "
                f"{np.array2string(offsets, threshold=20)}"
            )
        if self.weights is not None and tuple(np.shape(self.weights)) != values.shape:
            raise InvalidInputError(
                f"weights must have the values' shape {values.shape}, "
                f"not {tuple(np.shape(self.weights))}"
            )
        return offsets

    def offsets_by_feature(self, offsets: Any) -> list[Any]:
        """Each includes its last."""
        batch = (offsets.shape[0] - 1) // self.keys
        return [offsets[key * batch : (key + 1) * batch + 1] for key in self.order]


def unpack(module: Any, values: Any, offsets: Any, weights: Any) -> tuple[Any, Any, Any]:
    """One feature's arguments for its `EmbeddingBag`, from its offsets into the values of all."""
    start, end = int(offsets[0]), int(offsets[-1])
    if not 0 <= start <= end <= len(values):
        raise InvalidInputError(f"offsets must rise from 0 to the number of values, {len(values)}")
    own = torch.as_tensor(offsets if module.include_last_offset else offsets[:-1]) - start
    return values[start:end], own, None if weights is None else weights[start:end]

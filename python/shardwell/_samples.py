"""What sampling a graph gives."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np

from ._arrays import Ids, Rows


class _Ragged:
    def __init__(self, offsets: Ids, ids: Ids, weights: Rows) -> None:
        self.offsets, self.ids, self._weights = offsets, ids, weights

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def __getitem__(self, position: int) -> Ids:
        position = range(len(self))[position]
        return self.ids[self.offsets[position] : self.offsets[position + 1]]

    def __iter__(self) -> Iterator[Ids]:
        return (self.ids[start:end] for start, end in pairwise(self.offsets))

    def __repr__(self) -> str:
        return f"{type(self).__name__}({len(self)} rows, {len(self.ids)} ids)"


class Neighbors(_Ragged):
    """`result[i]` is the i-th input's neighbours: `ids[offsets[i]:offsets[i + 1]]`."""

    @property
    def weights(self) -> Rows:
        """The weight of each edge in `ids`."""
        if len(self._weights) != len(self.ids):
            self._weights = np.ones(len(self.ids), np.float32)
        return self._weights


class Walks(_Ragged):
    """`result[i]` is the i-th walk, from its start: `ids[offsets[i]:offsets[i + 1]]`."""


@dataclass(frozen=True, eq=False)
class Subgraph:
    """`nodes` has the seeds first. `edge_index` has the positions of each edge's source and target.

    With several types, each field is a dict by type.
    """

    nodes: Any
    edge_index: Any
    weights: Any

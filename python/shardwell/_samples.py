"""What sampling a graph gives."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from ._arrays import Ids, Rows


def if_kept(column: Ids, count: int) -> Ids | None:
    """The extension gives a column that the edges lack as empty."""
    return column if len(column) == count else None


def or_ones(weights: Rows, count: int) -> Rows:
    return weights if len(weights) == count else np.ones(count, np.float32)


class _Ragged:
    def __init__(self, offsets: Ids, ids: Ids, weights: Rows, edge_ids: Ids, times: Ids) -> None:
        self.offsets, self.ids = offsets, ids
        self._weights, self._edge_ids, self._times = weights, edge_ids, times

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
        self._weights = or_ones(self._weights, len(self.ids))
        return self._weights

    @property
    def edge_ids(self) -> Ids | None:
        """The id of each edge in `ids`, if their type keeps ids."""
        return if_kept(self._edge_ids, len(self.ids))

    @property
    def times(self) -> Ids | None:
        """The time of each edge in `ids`, if they have times."""
        return if_kept(self._times, len(self.ids))


class Walks(_Ragged):
    """`result[i]` is the i-th walk, from its start: `ids[offsets[i]:offsets[i + 1]]`."""

    @property
    def times(self) -> Ids | None:
        """If the walks respect time, when each node in `ids` was reached."""
        return if_kept(self._times, len(self.ids))


class Edges(NamedTuple):
    """Some edges of one type. `times` and `edge_ids` are `None` if the type has none."""

    src: Ids
    dst: Ids
    weights: Rows
    times: Ids | None
    edge_ids: Ids | None


@dataclass(frozen=True, eq=False)
class Subgraph:
    """`nodes` has the seeds first. `edge_index` has the positions of each edge's source and target.

    `edge_ids` and `times` are `None` for edges without them. If the subgraph is disjoint, `batch`
    has the number of each node's seed. With several types, each field is a dict by type.
    """

    nodes: Any
    edge_index: Any
    weights: Any
    edge_ids: Any
    times: Any
    batch: Any

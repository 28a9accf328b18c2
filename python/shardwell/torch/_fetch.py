"""Pulls the distinct rows of several lookups at once."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from .. import _native
from .._arrays import Ids, Rows
from .._sparse import SparseTable


class Request(NamedTuple):
    """What one lookup needs from the servers. The ids are flat."""

    table: SparseTable
    padding: int | None
    # The padding id reads as its row, if it has one, and not as zeros.
    reads_padding: bool
    missing: str
    ids: Ids

    def is_same(self, other: "Request") -> bool:
        return self[:-1] == other[:-1] and _native.are_equal(self.ids, other.ids)


class Fetched(NamedTuple):
    """The distinct ids of a request, and their rows, flat."""

    distinct: _native.Distinct
    rows: Rows
    # Absent if it is zeros.
    padding_row: Rows | None = None


def by_cluster(tables: Iterable[SparseTable]) -> list[tuple[_native.Cluster, list[int]]]:
    """Each connection among `tables`, and the positions of its tables."""
    groups: dict[Any, list[int]] = {}
    for position, table in enumerate(tables):
        groups.setdefault(table._cluster._native, []).append(position)
    return list(groups.items())


def fetch(requests: Sequence[Request]) -> list[Fetched]:
    """Makes one round trip to each server."""
    fetched: dict[int, Fetched] = {}
    for cluster, positions in by_cluster(request.table for request in requests):
        group = [requests[position] for position in positions]
        pulls = [(it.table._native, it.ids, it.padding, it.missing) for it in group]
        padded = [position for position in positions if requests[position].reads_padding]
        for position in padded:
            table, padding, *_ = requests[position]
            pulls.append((table._native, np.array([padding], np.int64), None, "zeros"))
        pulled = cluster.pull_distinct(pulls)
        for position, (distinct, rows) in zip(positions, pulled, strict=False):
            fetched[position] = Fetched(distinct, rows)
        for position, (_, row) in zip(padded, pulled[len(positions) :], strict=True):
            if row.any():
                fetched[position] = fetched[position]._replace(padding_row=row)
    return [fetched[position] for position in range(len(requests))]

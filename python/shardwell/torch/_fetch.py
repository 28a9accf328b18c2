"""Pulls the distinct rows of several lookups at once."""

from __future__ import annotations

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

    def wanted(self) -> list[_native.Wanted]:
        """Its ids, and then the padding id if that reads as its row."""
        table = self.table._native
        wanted: list[_native.Wanted] = [(table, self.ids, self.padding, self.missing)]
        if self.reads_padding:
            wanted.append((table, np.array([self.padding], np.int64), None, "zeros"))
        return wanted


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
        wanted = [it for position in positions for it in requests[position].wanted()]
        pulled = iter(cluster.pull_distinct(wanted))
        for position in positions:
            distinct, rows = next(pulled)
            row = next(pulled)[1] if requests[position].reads_padding else None
            fetched[position] = Fetched(
                distinct, rows, row if row is not None and row.any() else None
            )
    return [fetched[position] for position in range(len(requests))]

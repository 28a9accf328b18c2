"""Pulls the distinct rows of several lookups at once."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from .. import _native
from .._arrays import Ids, Rows
from .._sparse import SparseTable


@dataclass(frozen=True, eq=False)
class Request:
    """What one lookup needs from the servers. The ids are flat."""

    table: SparseTable
    ids: Ids
    padding: int | None
    missing: str

    def is_same(self, other: "Request") -> bool:
        settings = (self.table, self.padding, self.missing)
        same = settings == (other.table, other.padding, other.missing)
        return same and np.array_equal(self.ids, other.ids)


@dataclass(frozen=True, eq=False)
class Fetched:
    """The distinct ids of a request, and their rows, flat."""

    distinct: _native.Distinct
    rows: Rows


def by_cluster(tables: Iterable[SparseTable]) -> list[tuple[_native.Cluster, list[int]]]:
    """Each connection among `tables`, and the positions of its tables."""
    groups: dict[Any, list[int]] = {}
    for position, table in enumerate(tables):
        groups.setdefault(table._cluster._native, []).append(position)
    return list(groups.items())


def fetch(requests: Sequence[Request]) -> list[Fetched]:
    """Makes one round trip to each server."""
    fetched = {}
    for cluster, positions in by_cluster(request.table for request in requests):
        group = [requests[position] for position in positions]
        pulls = [
            (it.table._native, cluster.distinct(it.ids, it.padding), it.missing) for it in group
        ]
        for position, pull, rows in zip(
            positions, pulls, cluster.pull_distinct(pulls), strict=True
        ):
            fetched[position] = Fetched(pull[1], rows)
    return [fetched[position] for position in range(len(requests))]

"""Pulls the distinct rows of several lookups at once."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from .. import _native
from .._arrays import Ids, Rows
from .._sparse import SparseTable


class Request(NamedTuple):
    """What one lookup needs from the servers. The ids are flat."""

    table: SparseTable
    padding: int | None
    missing: str
    ids: Ids

    def is_same(self, other: "Request") -> bool:
        return self[:-1] == other[:-1] and _native.are_equal(self.ids, other.ids)


class Fetched(NamedTuple):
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
    fetched: dict[int, tuple[_native.Distinct, Rows]] = {}
    for cluster, positions in by_cluster(request.table for request in requests):
        group = [requests[position] for position in positions]
        pulls = [(it.table._native, it.ids, it.padding, it.missing) for it in group]
        fetched.update(zip(positions, cluster.pull_distinct(pulls), strict=True))
    return [Fetched(*fetched[position]) for position in range(len(requests))]

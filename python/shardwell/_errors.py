"""The exceptions. Each message names the table, value or server concerned."""

from collections.abc import Iterable, Mapping

import numpy as np
from numpy.typing import NDArray


class ShardwellError(Exception):
    """The base of all of Shardwell's errors."""


class InvalidInputError(ShardwellError, ValueError):
    """The call was refused, and nothing changed."""


class NotFoundError(ShardwellError, LookupError):
    """There is no such table, row or checkpoint."""


class UnavailableError(ShardwellError):
    """No answer came in time, and nothing changed."""


class OutcomeUnknownError(ShardwellError):
    """A write may have been applied, in whole or on some servers."""


class WorkerLostError(ShardwellError):
    """The job's `ranks` died or stalled."""

    def __init__(self, message: str, ranks: Iterable[int] = ()) -> None:
        super().__init__(message)
        self.ranks = list(ranks)


class MemoryFullError(ShardwellError):
    """A server's budget is used up. A job's step is discarded whole.

    Any other write has updated every row but those of `ids`, which `tables` has by table name.
    """

    def __init__(self, message: str, tables: Mapping[str, NDArray[np.int64]] | None = None) -> None:
        super().__init__(message)
        self.tables = dict(tables or {})
        self.ids: NDArray[np.int64] = np.concatenate([np.empty(0, np.int64), *self.tables.values()])


class UnauthorizedError(ShardwellError):
    """The token is wrong or missing, or a server may not use that storage."""


class CorruptCheckpointError(ShardwellError):
    """A checkpoint's file is damaged, missing or from a newer version. Nothing was replaced.

    So is a row on a server's disk that is damaged and has no sound replica.
    """

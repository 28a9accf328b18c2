"""The exceptions. Each message names the table, value or server concerned."""


class ShardwellError(Exception):
    """The base of all of Shardwell's errors."""


class InvalidInputError(ShardwellError, ValueError):
    """The call was refused, and nothing changed."""


class NotFoundError(ShardwellError, LookupError):
    """There is no such table or row."""


class UnavailableError(ShardwellError):
    """No answer came in time, and nothing changed."""


class OutcomeUnknownError(ShardwellError):
    """A write may have been applied, in whole or on some servers."""


class MemoryFullError(ShardwellError):
    """A server had no memory for new rows. Every other row was written."""


class UnauthorizedError(ShardwellError):
    """The token is wrong or missing."""

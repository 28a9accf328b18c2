"""The files that a connection's TLS needs."""

import os

from . import _checks
from ._errors import InvalidInputError

File = str | os.PathLike[str]


def files(ca: File | None, cert: File | None, key: File | None) -> list[str | None]:
    """What is not given comes from the environment."""
    found = [_file("tls_ca", ca), _file("tls_cert", cert), _file("tls_key", key)]
    if (found[1] is None) != (found[2] is None):
        raise InvalidInputError("tls_cert and tls_key go together")
    return found


def _file(name: str, path: File | None) -> str | None:
    """An absolute path, so that a pickled handle finds it from any folder. An empty one is none."""
    given = os.environ.get(f"SHARDWELL_{name.upper()}", "") if path is None else path
    return os.path.abspath(_checks.path(name, given)) if given else None

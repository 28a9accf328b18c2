"""Finds the cluster that a script should use."""

import os

from . import _checks, _native, _tls
from ._cluster import Cluster
from ._errors import InvalidInputError
from ._table_settings import Dtype
from ._tls import File

# Where launchers put the number of ranks. A Slurm batch script has SLURM_NTASKS but is only one.
_SIZES = (
    "WORLD_SIZE",
    "SLURM_STEP_NUM_TASKS",
    "OMPI_COMM_WORLD_SIZE",
    "PMI_SIZE",
    "PADDLE_TRAINERS_NUM",
)


def connect(
    address: str | None = None,
    *,
    token: str | None = None,
    tls_ca: File | None = None,
    tls_cert: File | None = None,
    tls_key: File | None = None,
    timeout: float = 60.0,
    wire_dtype: Dtype | None = None,
    data: File | None = None,
) -> Cluster:
    """Connects to a cluster, or starts a private server inside this process.

    `address` is `"host:port"`, or several with commas. It and `token` default to
    `SHARDWELL_ADDRESS`, and to `SHARDWELL_TOKEN` or the file in `SHARDWELL_TOKEN_FILE`, or else the
    token that this user's `shardwell serve` has made. With no address, the server is private.

    `tls_ca` turns TLS on, and is a PEM file of certificates to trust. `tls_cert` and `tls_key` are
    for servers that ask for one. They default to `SHARDWELL_TLS_CA`, `_CERT` and `_KEY`.

    `timeout` is how many seconds this call waits for the cluster to start, and any call for a
    server that makes no progress.

    With `wire_dtype` `"bfloat16"` or `"float16"`, gradients and the rows that are pulled from
    sparse tables are rounded to 16 bits, which halves their traffic.

    A private server keeps its tables in the folder `data`, and has them again in the next script.
    """
    wire_dtype = "float32" if wire_dtype is None else wire_dtype
    _checks.choice("wire_dtype", wire_dtype, Dtype)
    timeout = _checks.seconds("timeout", timeout)
    if token is not None and not isinstance(token, str):
        raise InvalidInputError(f"token must be text, not {type(token).__name__}")
    if address is None:
        address = os.environ.get("SHARDWELL_ADDRESS") or None
    if address is not None and data is not None:
        raise InvalidInputError(
            f"data is for a private server, but the cluster is at {address}; give --data to the "
            "command that starts that one"
        )
    if address is not None:
        token = _native.find_token() or "" if token is None else token
        tls = _tls.files(tls_ca, tls_cert, tls_key)
        return Cluster(_checks.text("address", address), token, timeout, tls, None, wire_dtype)
    if tls_ca or tls_cert or tls_key:
        raise InvalidInputError("TLS needs an address: a private server does not use it")

    if sign := _sign_of_other_ranks():
        raise InvalidInputError(
            f"this process is one of several ranks ({sign}), and with a private server each would "
            "train a model of its own. Start the script with `shardwell run --workers N`, where N "
            "is the number of ranks, or start `shardwell serve` and set SHARDWELL_ADDRESS"
        )
    server = _native.PrivateServer(token or None, data_folder(data))
    return Cluster(server.address, server.token, timeout, (None,) * 3, None, wire_dtype, server)


def data_folder(data: object) -> str | None:
    if data is None:
        return None
    if not isinstance(data, (str, os.PathLike)) or not (path := os.fsdecode(data)) or "://" in path:
        raise InvalidInputError(f"data must be the path of a folder, not {data!r}")
    return os.path.abspath(path)


def _sign_of_other_ranks() -> str | None:
    for name in _SIZES:
        size = os.environ.get(name, "")
        if size.isdecimal() and int(size) > 1:
            return f"{name}={size}"
    # Kubernetes tells the pods of an indexed job their index, but not how many they are.
    index = os.environ.get("JOB_COMPLETION_INDEX")
    return f"JOB_COMPLETION_INDEX={index}" if index else None

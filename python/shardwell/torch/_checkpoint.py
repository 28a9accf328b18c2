"""Checkpoints that hold the tables, the dense parameters and the optimizer together."""

import contextlib
import copy
import io
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import torch

from .._checkpoints import Checkpoint, Url, as_extra
from .._cluster import Cluster
from .._errors import CorruptCheckpointError, InvalidInputError
from .._job import Job
from ._modules import TableModule

# The checkpoint's extra is this, the length of the caller's, the caller's, and a `torch.save`.
_MAGIC = b"SHWLTRCH\x01\0\0\0"
_HEAD = len(_MAGIC) + 8


def save(
    cluster: Cluster | Job,
    url: Url,
    model: torch.nn.Module,
    optimizer: torch.optim.Optimizer | None = None,
    *,
    extra: bytes = b"",
    **options: Any,
) -> Checkpoint:
    """`Cluster.save`, with the `state_dict` of the model and of the optimizer in the checkpoint.

    Given a job in place of the cluster, it is `Job.save`.
    """
    _check(cluster, model)
    extra, file = as_extra(extra), io.BytesIO()
    state = {"model": model.state_dict(), "optimizer": optimizer and optimizer.state_dict()}
    torch.save(state, file)
    try:
        _load(file.getvalue(), "meta")
    except Exception as error:
        raise InvalidInputError(f"this state could not be restored safely: {error}") from error
    packed = b"".join([_MAGIC, len(extra).to_bytes(8, "little"), extra, file.getbuffer()])
    return replace(cluster.save(url, extra=packed, **options), _extra=extra)


def restore(
    cluster: Cluster | Job,
    url: Url,
    model: torch.nn.Module,
    optimizer: torch.optim.Optimizer | None = None,
    **options: Any,
) -> Checkpoint | None:
    """`Cluster.restore` or `Job.restore`, which also loads the state that `save` kept.

    If that does not fit the model and the optimizer, neither they nor the tables change.
    """
    connection = _check(cluster, model)
    found = connection.restore(url, **{**options, "tables": []})
    if found is None:
        return None
    with _undoable(model, optimizer) as undo:
        _apply(found, url, model, optimizer)
        if not cluster.restore(url, **{**options, "number": found.number, "missing_ok": False}):
            # This rank has come back to a job that is running.
            undo()
            connection._refresh()
            return None
    for module in model.modules():
        if isinstance(module, TableModule):
            module._gradients.clear()
            # Rows that were pulled ahead are from before the restore.
            module._gradients.steps += 2**32
    return replace(found, _extra=_split(found, url)[0])


def _check(cluster: Cluster | Job, model: torch.nn.Module) -> Cluster:
    connection = cluster._cluster if isinstance(cluster, Job) else cluster
    if not isinstance(connection, Cluster) or not isinstance(model, torch.nn.Module):
        raise InvalidInputError("the arguments are (cluster or job, url, model, optimizer)")
    for module in model.modules():
        if isinstance(module, TableModule) and module.table._identity()[0] != connection._native.id:
            raise InvalidInputError(f"table {module.table.name!r} is in another cluster")
    return connection


def _load(saved: bytes, device: str) -> Any:
    # A checkpoint is data: it must not be able to run code.
    return torch.load(io.BytesIO(saved), map_location=device, weights_only=True)


def _split(checkpoint: Checkpoint, url: Url) -> tuple[bytes, bytes]:
    packed, name = checkpoint.extra, f"checkpoint {checkpoint.number} in {url}"
    if not packed.startswith(_MAGIC[:8]):
        raise InvalidInputError(f"{name} has no model's state; restore it with cluster.restore")
    if not packed.startswith(_MAGIC):
        raise CorruptCheckpointError(f"{name} has a model's state in a newer format version")
    end = _HEAD + int.from_bytes(packed[len(_MAGIC) : _HEAD], "little")
    return packed[_HEAD:end], packed[end:]


def _apply(
    checkpoint: Checkpoint,
    url: Url,
    model: torch.nn.Module,
    optimizer: torch.optim.Optimizer | None,
) -> None:
    saved, name = _split(checkpoint, url)[1], f"checkpoint {checkpoint.number} in {url}"
    try:
        state = _load(saved, "cpu")
        model.load_state_dict(state["model"])
        if optimizer is not None:
            if state["optimizer"] is None:
                raise ValueError("it was saved without an optimizer")
            optimizer.load_state_dict(state["optimizer"])
    except Exception as error:
        raise InvalidInputError(f"{name} does not fit this model: {error}") from error


@contextlib.contextmanager
def _undoable(
    model: torch.nn.Module, optimizer: torch.optim.Optimizer | None
) -> Iterator[Callable[[], None]]:
    """Gives a way to undo the loading of a state, and takes it after an error."""
    before = copy.deepcopy((model.state_dict(), optimizer.state_dict() if optimizer else {}))

    def undo() -> None:
        model.load_state_dict(before[0])
        if optimizer is not None:
            optimizer.load_state_dict(before[1])

    try:
        yield undo
    except BaseException:
        undo()
        raise

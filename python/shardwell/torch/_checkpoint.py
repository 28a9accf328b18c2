"""Checkpoints that hold the tables, the dense parameters and the optimizer together."""

import contextlib
import copy
import io
from collections import OrderedDict
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import torch

from .._checkpoints import Checkpoint, Url, as_extra, as_names, is_unnamed
from .._cluster import Cluster
from .._errors import CorruptCheckpointError, InvalidInputError
from .._job import Job
from . import _contents
from ._groups import without_numpy
from ._matching import Plan, bindings_by_path, plan_restore
from ._names import plain_guesses, plain_name
from ._optimizer import Optimizer
from ._ranks import share_in_job
from ._served import Served, restored_parameters

# The checkpoint's extra is this, the version, the length of the caller's, the caller's, and a
# `torch.save`.
_MAGIC = b"SHWLTRCH"
_VERSION = 2
_HEAD = len(_MAGIC) + 4 + 8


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

    The servers write the rows and their state, so a table can have any size. Given a job in place
    of the cluster, it is `Job.save`.
    """
    _check(cluster, model)
    with _contents.checkpointing():
        state = {
            "model": _renamed(model.state_dict(), lambda name: plain_name(model, name)),
            "optimizer": optimizer and without_numpy(optimizer.state_dict()),
        }
    return save_state(cluster, url, model, state, extra=extra, **options)


def save_state(
    cluster: Cluster | Job,
    url: Url,
    model: torch.nn.Module,
    state: dict[str, Any],
    *,
    extra: bytes = b"",
    tables: Any = None,
    **options: Any,
) -> Checkpoint:
    """Adds to `state` which table each of the model's weights is."""
    connection, bindings = _check(cluster, model), bindings_by_path(model)
    unnamed = {it.table.name for it in bindings.values() if is_unnamed(it.table.name)}
    names = as_names(tables)
    if names is not None:
        names = [*names, *unnamed]
    elif set(filter(is_unnamed, connection.tables())) - unnamed:
        # Other models' temporary tables stay out. Buffers get their tables just before a save.
        connection._write_mirrors(with_buffers=True)
        if isinstance(cluster, Job):
            cluster.barrier()
        names = [name for name in connection.tables() if name in unnamed or not is_unnamed(name)]
    state = {
        **state,
        "tables": {
            path: {"name": binding.table.name, "token": binding.token}
            for path, binding in bindings.items()
        },
        "dense": [at for it in _dense_mirrors(connection, model) for at in it.table_names],
    }
    extra, file = as_extra(extra), io.BytesIO()
    torch.save(state, file)
    try:
        _load(file.getvalue(), "meta")
    except Exception as error:
        raise InvalidInputError(f"this state could not be restored safely: {error}") from error
    head = _MAGIC + _VERSION.to_bytes(4, "little") + len(extra).to_bytes(8, "little")
    packed = b"".join([head, extra, file.getbuffer()])
    return replace(cluster.save(url, extra=packed, tables=names, **options), _extra=extra)


def restore(
    cluster: Cluster | Job,
    url: Url,
    model: torch.nn.Module,
    optimizer: torch.optim.Optimizer | None = None,
    *,
    tables: Any = None,
    number: int | None = None,
    missing_ok: bool = False,
) -> Checkpoint | None:
    """`Cluster.restore` or `Job.restore` for a model, which also loads the state that `save` kept.

    The model's tables are matched by their modules' paths. The checkpoint's other tables come back
    unless they exist and hold rows. Without `optimizer` it is a warm start: the weights are
    restored, and the tables keep the optimizers and the state that they have.

    If the checkpoint does not fit the model and the optimizer, neither they nor the tables change.
    """
    connection = _check(cluster, model)
    found = connection.restore(url, tables=[], number=number, missing_ok=missing_ok)
    if found is None and isinstance(cluster, Job):
        # The job raises if it was restarted, and has steps that only a checkpoint could undo.
        found = cluster.restore(url, tables=[], number=number, missing_ok=True)
    if found is None:
        return None
    where = f"checkpoint {found.number} in {url}"
    extra, state = unpack(found, where)
    served = optimizer._served if isinstance(optimizer, Optimizer) else None
    with _contents.checkpointing(), _undoable(model, optimizer) as undo:
        try:
            plan = plan_restore(connection, found, state, model, optimizer is None, served, tables)
            _apply(state, model, optimizer)
        except Exception as error:
            raise InvalidInputError(f"{where} does not fit this model: {error}") from error
        if not carry_out(cluster, url, found, plan):
            # This rank has come back to a job that is running.
            undo()
            connection._refresh()
            return None
    connection._refresh()
    if isinstance(cluster, Job) and _dense_mirrors(connection, model):
        # No rank may train before the last has written the dense weights that it loaded.
        cluster.barrier()
    if not _dense_mirrors(connection, model):
        restored_parameters.update(dict.fromkeys([model, *model.parameters()], True))
    return replace(found, _extra=extra)


def carry_out(cluster: Cluster | Job, url: Url, found: Checkpoint, plan: Plan) -> bool:
    """Restores the tables, unless the job says that they are live."""
    job = cluster if isinstance(cluster, Job) else None
    connection = cluster._cluster if isinstance(cluster, Job) else cluster
    if not connection._restore(job, url, plan.others, found.number, False, plan.targets):
        return False
    for binding, token in plan.tokens.items():
        binding.token = token
    return True


def _check(cluster: Cluster | Job, model: torch.nn.Module) -> Cluster:
    connection = cluster._cluster if isinstance(cluster, Job) else cluster
    if not isinstance(connection, Cluster) or not isinstance(model, torch.nn.Module):
        raise InvalidInputError("the arguments are (cluster or job, url, model, optimizer)")
    bindings = list(bindings_by_path(model).values())
    for binding in bindings:
        if binding.cluster._native.id != connection._native.id:
            raise InvalidInputError(f"table {binding.table.name!r} is in another cluster")
        binding.write_edits()
    if isinstance(cluster, Job):
        share_in_job(cluster, bindings)
    return connection


def _dense_mirrors(connection: Cluster, model: torch.nn.Module) -> list[Served]:
    ours = set(model.parameters())
    return [it for it in connection._mirrors if not ours.isdisjoint(it.param_groups[0]["params"])]


def _load(saved: bytes, device: str) -> Any:
    # A checkpoint is data: it must not be able to run code.
    return torch.load(io.BytesIO(saved), map_location=device, weights_only=True)


def unpack(checkpoint: Checkpoint, where: str) -> tuple[bytes, dict[str, Any]]:
    """The caller's extra, and the state. That of version 1 has no `tables` and no `dense`."""
    packed = checkpoint.extra
    if not packed.startswith(_MAGIC):
        raise InvalidInputError(f"{where} has no model's state; restore it with cluster.restore")
    if not 1 <= int.from_bytes(packed[8:12], "little") <= _VERSION:
        raise CorruptCheckpointError(f"{where} has a model's state in a newer format version")
    end = _HEAD + int.from_bytes(packed[12:_HEAD], "little")
    try:
        return packed[_HEAD:end], _load(packed[end:], "cpu")
    except Exception as error:
        raise InvalidInputError(f"the state in {where} cannot be read safely: {error}") from error


def _renamed(state: Any, rename: Callable[[str], str]) -> dict[str, Any]:
    """A module's state, with the versions of its modules."""
    renamed: Any = OrderedDict((rename(name), value) for name, value in state.items())
    renamed._metadata = {rename(name): it for name, it in getattr(state, "_metadata", {}).items()}
    return renamed  # type: ignore[no-any-return]


def _apply(
    state: dict[str, Any], model: torch.nn.Module, optimizer: torch.optim.Optimizer | None
) -> None:
    names = [*dict(model.named_modules(remove_duplicate=False)), *model.state_dict()]
    ours = {plain_name(model, name): name for name in names}

    def rename(name: str) -> str:
        return next((ours[it] for it in plain_guesses(name) if it in ours), name)

    model.load_state_dict(_renamed(state["model"], rename))
    if optimizer is not None:
        if state["optimizer"] is None:
            raise ValueError("it was saved without an optimizer")
        optimizer.load_state_dict(state["optimizer"])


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

"""Finds the dense tables of a model's parameters, and reads them into it."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from .. import _checks
from .._cluster import Cluster
from .._dense import DenseTable
from .._errors import InvalidInputError, NotFoundError
from .._job import Job
from ._buffers import buffers_by_table, read_buffer
from ._gradients import flat
from ._names import plain_name, some
from ._weight import Weight, weights_of

DEFAULT_NAME = "dense"


def parameters_by_table(model: torch.nn.Module, prefix: str) -> dict[str, torch.nn.Parameter]:
    """By the names of their tables."""
    named = [(name, it) for name, it in model.named_parameters() if not isinstance(it, Weight)]
    return {f"{prefix}/{plain_name(model, name)}": it for name, it in named}


def is_plain(parameter: torch.Tensor) -> bool:
    return parameter.is_cpu and parameter.dtype == torch.float32 and parameter.is_contiguous()


@torch.no_grad()
def pull_into(cluster: Cluster, pairs: Sequence[tuple[DenseTable, torch.Tensor]]) -> None:
    """Reads straight into the parameters where it can."""
    rooms = [
        it if is_plain(it) else torch.empty(it.shape, dtype=torch.float32, device="cpu")
        for _, it in pairs
    ]
    pulls = zip(pairs, rooms, strict=True)
    cluster._native.pull_dense([(table._native, flat(room)) for (table, _), room in pulls])
    for (_, parameter), room in zip(pairs, rooms, strict=True):
        if room is not parameter:
            parameter.copy_(room)


def cluster_of(model: torch.nn.Module, owner: Cluster | Job | None) -> Cluster:
    if owner is not None:
        return owner._cluster if isinstance(owner, Job) else owner
    if not (weights := weights_of(model)):
        raise InvalidInputError("a model without tables needs a job, to say which cluster is meant")
    return weights[0].table._cluster


def refresh(
    model: torch.nn.Module, cluster: Cluster | Job | None = None, *, name: str = DEFAULT_NAME
) -> None:
    """Reads a model's dense parameters and buffers from the servers, where an `Optimizer` put them.

    It is for a model that only reads. `cluster` defaults to that of the model's tables.
    """
    connection, prefix = cluster_of(model, cluster), _checks.text("name", name)
    existing, parameters = set(connection.tables()), parameters_by_table(model, prefix)
    # A parameter that has always been frozen has no table.
    lacking = [at for at, it in parameters.items() if at not in existing and it.requires_grad]
    if lacking or not existing & set(parameters):
        raise NotFoundError(f"there is no dense table {some(lacking or list(parameters))}")
    pairs = [(connection.dense_table(at), it) for at, it in parameters.items() if at in existing]
    for table, parameter in pairs:
        if table.shape != parameter.shape:
            raise InvalidInputError(
                f"table {table.name!r} has shape {table.shape}, not {tuple(parameter.shape)}"
            )
    pull_into(connection, pairs)
    for at, buffer in buffers_by_table(model, prefix).items():
        if at in existing:
            read_buffer(connection.dense_table(at), buffer)

"""Deep copies and pickles of weights. Both are snapshots, as they are of any parameter."""

from __future__ import annotations

import copyreg
import weakref
from multiprocessing.reduction import ForkingPickler
from typing import Any

import torch

from .._cluster import Cluster
from .._connect import connect
from .._errors import InvalidInputError
from .._sparse import SparseTable
from . import _contents
from ._binding import Binding, unnamed
from ._weight import Weight

# Of what `_reduce` gives. Files from `torch.save(model)` hold it, and the name of `_unpickle`.
_VERSION = 1
# Unpickled tables share one connection while any of them lives.
_connections: weakref.WeakSet[Cluster] = weakref.WeakSet()


def deep_copy(weight: Weight, memo: dict[int, Any]) -> Weight:
    binding = weight._binding
    if id(binding) not in memo and not _contents.is_left_out(binding):
        _contents.check_size(binding, "deepcopy", binding.table.dim)
        memo[id(binding)] = binding.snapshot()
    twin = memo.get(id(binding), binding)
    copy = memo[id(weight)] = Weight.of(twin, weight.requires_grad, weight.dtype, weight.device)
    # Weights that share their gradient have copies that do.
    copy._slot = memo.setdefault(id(weight._slot), copy._slot)
    return copy


def _reduce(binding: Binding) -> tuple[Any, ...]:
    """Holds the rows and nothing of the connection."""
    if binding.leaves_out_rows:
        raise InvalidInputError(
            f"a pickle of the model would lack the rows of table {binding.table.name!r}. Save its "
            "state_dict(), or use shardwell.torch.save"
        )
    ids, rows = _contents.read_rows(binding, "a pickle of the model")
    state = _contents.read_state(binding)
    settings = {**binding.table._settings, "init_key": binding.table._native.init_key()}
    return _unpickle, (_VERSION, settings, binding.traits, ids, rows, state)


def _unpickle(
    version: int,
    settings: dict[str, Any],
    traits: dict[str, Any],
    ids: torch.Tensor | None,
    rows: torch.Tensor,
    state: dict[str, Any],
) -> Binding:
    if version > _VERSION:
        raise InvalidInputError("this model was saved by a newer Shardwell; upgrade it")
    cluster = next(iter(_connections), None) or connect()
    _connections.add(cluster)
    binding = Binding.create(cluster, unnamed("loaded"), settings)
    vars(binding).update(traits)
    _contents.load_rows(binding, ids, rows)
    _contents.write_state(binding, state)
    return binding


def _reduce_for_child(binding: Binding) -> tuple[Any, ...]:
    """`multiprocessing` shares a tensor's memory, and so it shares a table."""
    binding.write_edits()
    traits = {**binding.traits, "padding_ids": binding.padding_ids}
    return _resume, (binding.table, traits, binding.is_temporary)


def _resume(table: SparseTable, traits: dict[str, Any], is_temporary: bool) -> Binding:
    binding = Binding(table)
    vars(binding).update(traits)
    if is_temporary:
        binding.hold()
    return binding


copyreg.pickle(Binding, _reduce)
ForkingPickler.register(Binding, _reduce_for_child)

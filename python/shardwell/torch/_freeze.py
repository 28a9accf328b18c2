"""Copies a model, with its tables' rows as tensors."""

from __future__ import annotations

import copy
from typing import Any, TypeVar

import numpy as np
import torch
from torch import nn

from .._errors import InvalidInputError
from . import _contents, _holders
from ._frozen import is_live, new_frozen
from ._frozen_table import FrozenTable
from ._modules import TableModule
from ._weight import Weight, weights_of

Model = TypeVar("Model", bound=nn.Module)


def freeze(model: Model) -> Model:
    """A copy that needs no cluster, and gives what the model gives in `eval()`, for any id.

    It calls only PyTorch's operators, so `torch.export` and ONNX take it. It holds all the rows in
    this process, and no optimizer state. The model is left as it is.
    """
    _holders.tables_of(model)
    model = _unwrapped(model)
    memo: dict[int, Any] = {}
    tables: dict[Any, tuple[FrozenTable, nn.Parameter]] = {}
    with torch.inference_mode(False):
        for weight in weights_of(model):
            if _key(weight) not in tables:
                tables[_key(weight)] = _read(weight)
            memo[id(weight)] = tables[_key(weight)][1]
        changed = []
        for path, module in model.named_modules():
            if is_live(module) or _is_converted(module):
                changed.append(module)
            else:
                _check_has_rows(path, module, memo)
        # The copy's references to these modules all lead to their replacements.
        memo |= {id(module): new_frozen(type(module)) for module in changed}
        for module in changed:
            memo[id(module)].__setstate__(copy.deepcopy(module.__getstate__(), memo))
        frozen: Model = copy.deepcopy(model, memo)

    for module in filter(_is_converted, changed):
        twin, weight = memo[id(module)], module._parameters["weight"]
        twin.frozen = tables[_key(weight)][0]
        if isinstance(module, TableModule):
            twin.missing = module.missing or ("zeros" if module.weight.requires_grad else "init")
    for module in frozen.modules():
        _holders.detach(module)
    frozen.requires_grad_(False).eval()
    return frozen


def _unwrapped(model: Any) -> Any:
    if isinstance(model, nn.parallel.DistributedDataParallel):
        return _unwrapped(model.module)
    return _unwrapped(model._orig_mod) if "_orig_mod" in model._modules else model


def _is_converted(module: nn.Module) -> bool:
    is_embedding = isinstance(module, nn.Embedding | nn.EmbeddingBag)
    return is_embedding and isinstance(module._parameters.get("weight"), Weight)


def _key(weight: Any) -> Any:
    return weight.table, weight._binding.size, weight.dtype, weight.device


def _read(weight: Weight) -> tuple[FrozenTable, nn.Parameter]:
    """The rows, and the plain weight that ties and the model's own code will read.

    That has the rows from 0 to the table's size, unless they are many and not all written.
    """
    binding = weight._binding
    binding.write_edits()
    table = binding.cluster.sparse_table(binding.table.name)._exact()
    settings = {**table._settings, "init_key": table._native.init_key()}
    ids, rows = _contents.scan(table._native)
    size = binding.size or 0
    first, end = ids.searchsorted([0, size])
    if end - first == size:
        dense = rows[first:end]
    else:
        is_small = 4 * size * table.dim <= _contents.MOST_BYTES
        dense = table.pull(np.arange(size if is_small else 0))
    plain = torch.tensor(dense, dtype=weight.dtype, device=weight.device)
    # Lookups pool in float32, so they cannot share a weight that has been rounded.
    counted = len(plain) if weight.dtype is torch.float32 else 0
    frozen = FrozenTable(table.name, settings, ids, rows, counted).to(weight.device)
    return frozen, nn.Parameter(plain, requires_grad=False)


def _check_has_rows(path: str, module: nn.Module, memo: dict[int, Any]) -> None:
    for name, weight in module._parameters.items():
        if isinstance(weight, Weight) and not len(memo[id(weight)]):
            raise InvalidInputError(
                f"{path + '.' * bool(path) + name!r} would need all rows of table "
                f"{weight.table.name!r} in one tensor, but the table has no size or is too large. "
                "Look its rows up through an Embedding"
            )

"""The `state_dict` of any module that holds a table's weight."""

from __future__ import annotations

from typing import Any

import torch

from .._errors import InvalidInputError
from . import _aliases, _contents
from ._binding import Binding
from ._weight import Detached, Weight, weights_of


def attach(module: torch.nn.Module) -> None:
    """Repeats are harmless."""
    if _put_rows not in module._state_dict_hooks.values():
        module.register_state_dict_post_hook(_put_rows)  # type: ignore[no-untyped-call]
        module.register_load_state_dict_pre_hook(_take_rows)  # type: ignore[no-untyped-call]


def detach(module: torch.nn.Module) -> None:
    """For a module that no longer holds a table's weight."""
    for hooks in (module._state_dict_hooks, module._load_state_dict_pre_hooks):
        for key, hook in list(hooks.items()):
            if getattr(hook, "hook", hook) in (_put_rows, _take_rows):
                del hooks[key]


def _on_parameter(module: torch.nn.Module, name: str, parameter: Any) -> None:
    if isinstance(parameter, Weight):
        attach(module)


# This catches ties that are made after `convert`, such as `head.weight = embedding.weight`.
torch.nn.modules.module.register_module_parameter_registration_hook(_on_parameter)


def _own_weights(module: torch.nn.Module, prefix: str) -> list[tuple[str, Weight]]:
    return [
        (prefix + name, it) for name, it in module._parameters.items() if isinstance(it, Weight)
    ]


def _put_rows(module: torch.nn.Module, state: dict[str, Any], prefix: str, _: Any) -> None:
    for key, weight in _own_weights(module, prefix):
        # With `keep_vars`, the state holds the weight itself.
        if not isinstance(state.get(key), Detached):
            continue
        if _contents.is_left_out(weight._binding):
            del state[key]
            continue
        ids, rows = _contents.read_rows(weight._binding, "state_dict()")
        state[key] = _aliases.lend(weight, ids, rows)
        if ids is not None:
            state[key + "_ids"] = ids


def _take_rows(module: torch.nn.Module, state: dict[str, Any], prefix: str, *others: Any) -> None:
    errors: list[str] = others[-1]
    for key, weight in _own_weights(module, prefix):
        if key not in state and not _contents.is_left_out(weight._binding):
            continue
        ids, rows = state.pop(key + "_ids", None), state.get(key, weight)
        # PyTorch goes on to copy this into the weight, which then has nothing to do.
        state[key] = weight
        source = rows._weight if isinstance(rows, Detached) else rows
        try:
            if _aliases.is_alias(weight._binding, rows):
                weight._binding.write_edits()
                continue
            if isinstance(source, Weight):
                if source.table == weight.table:
                    continue
                ids, rows = _contents.read_rows(source._binding, "load_state_dict()")
            _contents.load_rows(weight._binding, ids, rows)
        except InvalidInputError as error:
            errors.append(f"{key}, which is table {weight.table.name!r}: {error}")


def tables_of(model: torch.nn.Module) -> list[Binding]:
    """Refuses what is not a model with tables."""
    if not isinstance(model, torch.nn.Module):
        raise InvalidInputError(f"pass the model itself, not {type(model).__name__}")
    if not (weights := weights_of(model)):
        raise InvalidInputError("the model has no tables; call this after convert()")
    return [weight._binding for weight in weights]


class leave_out_rows:
    """Leaves a model's tables out of its `state_dict()`, its optimizer's, and its deep copies.

    Loading a state without them then leaves the tables as they are, and a deep copy shares them.
    It lasts until the end of the `with` block if it is used in one, and otherwise for good.
    """

    def __init__(self, model: torch.nn.Module) -> None:
        self._before = {binding: binding.leaves_out_rows for binding in tables_of(model)}
        for binding in self._before:
            binding.leaves_out_rows = True

    def __enter__(self) -> None:
        pass

    def __exit__(self, *exception: object) -> None:
        for binding, before in self._before.items():
            binding.leaves_out_rows = before

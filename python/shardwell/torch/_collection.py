"""Several modules whose lookups share a round trip."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch.nn.modules import module as hooks

from .._errors import InvalidInputError
from . import _operator
from ._eager import eager
from ._lookup import look_up
from ._modules import Embedding, EmbeddingBag, TableModule


class _UnknownNameError(InvalidInputError, KeyError):
    __str__ = InvalidInputError.__str__


class EmbeddingCollection(torch.nn.ModuleDict):
    """A `ModuleDict` of embeddings and bags, which are looked up in one round trip to each server.

    It is called with a dict of some or all of its names. Each value is what that module takes:
    the ids, a tuple of its arguments, or a dict of them. It returns a dict with the same keys.
    """

    def __init__(self, modules: Mapping[str, Embedding | EmbeddingBag] | None = None) -> None:
        super().__init__()
        # A submodule cannot have such everyday column names as "type" and "user.id".
        self._escaped: dict[Any, str] = {}
        self.update(dict(modules or {}))

    def __setitem__(self, name: str, module: torch.nn.Module) -> None:
        if not isinstance(module, TableModule):
            raise InvalidInputError(f"{name!r} is not an Embedding or EmbeddingBag: {module!r}")
        is_plain = isinstance(name, str) and name[:1] not in ("", "%") and "." not in name
        if not is_plain or (name not in self._modules and hasattr(self, name)):
            self._escaped[name] = "%" + str(name).replace("%", "%25").replace(".", "%2E")
        self.add_module(self._escaped.get(name, name), module)

    def __getitem__(self, name: str) -> Embedding | EmbeddingBag:
        member: Any = self._modules.get(self._escaped.get(name, name))
        if member is None:
            raise _UnknownNameError(f"{name!r} is not among {list(self)}")
        return member  # type: ignore[no-any-return]

    def __delitem__(self, name: str) -> None:
        del self._modules[self._escaped.pop(name, name)]

    def __contains__(self, name: str) -> bool:
        return self._escaped.get(name, name) in self._modules

    def __iter__(self) -> Iterator[str]:
        return iter(self._by_name())

    def keys(self) -> Any:
        """The members' names."""
        return self._by_name().keys()

    def items(self) -> Any:
        """The members, with their names."""
        return self._by_name().items()

    def forward(self, inputs: Mapping[str, Any]) -> dict[str, torch.Tensor]:
        """Each named module's output."""
        if torch.compiler.is_compiling():
            return self._forward(inputs, _look_up_compiled)
        return self._forward_eagerly(inputs, _look_up)

    def _forward(self, inputs: Mapping[str, Any], look_up: Any) -> dict[str, torch.Tensor]:
        calls = self._calls(inputs)
        if _are_all_hooked():
            alone = list(calls)
        else:
            alone = [name for name, (module, _, _) in calls.items() if _is_special(module)]
        if not alone:
            return dict(zip(calls, look_up(list(calls.values())), strict=True))
        # A hook may change the ids, so a member that has one makes its own round trip.
        together = [name for name in calls if name not in alone]
        outputs = dict(zip(together, look_up([calls[name] for name in together]), strict=True))
        for name in alone:
            module, arguments, keywords = calls[name]
            outputs[name] = module(*arguments, **keywords)
        return {name: outputs[name] for name in calls}

    _forward_eagerly = eager(_forward)

    def _by_name(self) -> dict[Any, Any]:
        names = {escaped: name for name, escaped in self._escaped.items()}
        return {names.get(key, key): module for key, module in self._modules.items()}

    def _calls(self, inputs: Mapping[str, Any]) -> dict[str, Call]:
        if not hasattr(inputs, "items"):
            raise InvalidInputError(
                f"the collection takes a dict with keys among {list(self)}, "
                f"not a {type(inputs).__name__}"
            )
        return {name: call_of(self[name], value) for name, value in inputs.items()}


# A module, and its positional and keyword arguments.
Call = tuple[TableModule, Sequence[Any], Mapping[str, Any]]
_NO_KEYWORDS: Mapping[str, Any] = {}


def call_of(module: TableModule, value: Any) -> Call:
    """Tells a module's arguments from its ids. A DataLoader turns a tuple into a list."""
    if isinstance(value, torch.Tensor):
        return module, (value,), _NO_KEYWORDS
    if isinstance(value, Mapping):
        return module, (), value
    first = value[0] if isinstance(value, tuple | list) and value else None
    is_batch = isinstance(first, torch.Tensor | np.ndarray) and first.ndim > 0
    if isinstance(value, tuple):
        are_arguments = is_batch or isinstance(first, tuple | list | range)
    else:
        are_arguments = is_batch and isinstance(first, torch.Tensor)
    if not are_arguments:
        return module, (value,), _NO_KEYWORDS
    if isinstance(module, Embedding) and len(value) > 1 and not _are_clicks(module, value):
        raise InvalidInputError(
            f"a {type(value).__name__} of {len(value)} could be ids, or (ids, clicks). Join ids "
            'into one tensor with torch.stack, or write {"input": ids, "clicks": clicks}'
        )
    return module, value, _NO_KEYWORDS


def _are_clicks(module: Embedding, value: Sequence[Any]) -> bool:
    if len(value) > 2:
        return False
    clicks = value[1]
    if clicks is None:
        return True
    if isinstance(clicks, torch.Tensor) and (
        clicks.is_floating_point() or clicks.dtype is torch.bool
    ):
        return True
    return isinstance(value, tuple) and bool(module.table._settings["track_scores"])


def _are_all_hooked() -> bool:
    return bool(
        hooks._global_forward_hooks
        or hooks._global_forward_pre_hooks
        or hooks._global_backward_hooks
        or hooks._global_backward_pre_hooks
    )


def _is_special(module: TableModule) -> bool:
    """Whether calling it does more than the lookup."""
    return bool(
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        or (type(module) is not Embedding and type(module) is not EmbeddingBag)
        or "forward" in module.__dict__
    )


def _look_up(calls: list[Call]) -> list[torch.Tensor]:
    lookups = [module._lookup(*arguments, **keywords) for module, arguments, keywords in calls]
    return look_up(lookups) if lookups else []


def _look_up_compiled(calls: list[Call]) -> list[torch.Tensor]:
    pairs = [(it, it._arguments(*arguments, **keywords)) for it, arguments, keywords in calls]
    return _operator.look_up(pairs) if pairs else []

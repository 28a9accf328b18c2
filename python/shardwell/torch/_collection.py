"""Several modules whose lookups share a round trip."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch.nn.modules import module as hooks

from .. import _native
from .._errors import InvalidInputError
from . import _operator
from ._eager import eager
from ._lookup import look_up
from ._modules import Embedding, EmbeddingBag, TableModule
from ._plan import Plan, Plans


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
        self._plans = Plans()
        self.update(dict(modules or {}))

    def __setitem__(self, name: str, module: torch.nn.Module) -> None:
        if not isinstance(module, TableModule):
            raise InvalidInputError(f"{name!r} is not an Embedding or EmbeddingBag: {module!r}")
        is_plain = isinstance(name, str) and name[:1] not in ("", "%") and "." not in name
        if not is_plain or (name not in self._modules and hasattr(self, name)):
            self._escaped[name] = "%" + str(name).replace("%", "%25").replace(".", "%2E")
        self.add_module(self._escaped.get(name, name), module)
        self._plans.clear()

    def __getitem__(self, name: str) -> Embedding | EmbeddingBag:
        member: Any = self._modules.get(self._escaped.get(name, name))
        if member is None:
            raise _UnknownNameError(f"{name!r} is not among {list(self)}")
        return member  # type: ignore[no-any-return]

    def __delitem__(self, name: str) -> None:
        del self._modules[self._escaped.pop(name, name)]
        self._plans.clear()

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
            calls = self._calls(inputs)
            return dict(zip(calls, call_all(list(calls.values()), _look_up_compiled), strict=True))
        return self._forward(inputs)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__({**state, "_plans": Plans()})  # type: ignore[no-untyped-call]

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_plans": None}  # type: ignore[no-untyped-call]

    @eager
    def _forward(self, inputs: Mapping[str, Any]) -> dict[str, torch.Tensor]:
        if planned := self._planned(inputs):
            return dict(zip(inputs.keys(), planned[0].look_up(planned[1]), strict=True))
        calls = self._calls(inputs)
        return dict(zip(calls, call_all(list(calls.values()), look_up_all), strict=True))

    def _planned(self, inputs: Mapping[str, Any]) -> tuple[Plan, _native.Batch] | None:
        if (
            are_all_hooked()
            or not isinstance(inputs, Mapping)
            or not (names := tuple(inputs.keys()))
        ):
            return None
        plan = self._plans.get(names, self._modules.values(), self._modules)
        plan = plan or self._plans.make(names, [self[name] for name in names])
        batch = plan.native and plan.native.each(list(inputs.values()))
        return (plan, batch) if batch else None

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


def are_all_hooked() -> bool:
    return bool(
        hooks._global_forward_hooks
        or hooks._global_forward_pre_hooks
        or hooks._global_backward_hooks
        or hooks._global_backward_pre_hooks
    )


def call_all(
    calls: list[Call], together: Callable[[list[Call]], list[torch.Tensor]]
) -> list[torch.Tensor]:
    """Each call's output. A hook may change the ids, so a module that has one is called alone."""
    are_alone = [are_all_hooked() or module._is_special() for module, _, _ in calls]
    shared = iter(
        together([call for call, is_alone in zip(calls, are_alone, strict=True) if not is_alone])
    )
    pairs = zip(calls, are_alone, strict=True)
    return [
        it(*given, **named) if is_alone else next(shared) for (it, given, named), is_alone in pairs
    ]


def look_up_all(calls: list[Call], device: torch.device | None = None) -> list[torch.Tensor]:
    """The outputs are on `device`, or else each on that of its ids."""
    lookups = [module._lookup(*arguments, **keywords) for module, arguments, keywords in calls]
    if device is not None:
        lookups = [lookup._replace(device=device) for lookup in lookups]
    return look_up(lookups) if lookups else []


def _look_up_compiled(calls: list[Call]) -> list[torch.Tensor]:
    pairs = [(it, it._arguments(*arguments, **keywords)) for it, arguments, keywords in calls]
    return _operator.look_up(pairs) if pairs else []

"""Many features' bags, pooled side by side into one tensor."""

from __future__ import annotations

import abc
import functools
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch

from .. import _native
from .._errors import InvalidInputError
from . import _operator
from ._collection import Call, EmbeddingCollection, are_all_hooked, call_all, look_up_all
from ._eager import eager
from ._modules import EmbeddingBag, id_array
from ._packed import Packed, unpack
from ._plan import Plan, Plans


class Feature(NamedTuple):
    """Some columns of the output."""

    # In a `KeyedTensor`.
    name: str
    # In a `KeyedJaggedTensor`.
    key: str
    # In `embedding_bags`.
    member: str


# Python lets TorchRec's class be changed into this one only if their first bases are the same.
class EmbeddingBagCollection(abc.ABC, torch.nn.Module):
    """Pools each feature's bags, in one round trip to each server, and puts them side by side.

    Features may share a table or a module, and differ in width, pooling and optimizer. The modules
    are in `embedding_bags`, and `collection[feature]` gives one.
    """

    embedding_bags: Any

    def __init__(self, modules: Mapping[str, EmbeddingBag]) -> None:
        super().__init__()
        if not hasattr(modules, "items") or not len(modules):
            raise InvalidInputError("an EmbeddingBagCollection takes a dict of one or more bags")
        _checked(modules)
        self.embedding_bags = EmbeddingCollection(dict(modules.items()))
        self._start([Feature(name, name, name) for name in self.embedding_bags], None, None)

    def _start(self, features: list[Feature], is_weighted: bool | None, configs: Any) -> None:
        self._features = features
        self._names = [feature.name for feature in features]
        # `None` uses the weights of a `KeyedJaggedTensor` if it has any.
        self._is_weighted = is_weighted
        self._configs = configs
        self._plans = Plans()
        # The keys of the last `KeyedJaggedTensor`, and each feature's position among them.
        self._order: tuple[list[str], list[int]] = ([], [])

    def forward(
        self, values: Any = None, offsets: Any = None, weights: Any = None, *, features: Any = None
    ) -> Any:
        """A tensor of [batch, sum of dims], in the order of the features.

        `values` has the first feature's ids for every example, then the second's, and so on.
        `offsets` says where each of the features * batch bags begins, and then where the last
        ends. `weights` has a factor for each id, if every feature's mode is `"sum"`.

        Given TorchRec's `KeyedJaggedTensor`, first or as `features`, it gives a `KeyedTensor`.
        """
        values = features if values is None else values
        if offsets is not None or weights is not None or not hasattr(values, "keys"):
            return self._pool(self._pack(values, offsets, weights))
        from ._torchrec import pool_keyed

        return pool_keyed(self, values)

    def embedding_bag_configs(self) -> list[Any]:
        """TorchRec's description of each table, which its models ask for."""
        from ._torchrec import configs_of

        return configs_of(self) if self._configs is None else self._configs

    def reset_parameters(self) -> None:
        """Gives the tables their first values again, if it was converted from TorchRec's."""
        for config in self._configs or ():
            config.init_fn(self.embedding_bags[config.name].weight)

    def is_weighted(self) -> bool:
        """Whether it was converted from a weighted collection of TorchRec's."""
        return bool(self._is_weighted)

    @property
    def device(self) -> torch.device:
        """That of the first module's weight."""
        return self[self._names[0]].weight.device

    def __getitem__(self, feature: str) -> EmbeddingBag:
        members = {it.name: it.member for it in self._features}
        return self.embedding_bags[members.get(feature, feature)]  # type: ignore[no-any-return]

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)

    def keys(self) -> list[str]:
        """The features' names, in the order of their columns."""
        return list(self._names)

    def values(self) -> list[EmbeddingBag]:
        """Each feature's module."""
        return _checked({it.name: self.embedding_bags[it.member] for it in self._features})

    def items(self) -> list[tuple[str, EmbeddingBag]]:
        """Each feature's name and module."""
        return list(zip(self._names, self.values(), strict=True))

    def __getstate__(self) -> dict[str, Any]:
        # Plain tuples keep this file's names out of saved models.
        state = {"_plans": None, "_features": list(map(tuple, self._features))}
        return {**super().__getstate__(), **state}  # type: ignore[no-untyped-call]

    def __setstate__(self, state: dict[str, Any]) -> None:
        features = [Feature(*feature) for feature in state["_features"]]
        super().__setstate__({**state, "_plans": Plans(), "_features": features})  # type: ignore[no-untyped-call]

    def _pack(self, values: Any, offsets: Any = None, weights: Any = None) -> Packed:
        if offsets is None:
            raise InvalidInputError(
                "an EmbeddingBagCollection takes (values, offsets, weights=None), or a "
                f"KeyedJaggedTensor alone, but it got a {type(values).__name__} without offsets"
            )
        return Packed(values, offsets, weights, len(self._names), range(len(self._names)))

    def _pool(self, packed: Packed) -> torch.Tensor:
        if not torch.compiler.is_compiling():
            return self._pool_eagerly(packed)
        modules, weights = self.values(), packed.weights
        if (
            are_all_hooked()
            or any(module._is_special() or module.mode == "max" for module in modules)
            or (weights is not None and weights.requires_grad)
            or (packed.offsets.shape[0] - 1) % packed.keys
        ):
            return self._pool_eagerly(packed)
        pairs = zip(modules, packed.offsets_by_feature(packed.offsets), strict=True)
        calls = [(module, (packed.values, offsets, weights, None)) for module, offsets in pairs]
        return torch.cat(_operator.look_up(calls, are_packed=True), dim=1)

    @eager
    def _pool_eagerly(self, packed: Packed) -> torch.Tensor:
        if planned := self._planned(packed):
            return planned[0].look_up(planned[1])[0]
        values = packed.values
        device = values.device if isinstance(values, torch.Tensor) and not values.is_cpu else None
        calls = self._calls(packed, device)
        return torch.cat(call_all(calls, functools.partial(look_up_all, device=device)), dim=1)

    def _dims(self) -> list[int]:
        if torch.compiler.is_compiling():
            return [module.embedding_dim for module in self.values()]
        return self._plan().dims

    def _plan(self) -> Plan:
        members = self._modules["embedding_bags"]._modules  # type: ignore[union-attr]
        return self._plans.get(None, members.values(), members) or self._plans.make(
            None, self.values()
        )

    def _planned(self, packed: Packed) -> tuple[Plan, _native.Batch] | None:
        plan = self._plan()
        native = None if are_all_hooked() else plan.native
        batch = native and native.packed(packed[:3], packed.keys, packed.order)
        return (plan, batch) if batch else None

    def _calls(self, packed: Packed, device: torch.device | None = None) -> list[Call]:
        """The ids leave their device once for all, but a module that is called alone needs it."""
        ids = id_array(packed.values)
        bounds = packed.offsets_by_feature(packed.checked_offsets(ids).copy())
        calls: list[Call] = []
        for module, offsets in zip(self.values(), bounds, strict=True):
            is_alone = are_all_hooked() or module._is_special()
            values = torch.tensor(ids, device=device) if is_alone else ids
            calls.append((module, unpack(module, values, offsets, packed.weights), {}))
        return calls


def _checked(modules: Mapping[str, Any]) -> list[EmbeddingBag]:
    for name, module in modules.items():
        if not isinstance(module, EmbeddingBag):
            raise InvalidInputError(f"{name!r} is not a shardwell.torch.EmbeddingBag: {module!r}")
    return list(modules.values())

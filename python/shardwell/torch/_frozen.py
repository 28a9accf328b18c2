"""What `freeze` turns modules into. They need no cluster, and call only PyTorch's operators."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from .._errors import InvalidInputError
from ._bag_collection import EmbeddingBagCollection
from ._collection import EmbeddingCollection
from ._frozen_table import FrozenTable, id_tensor, is_recorded, pool
from ._modules import Embedding, EmbeddingBag, TableModule, id_array
from ._packed import Packed


class _FrozenModule(TableModule):
    frozen: FrozenTable

    __setattr__ = nn.Module.__setattr__
    __setstate__ = nn.Module.__setstate__

    @property
    def table(self) -> Any:
        """The frozen rows."""
        return self.frozen

    def _weight(self) -> Any:
        raise InvalidInputError("this module is frozen, and has no table on the servers")

    def _is_special(self) -> bool:
        return True

    def _rows(self, ids: Tensor) -> Tensor:
        rows: Tensor = self.frozen(ids, self.weight, self.missing, self.padding_idx)
        return rows


class FrozenEmbedding(_FrozenModule, Embedding):
    def forward(self, input: Any = None, clicks: Any = None, *, ids: Any = None) -> Tensor:
        """Each id's row."""
        return self._rows(id_tensor(self._arguments(input, ids=ids)[0])).to(self.weight.dtype)


class FrozenEmbeddingBag(_FrozenModule, EmbeddingBag):
    def forward(
        self,
        input: Any = None,
        offsets: Any = None,
        per_sample_weights: Any = None,
        clicks: Any = None,
        *,
        ids: Any = None,
    ) -> Tensor:
        """A row for each bag."""
        ids = id_tensor(self._arguments(input, ids=ids)[0])
        options = self.mode, self.padding_idx, self.include_last_offset
        pooled = pool(self._rows(ids), ids, offsets, per_sample_weights, *options)
        return pooled.to(self.weight.dtype)


class FrozenEmbeddingCollection(EmbeddingCollection):
    def forward(self, inputs: Mapping[str, Any]) -> dict[str, Tensor]:
        """Each named module's output."""
        calls = self._calls(inputs).items()
        return {name: module(*given, **named) for name, (module, given, named) in calls}


class FrozenEmbeddingBagCollection(EmbeddingBagCollection):
    def _dims(self) -> list[int]:
        return [module.embedding_dim for module in self.values()]

    def _pool(self, packed: Packed) -> Tensor:
        values, offsets = id_tensor(packed.values), id_tensor(packed.offsets, "offsets")
        weights = None if packed.weights is None else torch.as_tensor(packed.weights)
        if not is_recorded():
            packed.checked_offsets(id_array(values))
        batch, outputs = (offsets.shape[0] - 1) // packed.keys, []
        steps = torch.arange(batch + 1, device=offsets.device)
        for module, key in zip(self.values(), packed.order, strict=True):
            bounds = offsets[steps + key * batch]
            # A graph knows this feature's number of ids only when it runs.
            length: Any = (bounds[-1] - bounds[0]).item()
            torch._check(length >= 0)
            places = torch.arange(length, device=values.device) + bounds[0]
            own = (bounds if module.include_last_offset else bounds[:-1]) - bounds[0]
            outputs.append(
                module(values[places], own, None if weights is None else weights[places])
            )
        return torch.cat(outputs, dim=1)


class _Redirected(nn.Module):
    """For an embedding that kept its class, and hands its `weight` to `torch.nn.functional`."""

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        with _Redirection(self):
            return super().__call__(*arguments, **keywords)


class _Redirection(TorchFunctionMode):
    def __init__(self, module: Any) -> None:
        super().__init__()
        self._module = module

    def __torch_function__(
        self, function: Any, types: Any, arguments: Any = (), keywords: Any = None
    ) -> Any:
        keywords = keywords or {}
        if function is functional.embedding or function is functional.embedding_bag:
            call = inspect.signature(function).bind(*arguments, **keywords)
            call.apply_defaults()
            if call.arguments["weight"] is self._module.weight:
                return self._look_up(**call.arguments)
        return function(*arguments, **keywords)

    def _look_up(
        self, input: Any, weight: Tensor, max_norm: float | None, padding_idx: Any, **call: Any
    ) -> Tensor:
        ids = id_tensor(input)
        rows: Tensor = self._module.frozen(ids, weight, "init", None).to(weight.dtype)
        if max_norm is not None:
            norms = torch.linalg.vector_norm(rows, call["norm_type"], dim=-1, keepdim=True)
            rows = torch.where(norms > max_norm, rows * (max_norm / (norms + 1e-7)), rows)
        if "mode" not in call:
            return rows
        if padding_idx is not None and padding_idx < 0:
            padding_idx += self._module.num_embeddings
        options = call["mode"], padding_idx, call["include_last_offset"]
        return pool(rows, ids, call["offsets"], call["per_sample_weights"], *options)


_FROZEN: dict[type, type] = {
    Embedding: FrozenEmbedding,
    EmbeddingBag: FrozenEmbeddingBag,
    EmbeddingCollection: FrozenEmbeddingCollection,
    EmbeddingBagCollection: FrozenEmbeddingBagCollection,
}


def is_live(module: nn.Module) -> bool:
    """Whether it is one of the modules that talk to servers."""
    return isinstance(module, tuple(_FROZEN)) and not isinstance(module, tuple(_FROZEN.values()))


def new_frozen(kind: type) -> nn.Module:
    """A module without state, of the class that stands for `kind`."""
    module: nn.Module = object.__new__(_frozen_class(kind))
    return module


@functools.cache
def _frozen_class(kind: type) -> type:
    """A user's subclass keeps its methods, whose `super()` then reaches the frozen ones."""
    if kind in _FROZEN:
        return _FROZEN[kind]
    frozen = [it for live, it in _FROZEN.items() if issubclass(kind, live)]
    bases = (kind, *frozen) if frozen else (_Redirected, kind)

    def reduce(module: Any, protocol: Any) -> Any:
        return new_frozen, (kind,), module.__getstate__()

    return type(f"Frozen{kind.__name__}", bases, {"__reduce_ex__": reduce, "__module__": __name__})

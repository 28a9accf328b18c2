"""Modules that look ids up in tables."""

from __future__ import annotations

import abc
from typing import Any, TypeVar

import numpy as np
import torch

from .. import _checks
from .._arrays import Ids, Rows, as_clicks, as_id, as_ids
from .._checks import Missing
from .._cluster import Cluster
from .._errors import InvalidInputError
from .._job import Job
from .._sparse import SparseTable
from . import _operator
from ._binding import Binding
from ._eager import eager
from ._fetch import Request
from ._lookup import Bags, Lookup, Mode, look_up
from ._plan import Plans
from ._revision import note_change
from ._tracing import check_not_traced, raise_traced
from ._weight import Weight

Module = TypeVar("Module", bound="TableModule")


class _EqualToBase(abc.ABCMeta):
    """Has `type(module) == nn.Embedding` hold, as code that initializes a model often asks."""

    def __eq__(cls, other: object) -> bool:
        is_base = other is torch.nn.Embedding or other is torch.nn.EmbeddingBag
        return cls is other or (is_base and any(other is base for base in cls.__bases__))

    def __ne__(cls, other: object) -> bool:
        return not cls == other

    # Caches that are keyed by class must still tell the two apart.
    __hash__ = type.__hash__


class TableModule(torch.nn.Module, metaclass=_EqualToBase):
    """What `Embedding` and `EmbeddingBag` share."""

    padding_idx: int | None
    weight: torch.Tensor

    def _build(
        self, table: SparseTable, padding_idx: int | None, freeze: bool, missing: Missing | None
    ) -> None:
        # Not the constructor of `torch.nn`'s module, which would make the rows in this process.
        torch.nn.Module.__init__(self)
        if not isinstance(table, SparseTable):
            raise InvalidInputError(f"expected a table from sparse_table(), not {table!r}")
        if missing is not None:
            _checks.choice("missing", missing, Missing)
        self.weight = Weight.of(Binding.of(table), requires_grad=not freeze)
        self.padding_idx = None if padding_idx is None else as_id("padding_idx", padding_idx)
        vars(self).update(
            num_embeddings=self._weight()._binding.size,
            embedding_dim=table.dim,
            max_norm=None,
            norm_type=2.0,
            scale_grad_by_freq=False,
            sparse=False,
        )
        self._start(missing)

    def _start(self, missing: Missing | None) -> None:
        """Adds what `torch.nn`'s module lacks."""
        self.missing = missing
        self._plans = Plans()
        self._key = _operator.register(self)

    @classmethod
    def _from_pretrained(
        cls: type[Module], module: torch.nn.Module, cluster: Cluster | Job, options: Any
    ) -> Module:
        from ._convert import convert

        converted = convert(module, cluster, **options)
        assert isinstance(converted, cls)
        return converted

    @property
    def table(self) -> SparseTable:
        """The table that `weight` stands for."""
        weight = self._weight()
        weight._binding.write_edits()
        return weight.table

    @property
    def freeze(self) -> bool:
        """The opposite of `weight.requires_grad`."""
        return not self._weight().requires_grad

    @freeze.setter
    def freeze(self, freeze: bool) -> None:
        self._weight().requires_grad_(not freeze)

    def extra_repr(self) -> str:
        padding = "" if self.padding_idx is None else f", padding_idx={self.padding_idx}"
        return f"{self.table.name!r}, dim={self.table.dim}{padding}"

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "weight" and not isinstance(value, Weight):
            raise InvalidInputError(
                "the weight of this module is a table. Assign the tensor before convert(), or copy "
                'its rows with module.load_state_dict({"weight": tensor})'
            )
        super().__setattr__(name, value)
        note_change()

    def __delattr__(self, name: str) -> None:
        super().__delattr__(name)
        note_change()

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_plans": None, "_key": None}  # type: ignore[no-untyped-call]

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__({**state, "_plans": Plans()})  # type: ignore[no-untyped-call]
        self._key = _operator.register(self)

    def _weight(self) -> Weight:
        weight = self._parameters.get("weight")
        if not isinstance(weight, Weight):
            raise InvalidInputError(
                "a table's weight has been replaced by a tensor, as functional_call, DataParallel, "
                "pruning and parametrizations do. Leave the module out of that, or out of convert()"
            )
        return weight

    def _missing(self, weight: Weight) -> str:
        # Frozen rows are never written, so they must read the same in training and after it.
        return self.missing or ("init" if self.training or not weight.requires_grad else "zeros")

    def _request(self, ids: Ids, weight: Weight) -> Request:
        reads_padding = self.padding_idx is not None and isinstance(self, Embedding)
        table, missing = weight._binding.table, self._missing(weight)
        return Request(table, self.padding_idx, reads_padding, missing, ids.reshape(-1))

    def _prepare(
        self, input: Any, ids: Ids, shape: tuple[int, ...], clicks: Rows | None, bags: Bags | None
    ) -> Lookup:
        weight = self._weight()
        request = self._request(ids, weight)
        if weight._binding.aliases:
            weight._binding.write_edits(request.ids)
        device = input.device if isinstance(input, torch.Tensor) and not input.is_cpu else None
        return Lookup(weight, request, device, shape, clicks, bags)

    def _lookup(self, *arguments: Any, **keywords: Any) -> Lookup:
        raise NotImplementedError

    def _arguments(self, *arguments: Any, **keywords: Any) -> tuple[Any, Any, Any, Any]:
        """The ids, the offsets, the weights for each sample and the clicks of a call."""
        raise NotImplementedError

    def _is_special(self) -> bool:
        """Whether calling it does more than the lookup."""
        return bool(
            self._forward_hooks
            or self._forward_pre_hooks
            or self._backward_hooks
            or self._backward_pre_hooks
            or (type(self) is not Embedding and type(self) is not EmbeddingBag)
            or "forward" in self.__dict__
        )

    def _feature(self) -> Any:
        """What a plan needs to know of it."""
        weight, pooling = self._weight(), None
        if isinstance(self, EmbeddingBag):
            pooling = self.mode == "mean", bool(self.include_last_offset)
        table, missing = weight.table._native, self._missing(weight)
        return table, self.padding_idx, missing, weight.requires_grad, pooling

    @eager
    def _forward(self, *arguments: Any) -> torch.Tensor:
        """The last argument is the clicks."""
        if arguments[-1] is None:
            plan = self._plans.get(None, (self,)) or self._plans.make(None, (self,), False)
            given = arguments[0] if len(arguments) == 2 else arguments[:-1]
            if batch := plan.native and plan.native.each((given,)):
                return plan.look_up(batch)[0]
        return look_up([self._lookup(*arguments)])[0]


def _either(input: Any, ids: Any) -> Any:
    if (input is None) == (ids is None):
        raise TypeError("forward() takes the ids once: first, or as input= or ids=")
    return ids if input is None else input


def id_array(ids: Any) -> Ids:
    """`as_ids`, with a short cut for the usual tensor."""
    is_usual = type(ids) is torch.Tensor and ids.dtype is torch.int64 and ids.is_cpu
    if is_usual and ids.layout is torch.strided:
        try:
            return as_ids(ids.numpy())
        except RuntimeError:
            check_not_traced()
            raise
    if isinstance(ids, torch.fx.Proxy):
        raise_traced()
    check_not_traced()
    return as_ids(ids)


class Embedding(TableModule, torch.nn.Embedding):
    """`torch.nn.Embedding` over a table: any 64-bit id is valid, and there is no size to choose.

    The id `padding_idx` gets no gradient, and reads as zeros unless it is given a row. `freeze`
    turns `requires_grad` off. An id without a row reads as its initial value, but as zeros in
    `eval()` unless the module is frozen; `missing` can be `"init"`, `"zeros"` or `"error"`.
    """

    def __init__(
        self,
        table: SparseTable,
        padding_idx: int | None = None,
        freeze: bool = False,
        missing: Missing | None = None,
    ) -> None:
        self._build(table, padding_idx, freeze, missing)

    @classmethod
    def from_pretrained(  # type: ignore[override]
        cls,
        embeddings: torch.Tensor,
        cluster: Cluster | Job,
        freeze: bool = True,
        padding_idx: int | None = None,
        **options: Any,
    ) -> Embedding:
        """A module over a new table with these rows. The options are those of `convert`."""
        rows = _pretrained(embeddings)
        plain = torch.nn.Embedding.from_pretrained(rows, freeze, padding_idx)  # type: ignore[no-untyped-call]
        return cls._from_pretrained(plain, cluster, options)

    def forward(
        self, input: Any = None, clicks: torch.Tensor | None = None, *, ids: Any = None
    ) -> torch.Tensor:
        """Each id's row, on the ids' device. They come first, or as `input` or `ids`.

        `clicks`, for a table with `track_scores`, has the shape of the ids or their leading axes.
        """
        if torch.compiler.is_compiling():
            return _operator.look_up([(self, self._arguments(input, clicks, ids=ids))])[0]
        return self._forward(_either(input, ids), clicks)

    def _arguments(
        self, input: Any = None, clicks: Any = None, *, ids: Any = None
    ) -> tuple[Any, Any, Any, Any]:
        return _either(input, ids), None, None, clicks

    def _lookup(self, input: Any = None, clicks: Any = None, *, ids: Any = None) -> Lookup:
        input = _either(input, ids)
        array = id_array(input)
        each = None if clicks is None else as_clicks(clicks, array.shape)
        return self._prepare(input, array, array.shape, each, None)


class EmbeddingBag(TableModule, torch.nn.EmbeddingBag):
    """`torch.nn.EmbeddingBag` over a table, with the options of `Embedding`.

    `mode` is `"sum"`, `"mean"` or `"max"`. An empty bag gives zeros, and padding does not count.
    """

    mode: Mode

    def __init__(
        self,
        table: SparseTable,
        mode: Mode = "mean",
        padding_idx: int | None = None,
        freeze: bool = False,
        missing: Missing | None = None,
        *,
        include_last_offset: bool = False,
    ) -> None:
        self._build(table, padding_idx, freeze, missing)
        _checks.choice("mode", mode, Mode)
        self.mode = mode
        self.include_last_offset = include_last_offset

    @classmethod
    def from_pretrained(  # type: ignore[override]
        cls,
        embeddings: torch.Tensor,
        cluster: Cluster | Job,
        freeze: bool = True,
        *,
        mode: Mode = "mean",
        padding_idx: int | None = None,
        include_last_offset: bool = False,
        **options: Any,
    ) -> EmbeddingBag:
        """A module over a new table with these rows. The options are those of `convert`."""
        _checks.choice("mode", mode, Mode)
        plain = torch.nn.EmbeddingBag.from_pretrained(
            _pretrained(embeddings),
            freeze,
            mode=mode,
            padding_idx=padding_idx,
            include_last_offset=include_last_offset,
        )
        return cls._from_pretrained(plain, cluster, options)

    def forward(
        self,
        input: Any = None,
        offsets: torch.Tensor | None = None,
        per_sample_weights: torch.Tensor | None = None,
        clicks: torch.Tensor | None = None,
        *,
        ids: Any = None,
    ) -> torch.Tensor:
        """A row for each bag: for each row of 2-D ids, or from each offset into 1-D ids.

        `clicks`, for a table with `track_scores`, has a number for each bag.
        """
        arguments = self._arguments(input, offsets, per_sample_weights, clicks, ids=ids)
        if torch.compiler.is_compiling():
            return _operator.look_up([(self, arguments)])[0]
        return self._forward(*arguments)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, mode={self.mode!r}"

    def _arguments(
        self,
        input: Any = None,
        offsets: Any = None,
        per_sample_weights: Any = None,
        clicks: Any = None,
        *,
        ids: Any = None,
    ) -> tuple[Any, Any, Any, Any]:
        return _either(input, ids), offsets, per_sample_weights, clicks

    def _lookup(
        self,
        input: Any = None,
        offsets: Any = None,
        per_sample_weights: Any = None,
        clicks: Any = None,
        *,
        ids: Any = None,
    ) -> Lookup:
        input, weights = _either(input, ids), per_sample_weights
        array = id_array(input)
        if weights is not None:
            weights = torch.as_tensor(weights, dtype=torch.float32)
            if self.mode != "sum":
                raise InvalidInputError(f"per_sample_weights need mode 'sum', not {self.mode!r}")
            if weights.shape != array.shape:
                raise InvalidInputError(
                    f"per_sample_weights must have the ids' shape {array.shape}, "
                    f"not {tuple(weights.shape)}"
                )
            weights = weights.reshape(-1)
        bags = Bags(self._bounds(array, offsets), weights, self.mode)
        shape = (len(bags.offsets) - 1,)
        each = None if clicks is None else as_clicks(clicks, shape).repeat(np.diff(bags.offsets))
        return self._prepare(input, array, shape, each, bags)

    def _bounds(self, ids: Ids, offsets: torch.Tensor | None) -> Ids:
        if ids.ndim == 2 and offsets is None:
            return as_ids(np.arange(len(ids) + 1) * ids.shape[1])
        starts = None if offsets is None else as_ids(offsets, "offsets")
        if ids.ndim != 1 or starts is None or starts.ndim != 1:
            raise InvalidInputError("give 2-D ids and no offsets, or 1-D ids and 1-D offsets")
        bounds: Ids = starts.copy() if self.include_last_offset else np.append(starts, len(ids))
        ends = (bounds[0], bounds[-1]) if len(bounds) else None
        if ends != (0, len(ids)) or (bounds[1:] < bounds[:-1]).any():
            raise InvalidInputError(
                f"offsets must rise from 0 to {'' if self.include_last_offset else 'at most '}"
                f"the number of ids, {len(ids)}, but are {np.array2string(starts, threshold=20)}"
            )
        return bounds


def _pretrained(embeddings: Any) -> torch.Tensor:
    rows = torch.as_tensor(embeddings.clone() if isinstance(embeddings, Weight) else embeddings)
    if rows.ndim != 2 or not rows.is_floating_point():
        raise InvalidInputError(
            f"embeddings must be floats with two axes, not {rows.dtype} of {tuple(rows.shape)}"
        )
    return rows.detach()

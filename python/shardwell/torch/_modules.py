"""Modules that look ids up in tables."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from .. import _checks
from .._arrays import Ids, Rows, as_clicks, as_id, as_ids
from .._checks import Missing
from .._errors import InvalidInputError
from .._sparse import SparseTable
from ._eager import eager
from ._fetch import Fetched, Request, fetch
from ._gradients import Gradients, Seen
from ._spread import Bags, Mode, Source, spread


class Lookup(NamedTuple):
    """One checked call of a module."""

    module: TableModule
    request: Request
    # None for the CPU.
    device: torch.device | None
    shape: tuple[int, ...]
    clicks: Rows | None
    bags: Bags | None = None


class Prefetched(NamedTuple):
    """Rows that were pulled ahead, and the last step at which they are fresh enough."""

    request: Request
    fetched: Fetched
    last_step: int


class TableModule(torch.nn.Module):
    """What `Embedding` and `EmbeddingBag` share."""

    def __init__(
        self,
        table: SparseTable,
        padding_idx: int | None = None,
        freeze: bool = False,
        missing: Missing | None = None,
    ) -> None:
        super().__init__()
        if not isinstance(table, SparseTable):
            raise InvalidInputError(f"expected a table from sparse_table(), not {table!r}")
        if missing is not None:
            _checks.choice("missing", missing, Missing)
        self.table = table
        self.embedding_dim = table.dim
        self.padding_idx = None if padding_idx is None else as_id("padding_idx", padding_idx)
        self.freeze = freeze
        self.missing = missing
        self._gradients = Gradients(table)
        self._prefetched: Prefetched | None = None

    def extra_repr(self) -> str:
        return f"{self.table.name!r}, dim={self.embedding_dim}"

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_prefetched": None}  # type: ignore[no-untyped-call]

    def _request(self, ids: Ids) -> Request:
        missing = self.missing or ("init" if self.training else "zeros")
        return Request(self.table, self.padding_idx, missing, ids.reshape(-1))

    def _lookup(self, *arguments: Any, **keywords: Any) -> Lookup:
        raise NotImplementedError

    def _hold(self, prefetched: Prefetched | None) -> None:
        # A module's own `__setattr__` is slow.
        vars(self)["_prefetched"] = prefetched

    def _at_hand(self, request: Request) -> Fetched | None:
        ahead = self._prefetched
        if ahead and self._gradients.steps <= ahead.last_step and ahead.request.is_same(request):
            return ahead.fetched
        return None

    def _source(self, lookup: Lookup, fetched: Fetched) -> Source:
        distinct = fetched.distinct
        rows = torch.from_numpy(fetched.rows.reshape(-1, self.embedding_dim))
        if lookup.device is not None:
            rows = rows.to(lookup.device)
        if torch.is_grad_enabled() and not self.freeze:
            clicked = lookup.clicks is not None
            seen = Seen(distinct, (distinct.tallies(lookup.clicks), True) if clicked else None)
            rows.requires_grad_().register_post_accumulate_grad_hook(  # type: ignore[no-untyped-call]
                lambda leaf: self._gradients.add(seen, leaf)
            )
        return Source(fetched, rows, (*lookup.shape, self.embedding_dim), lookup.bags)


def _outputs(lookups: Sequence[Lookup]) -> list[torch.Tensor]:
    at_hand = [lookup.module._at_hand(lookup.request) for lookup in lookups]
    pairs = list(zip(lookups, at_hand, strict=True))
    pulled = iter(fetch([lookup.request for lookup, ahead in pairs if ahead is None]))
    return spread([lookup.module._source(lookup, ahead or next(pulled)) for lookup, ahead in pairs])


def _device(ids: object) -> torch.device | None:
    return ids.device if isinstance(ids, torch.Tensor) and not ids.is_cpu else None


def id_array(ids: Any) -> Ids:
    """`as_ids`, with a short cut for the usual tensor."""
    is_usual = type(ids) is torch.Tensor and ids.dtype is torch.int64 and ids.is_cpu
    return as_ids(ids.numpy() if is_usual and ids.layout is torch.strided else ids)


class Embedding(TableModule):
    """`torch.nn.Embedding` over a table: any 64-bit id is valid, and there is no size to choose.

    The id `padding_idx` reads as zeros and never gets a row. With `freeze`, rows get no gradients.
    An id without a row reads as its initial value in training and as zeros in `eval()`, unless
    `missing` is `"init"`, `"zeros"` or `"error"`. Only `Optimizer.step` writes.
    """

    @eager
    def forward(self, ids: torch.Tensor, clicks: torch.Tensor | None = None) -> torch.Tensor:
        """Each id's row, on the ids' device.

        `clicks`, for a table with `track_scores`, has the shape of the ids or their leading axes.
        """
        return _outputs([self._lookup(ids, clicks)])[0]

    def _lookup(self, ids: torch.Tensor, clicks: torch.Tensor | None = None) -> Lookup:
        array = id_array(ids)
        each = None if clicks is None else as_clicks(clicks, array.shape)
        return Lookup(self, self._request(array), _device(ids), array.shape, each)


class EmbeddingBag(TableModule):
    """`torch.nn.EmbeddingBag` over a table, with the options of `Embedding`.

    `mode` is `"sum"`, `"mean"` or `"max"`. An empty bag gives zeros, and padding does not count.
    """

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
        super().__init__(table, padding_idx, freeze, missing)
        _checks.choice("mode", mode, Mode)
        self.mode = mode
        self.include_last_offset = include_last_offset

    @eager
    def forward(
        self,
        ids: torch.Tensor,
        offsets: torch.Tensor | None = None,
        per_sample_weights: torch.Tensor | None = None,
        clicks: torch.Tensor | None = None,
    ) -> torch.Tensor:
        """A row for each bag: for each row of 2-D ids, or from each offset into 1-D ids.

        `clicks`, for a table with `track_scores`, has a number for each bag.
        """
        return _outputs([self._lookup(ids, offsets, per_sample_weights, clicks)])[0]

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, mode={self.mode!r}"

    def _lookup(
        self,
        ids: torch.Tensor,
        offsets: torch.Tensor | None = None,
        per_sample_weights: torch.Tensor | None = None,
        clicks: torch.Tensor | None = None,
    ) -> Lookup:
        array, weights = id_array(ids), per_sample_weights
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
        return Lookup(self, self._request(array), _device(ids), shape, each, bags)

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


class EmbeddingCollection(torch.nn.Module):
    """Several embeddings and bags, looked up in one round trip to each server.

    It is called with a dict of some or all of its names. Each value is what that module takes:
    the ids, a tuple of its arguments, or a dict of them. It returns a dict with the same keys.
    """

    def __init__(self, modules: Mapping[str, Embedding | EmbeddingBag]) -> None:
        super().__init__()
        for name, module in modules.items():
            if not isinstance(module, TableModule):
                raise InvalidInputError(f"{name!r} is not an Embedding or EmbeddingBag: {module!r}")
        # Not a ModuleDict, which refuses such everyday column names as "type" and "user.id".
        self._positions = {name: str(position) for position, name in enumerate(modules)}
        self._members = torch.nn.ModuleList(modules.values())

    def __getitem__(self, name: str) -> Embedding | EmbeddingBag:
        if name not in self._positions:
            raise InvalidInputError(f"{name!r} is not among {list(self._positions)}")
        members: Any = self._modules["_members"]
        member: Embedding | EmbeddingBag = members._modules[self._positions[name]]
        return member

    @eager
    def forward(self, inputs: Mapping[str, Any]) -> dict[str, torch.Tensor]:
        """Each named module's output."""
        lookups = [lookup_of(module, value) for module, value in self._pair(inputs)]
        return dict(zip(inputs, _outputs(lookups), strict=True))

    def _pair(self, inputs: Mapping[str, Any]) -> list[tuple[TableModule, Any]]:
        if not hasattr(inputs, "items"):
            raise InvalidInputError(
                f"the collection takes a dict with keys among {list(self._positions)}, "
                f"not a {type(inputs).__name__}"
            )
        return [(self[name], value) for name, value in inputs.items()]


def lookup_of(module: TableModule, value: Any) -> Lookup:
    if isinstance(value, torch.Tensor):
        return module._lookup(value)
    if isinstance(value, Mapping):
        return module._lookup(**value)
    return module._lookup(*arguments_of(value))


def arguments_of(value: Any) -> Sequence[Any]:
    """A module's positional arguments. A DataLoader turns a tuple of tensors into a list."""
    listed = isinstance(value, list) and value and isinstance(value[0], torch.Tensor)
    return value if listed or isinstance(value, tuple) else (value,)

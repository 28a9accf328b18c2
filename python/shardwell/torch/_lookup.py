"""From one row per distinct id to modules' outputs, and back for the gradient."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import torch
from torch.nn import functional

from .. import _native
from .._arrays import Ids, Rows
from ._fetch import Fetched, Request, fetch
from ._gradients import Part, flat
from ._tracing import check_not_traced
from ._weight import Weight

Mode = Literal["sum", "mean", "max"]


class Bags(NamedTuple):
    """Bag `i` holds the ids from `offsets[i]` to `offsets[i + 1]`."""

    offsets: Ids
    weights: torch.Tensor | None
    mode: Mode


class Lookup(NamedTuple):
    """One checked call of a module."""

    weight: Weight
    request: Request
    # None for the CPU.
    device: torch.device | None
    # Of the output, without the dim.
    shape: tuple[int, ...]
    clicks: Rows | None = None
    bags: Bags | None = None
    # Its rows, if they were pulled ahead.
    ahead: Fetched | None = None


class Trace(NamedTuple):
    """What a lookup's gradient needs."""

    weight: Weight
    distinct: _native.Distinct
    dim: int
    bags: tuple[Ids, Rows | None, bool] | None
    tallies: tuple[Rows, bool] | None
    # The output has a row for each id or bag. Otherwise it is the distinct rows themselves.
    is_spread: bool


def look_up(lookups: Sequence[Lookup]) -> list[torch.Tensor]:
    """Each one's output."""
    check_not_traced()
    fetched = fetch_all(lookups)
    are_spread = [has_kernel(lookup) for lookup in lookups]
    outputs = list(_Lookup.apply(lookups, fetched, are_spread, *[it.weight for it in lookups]))
    for at, lookup in enumerate(lookups):
        if not are_spread[at]:
            outputs[at] = _spread_with_torch(lookup, fetched[at], outputs[at])
        if lookup.weight._dtype is not torch.float32:
            outputs[at] = outputs[at].to(lookup.weight._dtype)
    return outputs


def fetch_all(lookups: Sequence[Lookup]) -> list[Fetched]:
    pulled = iter(fetch([lookup.request for lookup in lookups if lookup.ahead is None]))
    return [lookup.ahead or next(pulled) for lookup in lookups]


def has_kernel(lookup: Lookup) -> bool:
    bags = lookup.bags
    learned_weights = bags and bags.weights is not None and bags.weights.requires_grad
    return lookup.device is None and not learned_weights and not (bags and bags.mode == "max")


def _spread_with_torch(lookup: Lookup, fetched: Fetched, rows: torch.Tensor) -> torch.Tensor:
    """It works on any device, so that only the distinct rows cross the bus."""
    positions = torch.from_numpy(fetched.distinct.positions()).to(rows.device)
    padded, padding, bags = functional.pad(rows, (0, 0, 0, 1)), len(rows), lookup.bags
    if bags is None:
        if fetched.padding_row is not None:
            padded[padding] = torch.from_numpy(fetched.padding_row)
        return functional.embedding(positions.view(lookup.shape), padded, padding_idx=padding)
    return functional.embedding_bag(
        positions,
        padded,
        torch.from_numpy(bags.offsets).to(rows.device),
        mode=bags.mode,
        per_sample_weights=None if bags.weights is None else bags.weights.to(rows.device),
        include_last_offset=True,
        padding_idx=padding,
    )


def forward(
    lookups: Sequence[Lookup], fetched: Sequence[Fetched], are_spread: Sequence[bool]
) -> tuple[list[torch.Tensor], list[Trace]]:
    """Uses Shardwell's own kernels, which reuse their buffers and need no sort for the gradient."""
    traces, works = [], []
    for lookup, (distinct, rows, _), is_spread in zip(lookups, fetched, are_spread, strict=True):
        dim, bags = lookup.request.table.dim, None
        if is_spread and lookup.bags is not None:
            offsets, weights, mode = lookup.bags
            bags = (offsets, None if weights is None else flat(weights).copy(), mode == "mean")
        tallies = None if lookup.clicks is None else (distinct.tallies(lookup.clicks), True)
        traces.append(Trace(lookup.weight, distinct, dim, bags, tallies, is_spread))
        if is_spread:
            works.append((distinct, dim, rows, bags))
    made, outputs = iter(_native.spread(works)), []
    for lookup, (_, rows, padding_row), trace in zip(lookups, fetched, traces, strict=True):
        if not trace.is_spread:
            outputs.append(torch.from_numpy(rows.reshape(-1, trace.dim)).to(lookup.device))
            continue
        rows = next(made).reshape(*lookup.shape, trace.dim)
        if padding_row is not None:
            rows.reshape(-1, trace.dim)[lookup.request.ids == lookup.request.padding] = padding_row
        outputs.append(torch.from_numpy(rows))
    return outputs, traces


def backward(traces: Sequence[Trace], gradients: Sequence[torch.Tensor | None]) -> None:
    """Leaves each lookup's gradient with its weight, which takes it if autograd accumulates."""
    live = [(it, grad) for it, grad in zip(traces, gradients, strict=True) if grad is not None]
    works = [(it.distinct, it.dim, flat(grad), it.bags) for it, grad in live if it.is_spread]
    made = iter(_native.collect(works))
    backward_pass = torch._C._current_graph_task_id()
    for trace, gradient in live:
        if trace.is_spread:
            values = torch.from_numpy(next(made).reshape(-1, trace.dim))
        else:
            values = gradient.clone(memory_format=torch.contiguous_format)
        trace.weight._arrived.append((backward_pass, Part(trace.distinct, values, trace.tallies)))


class _Lookup(torch.autograd.Function):
    """All of a call's lookups are one node, which costs little more than one of them."""

    @staticmethod
    def forward(
        ctx: Any, lookups: Any, fetched: Any, are_spread: Any, *_: Weight
    ) -> tuple[torch.Tensor, ...]:
        outputs, ctx.traces = forward(lookups, fetched, are_spread)
        # An output that the loss does not use must not count as a gradient of zeros.
        ctx.set_materialize_grads(False)
        pairs = zip(outputs, ctx.needs_input_grad[3:], strict=True)
        ctx.mark_non_differentiable(*[output for output, learns in pairs if not learns])
        return tuple(outputs)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, *gradients: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        backward(ctx.traces, gradients)
        pairs = zip(ctx.traces, gradients, strict=True)
        return None, None, None, *[None if it is None else of.weight._nothing for of, it in pairs]

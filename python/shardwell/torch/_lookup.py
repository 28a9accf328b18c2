"""From one row per distinct id to modules' outputs, and back for the gradient."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from itertools import compress
from typing import Any, Literal, NamedTuple

import torch
from torch.nn import functional

from .. import _native
from .._arrays import Ids, Rows
from ._device import to_device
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


class Trace(NamedTuple):
    """What the gradients of one call's lookups need."""

    # Each one's weight, its distinct ids, and its tallies if it had clicks.
    lookups: list[tuple[Weight, _native.Distinct, tuple[Rows, bool] | None]]
    # Whether each one's output has a row for each id or bag, or else is the distinct rows.
    are_spread: Sequence[bool]
    # Of those that are spread.
    native: _native.Trace


def look_up(lookups: Sequence[Lookup]) -> list[torch.Tensor]:
    """Each one's output."""
    check_not_traced()
    fetched = fetch([lookup.request for lookup in lookups])
    are_spread = [has_kernel(lookup) for lookup in lookups]
    moved = {} if all(are_spread) else _move(lookups, fetched, are_spread)
    weights = [lookup.weight for lookup in lookups]
    outputs = list(_Lookup.apply(lookups, fetched, moved, *weights))
    for at, (_, *indices) in moved.items():
        outputs[at] = _spread_with_torch(lookups[at], fetched[at], outputs[at], *indices)
    return [
        it if of._dtype is torch.float32 else it.to(of._dtype)
        for it, of in zip(outputs, weights, strict=True)
    ]


def has_kernel(lookup: Lookup) -> bool:
    bags = lookup.bags
    learned_weights = bags and bags.weights is not None and bags.weights.requires_grad
    return lookup.device is None and not learned_weights and not (bags and bags.mode == "max")


def _move(
    lookups: Sequence[Lookup], fetched: Sequence[Fetched], are_spread: Sequence[bool]
) -> dict[int, list[torch.Tensor]]:
    """For each lookup that PyTorch is to spread: its rows, positions and offsets, on its device."""
    arrays: dict[torch.device | None, dict[int, list[Any]]] = {}
    for at, (lookup, (distinct, rows, _)) in enumerate(zip(lookups, fetched, strict=True)):
        if not are_spread[at]:
            its = [rows.reshape(-1, lookup.request.table.dim), distinct.positions()]
            arrays.setdefault(lookup.device, {})[at] = its + (
                [lookup.bags.offsets] if lookup.bags else []
            )
    moved: dict[int, list[torch.Tensor]] = {}
    for device, theirs in arrays.items():
        tensors = iter(to_device([array for its in theirs.values() for array in its], device))
        moved |= {at: [next(tensors) for _ in its] for at, its in theirs.items()}
    return moved


def _spread_with_torch(
    lookup: Lookup,
    fetched: Fetched,
    rows: torch.Tensor,
    positions: torch.Tensor,
    offsets: torch.Tensor | None = None,
) -> torch.Tensor:
    """It works on any device, so that only the distinct rows cross the bus."""
    padding, bags = None, lookup.bags
    if lookup.request.padding is not None or not len(rows):
        padding, rows = len(rows), functional.pad(rows, (0, 0, 0, 1))
    if bags is None:
        if fetched.padding_row is not None:
            rows[padding] = torch.from_numpy(fetched.padding_row)
        return functional.embedding(positions.view(lookup.shape), rows, padding_idx=padding)
    return functional.embedding_bag(
        positions,
        rows,
        offsets,
        mode=bags.mode,
        per_sample_weights=None if bags.weights is None else bags.weights.to(rows.device),
        include_last_offset=True,
        padding_idx=padding,
    )


def forward(
    lookups: Sequence[Lookup], fetched: Sequence[Fetched], moved: Mapping[int, list[torch.Tensor]]
) -> tuple[list[torch.Tensor], Trace]:
    """Uses Shardwell's own kernels, which reuse their buffers and need no sort for the gradient.

    The output of a lookup that has been `moved` is its distinct rows.
    """
    traced, works = [], []
    for at, (lookup, (distinct, rows, _)) in enumerate(zip(lookups, fetched, strict=True)):
        tallies = None if lookup.clicks is None else (distinct.tallies(lookup.clicks), True)
        traced.append((lookup.weight, distinct, tallies))
        if at not in moved:
            bags = None
            if lookup.bags is not None:
                offsets, weights, mode = lookup.bags
                bags = (offsets, None if weights is None else flat(weights), mode == "mean")
            works.append((distinct, lookup.request.table.dim, rows, bags))
    native, arrays = _native.pool(lookups[0].request.table._native, works)
    made, outputs = iter(arrays), []
    for at, (lookup, (_, _, padding_row)) in enumerate(zip(lookups, fetched, strict=True)):
        if at in moved:
            outputs.append(moved[at][0].detach())
            continue
        rows = next(made).reshape(*lookup.shape, lookup.request.table.dim)
        if padding_row is not None:
            rows.reshape(-1, len(padding_row))[lookup.request.ids == lookup.request.padding] = (
                padding_row
            )
        outputs.append(torch.from_numpy(rows))
    return outputs, Trace(traced, [at not in moved for at in range(len(lookups))], native)


def backward(trace: Trace, gradients: Sequence[torch.Tensor | None]) -> None:
    """Leaves each lookup's gradient with its weight, which takes it if autograd accumulates."""
    sums = iter(trace.native.sums(list(compress(gradients, trace.are_spread))))
    backward_pass = torch._C._current_graph_task_id()
    each = zip(trace.lookups, trace.are_spread, gradients, strict=True)
    for (weight, distinct, tallies), is_spread, gradient in each:
        summed = next(sums) if is_spread else None
        if gradient is None:
            continue
        if summed is not None:
            values = torch.from_numpy(summed[1].reshape(-1, gradient.shape[-1]))
        else:
            values = gradient.clone(memory_format=torch.contiguous_format)
        weight._arrived.append((backward_pass, Part(distinct, values, tallies)))


class _Lookup(torch.autograd.Function):
    """All of a call's lookups are one node, which costs little more than one of them."""

    @staticmethod
    def forward(
        ctx: Any, lookups: Any, fetched: Any, moved: Any, *_: Weight
    ) -> tuple[torch.Tensor, ...]:
        outputs, ctx.trace = forward(lookups, fetched, moved)
        # An output that the loss does not use must not count as a gradient of zeros.
        ctx.set_materialize_grads(False)
        pairs = zip(outputs, ctx.needs_input_grad[3:], strict=True)
        ctx.mark_non_differentiable(*[output for output, learns in pairs if not learns])
        return tuple(outputs)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, *gradients: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        backward(ctx.trace, gradients)
        pairs = zip(ctx.trace.lookups, gradients, strict=True)
        return None, None, None, *[None if it is None else of[0]._nothing for of, it in pairs]

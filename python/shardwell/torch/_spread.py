"""From one row per distinct id to a module's output, and back for the gradient."""

from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch.nn import functional

from .. import _native
from .._arrays import Ids, Rows
from ._gradients import flat

Mode = Literal["sum", "mean", "max"]


@dataclass(frozen=True, eq=False)
class Bags:
    """Bag `i` holds the ids from `offsets[i]` to `offsets[i + 1]`."""

    offsets: Ids
    weights: torch.Tensor | None
    mode: Mode


def spread(
    rows: torch.Tensor, distinct: _native.Distinct, shape: tuple[int, ...], bags: Bags | None
) -> torch.Tensor:
    """An output of `shape + (dim,)`, with a row for each id or bag."""
    weights = bags.weights if bags else None
    learned_weights = weights is not None and weights.requires_grad
    if not rows.is_cpu or learned_weights or (bags and bags.mode == "max"):
        return spread_with_torch(rows, distinct, shape, bags)
    native_bags = None
    if bags:
        factors = None if weights is None else flat(weights).copy()
        native_bags = (bags.offsets, factors, bags.mode == "mean")
    output: torch.Tensor = _Spread.apply(rows, distinct, shape, native_bags)
    return output


def spread_with_torch(
    rows: torch.Tensor, distinct: _native.Distinct, shape: tuple[int, ...], bags: Bags | None
) -> torch.Tensor:
    """The same on any device, so that only the distinct rows cross the bus."""
    positions = torch.from_numpy(distinct.positions()).to(rows.device)
    padded, padding = functional.pad(rows, (0, 0, 0, 1)), len(rows)
    if bags is None:
        return functional.embedding(positions.view(shape), padded, padding_idx=padding)
    return functional.embedding_bag(
        positions,
        padded,
        torch.from_numpy(bags.offsets).to(rows.device),
        mode=bags.mode,
        per_sample_weights=None if bags.weights is None else bags.weights.to(rows.device),
        include_last_offset=True,
        padding_idx=padding,
    )


class _Spread(torch.autograd.Function):
    """Shardwell's own kernels, which reuse their buffers and need no sort for the gradient."""

    @staticmethod
    def forward(
        ctx: Any,
        rows: torch.Tensor,
        distinct: _native.Distinct,
        shape: tuple[int, ...],
        bags: tuple[Ids, Rows | None, bool] | None,
    ) -> torch.Tensor:
        ctx.distinct, ctx.bags, dim = distinct, bags, rows.shape[1]
        return torch.from_numpy(distinct.spread(dim, flat(rows), bags).reshape(*shape, dim))

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None, None, None]:
        dim = gradient.shape[-1]
        sums = ctx.distinct.collect(dim, flat(gradient), ctx.bags)
        return torch.from_numpy(sums.reshape(-1, dim)), None, None, None

"""From one row per distinct id to modules' outputs, and back for the gradient."""

from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import torch
from torch.nn import functional

from .. import _native
from .._arrays import Ids, Rows
from ._fetch import Fetched
from ._gradients import flat

Mode = Literal["sum", "mean", "max"]


class Bags(NamedTuple):
    """Bag `i` holds the ids from `offsets[i]` to `offsets[i + 1]`."""

    offsets: Ids
    weights: torch.Tensor | None
    mode: Mode


class Source(NamedTuple):
    """What an output is made of. It has a row for each id or bag."""

    fetched: Fetched
    # The fetched rows, on the output's device.
    leaf: torch.Tensor
    # With the dim.
    shape: tuple[int, ...]
    bags: Bags | None


def spread(sources: Sequence[Source]) -> list[torch.Tensor]:
    """Each one's output."""
    are_ours = [has_kernel(source) for source in sources]
    ours = [source for source, is_ours in zip(sources, are_ours, strict=True) if is_ours]
    outputs = iter(_Spread.apply(ours, *(source.leaf for source in ours)) if ours else ())
    return [
        next(outputs) if is_ours else _spread_with_torch(source)
        for source, is_ours in zip(sources, are_ours, strict=True)
    ]


def has_kernel(source: Source) -> bool:
    bags = source.bags
    learned_weights = bags and bags.weights is not None and bags.weights.requires_grad
    return source.leaf.is_cpu and not learned_weights and not (bags and bags.mode == "max")


def _spread_with_torch(source: Source) -> torch.Tensor:
    """It works on any device, so that only the distinct rows cross the bus."""
    fetched, rows, shape, bags = source
    positions = torch.from_numpy(fetched.distinct.positions()).to(rows.device)
    padded, padding = functional.pad(rows, (0, 0, 0, 1)), len(rows)
    if bags is None:
        return functional.embedding(positions.view(shape[:-1]), padded, padding_idx=padding)
    return functional.embedding_bag(
        positions,
        padded,
        torch.from_numpy(bags.offsets).to(rows.device),
        mode=bags.mode,
        per_sample_weights=None if bags.weights is None else bags.weights.to(rows.device),
        include_last_offset=True,
        padding_idx=padding,
    )


def _native_bags(bags: Bags | None) -> tuple[Ids, Rows | None, bool] | None:
    if bags is None:
        return None
    return (
        bags.offsets,
        None if bags.weights is None else flat(bags.weights).copy(),
        bags.mode == "mean",
    )


class _Spread(torch.autograd.Function):
    """Shardwell's own kernels, which reuse their buffers and need no sort for the gradient.

    All of a call's lookups are one node, which costs little more than one of them.
    """

    @staticmethod
    def forward(ctx: Any, sources: Sequence[Source], *_: torch.Tensor) -> tuple[torch.Tensor, ...]:
        works = [
            (fetched.distinct, shape[-1], fetched.rows, _native_bags(bags))
            for fetched, _, shape, bags in sources
        ]
        ctx.lookups = [(distinct, dim, bags) for distinct, dim, _, bags in works]
        made = zip(_native.spread(works), sources, strict=True)
        outputs = tuple(torch.from_numpy(rows.reshape(source.shape)) for rows, source in made)
        # An output that the loss does not use must not count as a gradient of zeros.
        ctx.set_materialize_grads(False)
        pairs = zip(outputs, ctx.needs_input_grad[1:], strict=True)
        ctx.mark_non_differentiable(*(output for output, learns in pairs if not learns))
        return outputs

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, *gradients: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        works = [
            (distinct, dim, flat(gradient), bags)
            for (distinct, dim, bags), gradient in zip(ctx.lookups, gradients, strict=True)
            if gradient is not None
        ]
        made = zip(_native.collect(works), works, strict=True)
        sums = (torch.from_numpy(rows.reshape(-1, work[1])) for rows, work in made)
        return None, *(None if gradient is None else next(sums) for gradient in gradients)

"""The lookup as a custom operator, which `torch.compile` keeps inside its graph."""

import itertools
import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from . import _lookup
from ._fetch import fetch
from ._lookup import Trace
from ._packed import unpack
from ._tracing import raise_traced

# An operator takes only tensors, so it finds modules and their traces here, by number.
_modules: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
_traces: dict[int, Trace] = {}
_numbers = itertools.count()


def register(module: torch.nn.Module) -> Tensor:
    """The module's key. As a tensor it is an input, so like modules share their compiled code."""
    number = next(_numbers)
    _modules[number] = module
    with torch.inference_mode(False):
        return torch.tensor(number, device="cpu")


@torch.library.custom_op("shardwell::lookup", mutates_args=())
def _forward(
    weights: list[Tensor],
    keys: list[Tensor],
    ids: list[Tensor],
    offsets: list[Tensor | None],
    factors: list[Tensor | None],
    clicks: list[Tensor | None],
    bags: list[int],
    are_packed: bool,
) -> list[Tensor]:
    """Each lookup's output on the CPU, and then a ticket for the gradient.

    A lookup whose count of `bags` is negative gives a row for each id. If they `are_packed`,
    each has the ids of all, and its offsets include the last.
    """
    lookups = []
    for at, key in enumerate(keys):
        module = _modules[int(key)]
        more = {"offsets": offsets[at], "per_sample_weights": factors[at], "clicks": clicks[at]}
        given = ids[at]
        if are_packed:
            given, more["offsets"], more["per_sample_weights"] = unpack(
                module, given, offsets[at], factors[at]
            )
        lookup = module._lookup(given, **{k: v for k, v in more.items() if v is not None})
        if bags[at] < 0:
            lookup = lookup._replace(bags=None, shape=tuple(ids[at].shape))
        lookups.append(lookup)
    outputs, trace = _lookup.forward(lookups, fetch([it.request for it in lookups]), {})
    ticket = np.array([next(_numbers)], np.int64)
    _traces[int(ticket[0])] = trace
    # The tensor keeps the array for as long as a backward pass can come.
    weakref.finalize(ticket, _traces.pop, int(ticket[0]))
    return [*outputs, torch.from_numpy(ticket)]


@_forward.register_fake
def _(
    weights: Any, keys: Any, ids: Any, offsets: Any, factors: Any, clicks: Any, bags: Any, _: Any
) -> list[Tensor]:
    outputs = [
        torch.empty(
            *(its_ids.shape if count < 0 else (count,)),
            weight.shape[1],
            dtype=torch.float32,
            device="cpu",
        )
        for weight, its_ids, count in zip(weights, ids, bags, strict=True)
    ]
    return [*outputs, torch.empty(1, dtype=torch.int64, device="cpu")]


@torch.library.custom_op("shardwell::lookup_backward", mutates_args=())
def _backward(ticket: Tensor, gradients: list[Tensor | None]) -> Tensor:
    """Gives an empty tensor, from which the weights' gradients are made."""
    _lookup.backward(_traces[int(ticket)], gradients)
    return torch.empty(0, dtype=torch.float32, device="cpu")


@_backward.register_fake
def _(ticket: Any, gradients: Any) -> Tensor:
    return torch.empty(0, dtype=torch.float32, device="cpu")


def _remember(ctx: Any, inputs: Any, output: list[Tensor]) -> None:
    ctx.save_for_backward(output[-1])
    ctx.weights = [(it.shape, it.dtype, it.device, it.requires_grad) for it in inputs[0]]
    ctx.set_materialize_grads(False)
    frozen = [it for it, (*_, learns) in zip(output, ctx.weights, strict=False) if not learns]
    ctx.mark_non_differentiable(*frozen)


def _differentiate(ctx: Any, gradients: list[Tensor | None]) -> tuple[Any, ...]:
    pairs = zip(gradients, ctx.weights, strict=False)
    gradients = [gradient if learns else None for gradient, (*_, learns) in pairs]
    nothing = _backward(ctx.saved_tensors[0], gradients)
    of_weights = [
        None if gradient is None else nothing.view(shape).to(device, dtype)
        for gradient, (shape, dtype, device, _) in zip(gradients, ctx.weights, strict=True)
    ]
    # PyTorch expects the structure of the inputs, in which only lists of tensors are lists.
    others = [[None] * len(it) if isinstance(it, list) else None for it in ctx.needs_input_grad[1:]]
    return of_weights, *others


_forward.register_autograd(_differentiate, setup_context=_remember)
# A weight is a negated view (see `_bypasses`), which PyTorch would otherwise copy for each call.
_library = torch.library.Library("shardwell", "FRAGMENT")  # type: ignore[no-untyped-call]
_library.impl("lookup", torch.library.fallthrough_kernel, "Negative")  # type: ignore[no-untyped-call]
# Its effect is on the weights, which the compiler cannot see.
torch.fx.node.has_side_effect(torch.ops.shardwell.lookup_backward.default)


def look_up(
    calls: Sequence[tuple[Any, tuple[Any, Any, Any, Any]]], are_packed: bool = False
) -> list[Tensor]:
    """The outputs of modules, each with its ids, offsets, weights for each sample and clicks."""
    if torch.compiler.is_exporting():
        raise_traced()
    modules = [module for module, _ in calls]
    ids, offsets, factors, clicks = (
        [None if it[at] is None else torch.as_tensor(it[at]) for _, it in calls] for at in range(4)
    )
    if are_packed:
        bags = [it.shape[0] - 1 for it in offsets]  # type: ignore[union-attr]
    else:
        bags = [_count_bags(*it) for it in zip(modules, ids, offsets, factors, strict=True)]
    outputs = torch.ops.shardwell.lookup.default(
        [module._weight() for module in modules],
        [module._key for module in modules],
        ids,
        offsets,
        [None if it is None else it.detach() for it in factors],
        clicks,
        bags,
        are_packed,
    )
    results = []
    for at, module in enumerate(modules):
        output = outputs[at].to(ids[at].device)  # type: ignore[union-attr]
        if bags[at] < 0 and isinstance(module, torch.nn.EmbeddingBag):
            output = _pool(module, output, ids[at], offsets[at], factors[at])
        results.append(output.to(module._weight()._dtype))
    return results


def _count_bags(module: Any, ids: Any, offsets: Any, factors: Any) -> Any:
    """-1 if the operator is not to pool: there are no bags, or it has no kernel for them."""
    if not isinstance(module, torch.nn.EmbeddingBag):
        return -1
    if module.mode == "max" or (factors is not None and factors.requires_grad):
        return -1
    return ids.shape[0] if offsets is None else offsets.shape[0] - int(module.include_last_offset)


def _pool(module: Any, rows: Tensor, ids: Any, offsets: Any, factors: Any) -> Tensor:
    # Position 0 is for the padding.
    positions = torch.arange(1, ids.numel() + 1, device=ids.device).view(ids.shape)
    if module.padding_idx is not None:
        positions = positions * (ids != module.padding_idx)
    return functional.embedding_bag(
        positions,
        functional.pad(rows.flatten(0, -2), (0, 0, 1, 0)),
        offsets,
        mode=module.mode,
        per_sample_weights=None if factors is None else factors.float(),
        include_last_offset=module.include_last_offset,
        padding_idx=0,
    )

"""Backward passes that name weights, and gradients that reach weights outside the graph.

A plan leaves its weights out of the graph where it can, since autograd spends microseconds on each
leaf. One leaf of the plan's own stands for them. A pass that names a weight names that leaf too.
"""

from __future__ import annotations

import contextlib
import threading
import weakref
from collections.abc import Iterator, Sequence
from typing import Any, ClassVar

import torch

from .._errors import InvalidInputError
from ._grad import Gradient
from ._gradients import Part, Sum
from ._stand_in import as_plain
from ._weight import Weight

# Earlier releases do not show a tensor subclass that `backward(inputs=...)` names it.
SEES_NAMED_WEIGHTS = torch.__version__ >= (2, 14)  # type: ignore[operator]


class _Pass(threading.local):
    """Autograd runs a plan's node on the thread that began the pass."""

    named: set[int] | None = None


_pass = _Pass()


class Proxy:
    """The leaf that stands for some weights."""

    _all: ClassVar[weakref.WeakSet[Proxy]] = weakref.WeakSet()

    def __init__(self, weights: Sequence[Weight]) -> None:
        with torch.inference_mode(False):
            self.leaf = torch.empty(0, device="cpu", requires_grad=True)
        self._ids = set(map(id, weights))
        self._all.add(self)

    @property
    def named(self) -> set[int] | None:
        """The `id` of each of its weights that this thread's pass names, if it names any."""
        return _pass.named & self._ids if _pass.named else None


@contextlib.contextmanager
def _naming(weights: list[Weight]) -> Iterator[list[torch.Tensor]]:
    """Gives the leaves that stand for any of them."""
    ids = set(map(id, weights))
    proxies = [proxy for proxy in list(Proxy._all) if proxy._ids & ids]
    for weight in weights:
        weight._arrived.clear()
    outer, _pass.named = _pass.named, ids
    try:
        with as_plain():
            yield [proxy.leaf for proxy in proxies]
    finally:
        _pass.named = outer


def grad(outputs: Any, inputs: Sequence[Any], **keywords: Any) -> tuple[torch.Tensor | None, ...]:
    """`torch.autograd.grad`, with weights among the inputs."""
    weights = [it for it in inputs if isinstance(it, Weight)]
    if keywords.get("create_graph") or keywords.get("is_grads_batched"):
        raise InvalidInputError(
            f"the gradient of table {weights[0].table.name!r} cannot be differentiated or "
            "batched. Take the gradient of the module's output instead"
        )
    with _naming(weights) as leaves:
        found = torch.autograd.grad(
            outputs, [*inputs, *leaves], **{**keywords, "allow_unused": True}
        )
    sums = {id(weight): weight._take_arrived(None) for weight in weights}
    gradients = [
        Gradient.of(sums[id(input)] or Sum(input._binding, []))
        if isinstance(input, Weight) and (gradient is not None or sums[id(input)])
        else gradient
        for input, gradient in zip(inputs, found, strict=False)
    ]
    unused = [at for at, gradient in enumerate(gradients) if gradient is None]
    if unused and not keywords.get("allow_unused"):
        raise RuntimeError(
            f"The differentiated Tensor at index {unused[0]} appears to not have been used in the "
            "graph. Set allow_unused=True if this is the desired behavior."
        )
    return tuple(gradients)


def backward(tensors: Any, *, inputs: Sequence[Any], **keywords: Any) -> None:
    """`torch.autograd.backward`, with weights among the inputs."""
    weights = list({id(it): it for it in inputs if isinstance(it, Weight)}.values())
    with _naming(weights) as leaves:
        torch.autograd.backward(tensors, inputs=[*inputs, *leaves], **keywords)
    left = [(weight, part) for weight in weights for _, part in weight._arrived]
    for weight in weights:
        weight._arrived.clear()
    deliver(left)


def deliver(parts: list[tuple[Weight, Part]]) -> None:
    """Accumulates them in a pass of its own, which runs the weights' hooks."""
    if learning := [(weight, part) for weight, part in parts if weight.requires_grad]:
        with torch.enable_grad():
            _Delivery.apply(learning, *[weight for weight, _ in learning]).backward()


class _Delivery(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, parts: list[tuple[Weight, Part]], *_: Weight) -> torch.Tensor:
        ctx.parts = parts
        return torch.zeros((), device="cpu")

    @staticmethod
    def backward(ctx: Any, _: torch.Tensor) -> Any:
        for weight, part in ctx.parts:
            weight._arrived.append((torch._C._current_graph_task_id(), part))
        return None, *[weight._nothing for weight, _ in ctx.parts]

"""Keeps `torch.compile` from tracing into calls that go to the servers."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch

Function = TypeVar("Function", bound=Callable[..., Any])


def eager(function: Function) -> Function:
    """`torch.compiler.disable`, with the function's type kept."""
    return cast(Function, cast(Any, torch.compiler.disable)(function))

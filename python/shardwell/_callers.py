"""Finds out who is calling, for the few things that PyTorch gives no other sign of."""

import sys
from collections.abc import Iterator
from types import FrameType


def frames() -> Iterator[FrameType]:
    """The calls that are under way in this thread, innermost first."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        yield frame
        frame = frame.f_back


def is_inside(package: str, *functions: str) -> bool:
    """Whether one of these functions is under way, in this module or below this package."""
    return any(
        frame.f_code.co_name in functions
        and str(frame.f_globals.get("__name__")).startswith(package)
        for frame in frames()
    )

"""Takes a client back to where it was, when the round that counted its update is made again."""

from __future__ import annotations

import sys
from typing import Any

import numpy as np


def _copied(value: Any) -> Any:
    """Arrays may be changed in place. Other objects, such as optimizers, must stay themselves."""
    if type(value) is dict:
        return {key: _copied(it) for key, it in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(_copied, value))
    if isinstance(value, np.ndarray):
        return value.copy()
    is_tensor = (torch := sys.modules.get("torch")) and type(value) is torch.Tensor
    return value.clone() if is_tensor and not value.requires_grad else value


class Undo:
    """What some dicts held when the task with `ticket` began."""

    def __init__(self, ticket: int, *dicts: dict[str, Any]) -> None:
        self.ticket, self._held = ticket, [(it, _copied(dict(it))) for it in dicts]

    def apply(self) -> None:
        for current, held in self._held:
            current.clear()
            current.update(held)

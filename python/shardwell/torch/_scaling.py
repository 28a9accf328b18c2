"""What `GradScaler` must learn from other ranks."""

import torch

from .._callers import frames


def report_overflow(optimizer: torch.optim.Optimizer) -> None:
    """Has the scaler that is calling `optimizer.step` lower its scale, as another rank's will.

    DDP averages scaled gradients, so scales must stay equal. A scaler gives the optimizer only a
    copy of its verdict, which leaves the stack as the one way to it.
    """
    for frame in frames():
        if isinstance(scaler := frame.f_locals.get("self"), torch.amp.GradScaler):
            for found in scaler._found_inf_per_device(optimizer).values():
                found.fill_(1)
            return

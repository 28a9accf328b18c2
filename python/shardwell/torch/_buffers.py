"""A model's buffers, of any dtype, as dense tables."""

from __future__ import annotations

import numpy as np
import torch

from .._arrays import Rows
from .._dense import DenseTable
from .._errors import InvalidInputError
from ._names import plain_name


def buffers_by_table(model: torch.nn.Module, prefix: str) -> dict[str, torch.Tensor]:
    """Those that a `state_dict` would hold."""
    return {
        f"{prefix}/{plain_name(model, f'{path}.{name}'.lstrip('.'))}": buffer
        for path, module in model.named_modules()
        for name, buffer in module._buffers.items()
        if buffer is not None and name not in module._non_persistent_buffers_set
    }


def pack(buffer: torch.Tensor) -> Rows:
    """A number for every two bytes, since a table holds no infinity and no large integer."""
    data = buffer.detach().cpu().to_dense().reshape(-1).contiguous().view(torch.uint8).numpy()
    return np.pad(data, (0, len(data) % 2)).view("<u2").astype(np.float32)


@torch.no_grad()
def read_buffer(table: DenseTable, buffer: torch.Tensor) -> None:
    if table.shape != ((buffer.nbytes + 1) // 2,):
        raise InvalidInputError(f"table {table.name!r} is of another size than the model's buffer")
    data = torch.from_numpy(table.pull().astype("<u2").view(np.uint8))
    if buffer.numel():
        buffer.copy_(data[: buffer.nbytes].view(buffer.dtype).view(buffer.shape))

"""Moves many tables' distinct rows to a device, and their gradients back, in one copy each."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

# Each array begins on a multiple of this many bytes, as kernels and views of other types need.
_ALIGNMENT = 256


@functools.cache
def _side_stream(device: torch.device) -> Any:
    return torch.cuda.Stream(device)  # type: ignore[no-untyped-call]


def to_device(arrays: Sequence[NDArray[Any]], device: torch.device | None) -> list[torch.Tensor]:
    """On CUDA the copy overlaps the kernels that are queued, and the caller does not wait."""
    tensors = [torch.from_numpy(array) for array in arrays]
    if device is None:
        return tensors
    is_cuda = device.type == "cuda"
    starts = np.cumsum([0, *(-(-it.nbytes // _ALIGNMENT) * _ALIGNMENT for it in arrays)]).tolist()
    # PyTorch keeps pinned blocks for reuse, each once the copy from it has ended.
    staged = torch.empty(starts[-1], dtype=torch.uint8, device="cpu", pin_memory=is_cuda)
    room = staged.numpy()
    for array, start in zip(arrays, starts, strict=False):
        room[start : start + array.nbytes] = array.reshape(-1).view(np.uint8)
    if is_cuda:
        side, current = _side_stream(device), torch.cuda.current_stream(device)
        with torch.cuda.stream(side):
            moved = staged.to(device, non_blocking=True)
        current.wait_stream(side)
        moved.record_stream(current)
    else:
        moved = staged.to(device)
    pairs = zip(tensors, starts, strict=False)
    return [moved[at : at + it.nbytes].view(it.dtype).view(it.shape) for it, at in pairs]


def to_host(tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """Flat, and all of one dtype. It waits for each device once."""
    results = [tensor.detach().reshape(-1) for tensor in tensors]
    for device in {tensor.device for tensor in results if not tensor.is_cpu}:
        positions = [at for at, tensor in enumerate(results) if tensor.device == device]
        joined = torch.cat([results[at] for at in positions])
        host = torch.empty_like(joined, device="cpu", pin_memory=device.type == "cuda")
        pieces = host.copy_(joined).split([len(results[at]) for at in positions])  # type: ignore[no-untyped-call]
        for at, piece in zip(positions, pieces, strict=True):
            results[at] = piece
    return results

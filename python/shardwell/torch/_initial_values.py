"""A row's initial value in PyTorch's operators, with the bits that the servers give.

It follows `crates/store/src/table/init.rs` step by step, and uses only what ONNX has too: there
are no unsigned integers, and no access to a float's bits.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

_LOW_32 = 2**32 - 1


def initial_rows(ids: Tensor, settings: Mapping[str, Any]) -> Tensor:
    """In float32. `settings` are a table's, with its `init_key`."""
    init, dim = settings["init"], settings["dim"]
    if init["kind"] == "Constant":
        rows = torch.full((*ids.shape, dim), init["value"], dtype=torch.float32, device=ids.device)
    else:
        seeds = _mix(_mix(ids) ^ _signed(settings["init_key"])).unsqueeze(-1)
        if init["kind"] == "Uniform":
            low, high = _single(init["low"]), _single(init["high"])
            units = _unit(_bits(seeds, torch.arange(dim, device=ids.device)))
            rows = (units * _single(high - low) + low).clamp(max=high)
        else:
            rows = _normal(seeds, dim, _single(init["std"]))
    if settings["dtype"] == "float32":
        return rows
    return rows.to(getattr(torch, settings["dtype"])).float()


def _single(number: float) -> float:
    return float(np.float32(number))


def _signed(bits: int) -> int:
    return bits - 2**64 if bits >= 2**63 else bits


def _shifted(bits: Tensor, by: int) -> Tensor:
    """Shifts zeros in."""
    return (bits >> by) & ((1 << 64 - by) - 1)


def _mix(bits: Tensor) -> Tensor:
    bits = (bits ^ _shifted(bits, 30)) * _signed(0xBF58_476D_1CE4_E5B9)
    bits = (bits ^ _shifted(bits, 27)) * _signed(0x94D0_49BB_1331_11EB)
    return bits ^ _shifted(bits, 31)


def _bits(seeds: Tensor, counters: Tensor) -> Tensor:
    bits = (seeds + counters * 0x9E37_79B9) & _LOW_32
    bits = (((bits ^ (bits >> 16)) * 0x85EB_CA6B) & _LOW_32) ^ _shifted(seeds, 32)
    bits = ((bits ^ (bits >> 13)) * 0xC2B2_AE35) & _LOW_32
    return ((bits ^ (bits >> 16)) * 0x85EB_CA6B) & _LOW_32


def _unit(bits: Tensor) -> Tensor:
    return ((bits >> 8) | 1).float() * 2.0**-24


def _normal(seeds: Tensor, dim: int, std: float) -> Tensor:
    pairs, half = torch.arange((dim + 1) // 2, device=seeds.device), dim // 2
    # A float32 root is not correctly rounded on every processor and library.
    radius = (_ln(_unit(_bits(seeds, 2 * pairs))) * -2.0).double().sqrt().float() * std
    bits = _bits(seeds, 2 * pairs + 1)
    angle = (_unit(bits) - 0.5) * _single(np.pi)
    square = angle * angle
    sine = angle * _series(square, 1, -1 / 6, 1 / 120, -1 / 5040, 1 / 362_880)
    cosine = _series(square, 1, -1 / 2, 1 / 24, -1 / 720, 1 / 40_320, -1 / 3_628_800)
    first, second = radius * sine, radius * cosine
    second = torch.where((bits & 256) == 0, second, -second)
    if dim == 1:
        return first
    odd = [first[..., half:]] if dim % 2 else []
    return torch.cat([first[..., :half], second[..., :half], *odd], dim=-1)


def _ln(units: Tensor) -> Tensor:
    mantissa, exponent = units, torch.zeros_like(units)
    for step in (16, 8, 4, 2, 1):
        larger = mantissa * 2.0**step
        fits = larger < _single(2**0.5)
        mantissa = torch.where(fits, larger, mantissa)
        exponent = torch.where(fits, exponent - step, exponent)
    ratio = (mantissa - 1.0) / (mantissa + 1.0)
    return exponent * _single(np.log(2)) + ratio * _series(ratio * ratio, 2, 2 / 3, 2 / 5, 2 / 7)


def _series(square: Tensor, *coefficients: float) -> Tensor:
    """By Horner's rule."""
    total = square * _single(coefficients[-1])
    for coefficient in coefficients[-2:0:-1]:
        total = (total + _single(coefficient)) * square
    return total + _single(coefficients[0])

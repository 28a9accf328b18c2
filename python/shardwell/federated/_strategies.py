"""What the coordinator makes of a round's updates."""

import json
from dataclasses import asdict, dataclass
from typing import Any

from .. import _native
from .._settings import Normalized


@dataclass(frozen=True)
class BuiltIn(Normalized):
    """The base of the strategies that run on the coordinator."""

    def __post_init__(self) -> None:
        super().__post_init__()
        _native.check_strategy(json.dumps(self._to_wire()))

    def _to_wire(self) -> dict[str, Any]:
        return {"kind": type(self).__name__, **asdict(self)}


@dataclass(frozen=True)
class FedAvg(BuiltIn):
    """The updates' mean, weighted by examples (McMahan et al., 2017)."""


@dataclass(frozen=True)
class FedAvgM(BuiltIn):
    """`FedAvg` with momentum on the server (Hsu et al., 2019)."""

    lr: float = 1.0
    momentum: float = 0.9


@dataclass(frozen=True)
class FedProx(BuiltIn):
    """`FedAvg`, for clients that add `mu / 2 * |w - task.model|²` to their loss (Li et al., 2020).

    They find `mu` in `task.config["proximal_mu"]`.
    """

    mu: float = 0.01


@dataclass(frozen=True)
class _Adaptive(BuiltIn):
    lr: float = 0.01
    betas: tuple[float, float] = (0.9, 0.99)
    tau: float = 1e-3


@dataclass(frozen=True)
class FedAdam(_Adaptive):
    """Adam on the mean change, without bias correction (Reddi et al., 2021)."""


@dataclass(frozen=True)
class FedYogi(_Adaptive):
    """Yogi on the mean change (Reddi et al., 2021)."""


@dataclass(frozen=True)
class TrimmedMean(BuiltIn):
    """Each number's mean without the share `trim` at either end (Yin et al., 2018)."""

    trim: float = 0.2


@dataclass(frozen=True)
class Median(BuiltIn):
    """Each number's median (Yin et al., 2018)."""


@dataclass(frozen=True)
class FedBuff(BuiltIn):
    """Ends a round at `buffer_size` updates; others count in later ones (Nguyen et al., 2022).

    A change that began `s` rounds ago is divided by `sqrt(1 + s)`.
    """

    buffer_size: int = 10
    lr: float = 1.0

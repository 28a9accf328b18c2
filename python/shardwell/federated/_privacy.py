"""The settings that keep a client's data to itself."""

import json
from dataclasses import KW_ONLY, asdict, dataclass
from typing import NamedTuple

from .. import _checks, _native


@dataclass(frozen=True)
class SecureAggregation:
    """The coordinator learns only sums of `threshold` or more updates (Bonawitz et al., 2017)."""

    threshold: int

    def __post_init__(self) -> None:
        object.__setattr__(
            self, "threshold", _checks.integer("threshold", self.threshold, 2, 2**32 - 1)
        )


@dataclass(frozen=True)
class Privacy:
    """Differential privacy for each client's whole data (McMahan et al., 2018).

    Each change is scaled down to `max_norm`, and their sum gets Gaussian noise of
    `noise_multiplier` times that. No round takes epsilon, at `delta`, past `max_epsilon`. With
    `clip_quantile`, the norm moves at the rate `clip_lr` until that share of changes is within it.
    """

    noise_multiplier: float
    max_norm: float
    delta: float
    _: KW_ONLY
    max_epsilon: float | None = None
    clip_quantile: float | None = None
    clip_lr: float = 0.2

    def __post_init__(self) -> None:
        for name, value in asdict(self).items():
            if value is not None or name not in ("max_epsilon", "clip_quantile"):
                object.__setattr__(self, name, _checks.real(name, value))
        _native.check_privacy(json.dumps(asdict(self)))


class Release(NamedTuple):
    """`rounds` noisy sums, for each of which every client was drawn at `sampling_rate`."""

    sampling_rate: float
    noise_multiplier: float
    rounds: int

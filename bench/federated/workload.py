"""What both sides of the federated benchmark share: clients hand the model straight back."""

import json
import statistics
from collections.abc import Sequence
from itertools import pairwise

import numpy as np

from ..driver import resident

TENSORS = 10


def draw_model(megabytes: float) -> list[np.ndarray]:
    return list(np.random.default_rng(0).random((TENSORS, round(megabytes * 25_000)), np.float32))


def drops_out(client: int) -> bool:
    """In a secure round, a tenth of the clients leave after they have shared their keys."""
    return client % 10 == 9


def peak_megabytes(pid: int | str) -> float:
    return resident(pid, peak=True) / 1e6


def report(ends: Sequence[float], peak: float) -> None:
    """The first round is left out, since it waits for the clients to start."""
    seconds = statistics.median(later - earlier for earlier, later in pairwise(ends))
    print("RESULT", json.dumps({"seconds": seconds, "peak": peak}))

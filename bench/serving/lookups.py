"""The workload of a service that looks rows up. It needs only NumPy."""

import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ..table.workload import Ids, Rows

ROWS, DIM, BATCH = 1_000_000, 64, 500
CALLS, WARMUP = 1500, 100
TABLE, TOKEN = "t", "benchmark"


def rows_of(ids: Ids) -> Rows:
    return np.sin(ids[:, None] + np.arange(DIM)).astype(np.float32)


def key_of(id: int) -> bytes:
    """As redis-benchmark writes it."""
    return f"{TABLE}:{id:012}".encode()


def draw_batches() -> Ids:
    return np.random.default_rng(0).integers(ROWS, size=(WARMUP + CALLS, BATCH))


def time_calls(read: Callable[[Any], Rows], inputs: Sequence[Any], last: Ids) -> dict[str, float]:
    """`last` has the ids of the last input, whose rows are checked."""
    laps = []
    for given in inputs:
        start = time.perf_counter()
        rows = read(given)
        laps.append(time.perf_counter() - start)
    return {
        "rows_per_s": CALLS * BATCH / sum(laps[WARMUP:]),
        "p99": float(np.quantile(laps[WARMUP:], 0.99)),
        "error": float(np.abs(rows - rows_of(last)).max()),
    }

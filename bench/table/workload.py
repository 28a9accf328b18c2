"""The sparse workload, its timer and its correctness check. It needs only NumPy and psutil.

A step looks up 4,096 x 26 ids, builds the full output, and applies one Adagrad update from a
fixed gradient. Every table starts at zero, so every contender must end with the same rows.
"""

import argparse
import json
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import psutil
from numpy.typing import NDArray

BATCH, FIELDS, ROWS, ZIPF = 4096, 26, 10_000_000, 1.05
IDS_PER_STEP = BATCH * FIELDS
LR, EPS = 0.05, 1e-8
WARMUP, STEPS = 5, 60

Ids = NDArray[np.int64]
Rows = NDArray[np.float32]


def draw_ranks(count: int, random: np.random.Generator) -> Ids:
    """Each step's ranks below `count`, by Zipf's law."""
    cdf = np.cumsum(np.arange(1, count + 1, dtype=np.float64) ** -ZIPF)
    return np.searchsorted(cdf, random.random((WARMUP + STEPS, IDS_PER_STEP)) * cdf[-1])


def draw_batches() -> Ids:
    """Ids from 1 to 10M - 1, whose ranks a permutation scatters."""
    random = np.random.default_rng(0)
    # Paddle takes id 0 for padding.
    scatter = 1 + random.permutation(ROWS - 1)
    return scatter[draw_ranks(ROWS - 1, random)]


def draw_gradient(dim: int) -> Rows:
    return np.random.default_rng(1).standard_normal((IDS_PER_STEP, dim), np.float32) * 0.01


@dataclass
class Workload:
    """One contender's run, as its command line describes it."""

    variant: str
    dim: int
    batches: Ids
    gradient: Rows

    @staticmethod
    def from_arguments() -> "Workload":
        parser = argparse.ArgumentParser()
        parser.add_argument("variant")
        parser.add_argument("dim", type=int)
        parser.add_argument("batches", type=Path, help="a .npy file of draw_batches()")
        given = parser.parse_args()
        return Workload(given.variant, given.dim, np.load(given.batches), draw_gradient(given.dim))

    @property
    def probes(self) -> Ids:
        """The ids whose rows are checked: some that every step has, and some that only one has."""
        return np.unique(np.concatenate([self.batches[0, :32], self.batches[-1, -32:]]))

    def time(
        self,
        step: Callable[[Any], object],
        server_pid: int | None = None,
        feed: Callable[[Any], Iterable[Any]] = iter,
        finish: Callable[[], object] = lambda: None,
        inputs: Sequence[Any] | None = None,
    ) -> dict[str, float]:
        """Runs the steps, on the batches or on `inputs` made of them.

        `finish` must wait for whatever they left in flight.
        """
        given = self.batches if inputs is None else inputs
        processes = [psutil.Process(), *([psutil.Process(server_pid)] if server_pid else [])]

        def clocks() -> NDArray[np.float64]:
            return np.array([time.perf_counter(), sum(sum(it.cpu_times()[:2]) for it in processes)])

        for batches in (given[:WARMUP], given[WARMUP:]):
            start = clocks()
            for batch in feed(batches):
                step(batch)
            finish()
        wall, cpu = clocks() - start
        return {"ids_per_s": STEPS * IDS_PER_STEP / wall, "cpu_ms_per_step": cpu / STEPS * 1e3}

    def probe_gradients(self) -> Iterable[tuple[NDArray[np.float64], NDArray[np.float64]]]:
        """For each step, the probes' summed gradients and how often each occurred."""
        for batch in self.batches:
            hits = np.flatnonzero(np.isin(batch, self.probes))
            picks = (batch[hits] == self.probes[:, None]).astype(np.float64)
            yield picks @ self.gradient[hits].astype(np.float64), picks.sum(1, keepdims=True)

    def adagrad_error(self, rows: Rows) -> float:
        """How far the probes' rows are from float64 Adagrad."""
        weights, squares = np.zeros((2, len(self.probes), self.dim))
        for gradient, _ in self.probe_gradients():
            squares += gradient**2
            weights -= LR * gradient / (np.sqrt(squares) + EPS)
        return float(np.abs(rows - weights).max())


def report(**figures: Any) -> None:
    """Prints the line that the driver reads."""
    print("RESULT", json.dumps(figures), flush=True)

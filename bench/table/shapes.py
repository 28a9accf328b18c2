"""A recommender's embedding layer: many tables, whose bags are summed into one tensor.

Each table has its own ids. Rows start at zero and take Adagrad steps from a fixed gradient, so
every contender must end with the same rows. It needs only NumPy and psutil.
"""

import argparse
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import psutil

from .workload import EPS, LR, WARMUP, ZIPF, Ids, Rows

ROWS = 400_000


class Shape(NamedTuple):
    tables: int
    batch: int
    # The ids of one example in one table.
    bag: int
    steps: int

    def draw(self) -> Ids:
        """Ids by step, table, example and place in the bag."""
        random = np.random.default_rng(0)
        shares = np.cumsum(np.arange(1.0, ROWS + 1) ** -ZIPF)
        draws = random.random((WARMUP + self.steps, self.tables, self.batch, self.bag))
        return random.permutation(ROWS)[np.searchsorted(shares, draws * shares[-1])]


SHAPES = {
    "batch 4,096": Shape(26, 4096, 1, 40),
    "batch 1,024, bags of 20": Shape(26, 1024, 20, 12),
    "batch 256": Shape(26, 256, 1, 300),
}
WIDE = Shape(260, 410, 1, 40)


@dataclass
class Layer:
    """One contender's run."""

    variant: str
    dim: int
    batches: Ids
    # Called whenever the clock starts or stops.
    on_clock: Callable[[], None] = lambda: None

    @staticmethod
    def from_arguments() -> "Layer":
        parser = argparse.ArgumentParser()
        parser.add_argument("variant")
        parser.add_argument("dim", type=int)
        parser.add_argument("batches", type=Path, help="a .npy file of Shape.draw()")
        given = parser.parse_args()
        return Layer(given.variant, given.dim, np.load(given.batches))

    @property
    def tables(self) -> int:
        return self.batches.shape[1]

    @property
    def gradient(self) -> Rows:
        shape = self.batches.shape[2], self.tables * self.dim
        return np.random.default_rng(1).standard_normal(shape, np.float32) * 0.01

    def packed(self) -> list[tuple[Ids, Ids]]:
        """Each step's values and offsets, in FBGEMM's layout."""
        bag = self.batches.shape[3]
        return [(ids.ravel(), np.arange(0, ids.size + 1, bag)) for ids in self.batches]

    def time(
        self,
        step: Callable[[Any], object],
        inputs: Sequence[Any],
        feed: Callable[[Any], Iterable[Any]] = iter,
        server_pids: Sequence[int] = (),
    ) -> dict[str, float]:
        processes = [psutil.Process(), *map(psutil.Process, server_pids)]

        def clocks() -> np.ndarray:
            self.on_clock()
            return np.array([time.perf_counter(), sum(sum(it.cpu_times()[:2]) for it in processes)])

        for batches in inputs[:WARMUP], inputs[WARMUP:]:
            start = clocks()
            for batch in feed(batches):
                step(batch)
        wall, cpu = (clocks() - start) / (len(inputs) - WARMUP)
        return {"ids_per_s": self.batches[0].size / wall, "cpu_ms_per_step": cpu * 1e3}

    def error(self, read: Callable[[int, Ids], Any]) -> float:
        """How far some rows of every table are from float64 Adagrad, given a way to read them."""
        errors, gradient = [], self.gradient.astype(np.float64)
        for table in range(self.tables):
            ids = np.unique(self.batches[[0, -1], table, :4, 0])
            columns = gradient[:, table * self.dim : (table + 1) * self.dim]
            weights, squares = np.zeros((2, len(ids), self.dim))
            for bags in self.batches[:, table]:
                summed = (bags == ids[:, None, None]).sum(2) @ columns
                squares += summed**2
                weights -= LR * summed / (np.sqrt(squares) + EPS)
            errors.append(np.abs(np.asarray(read(table, ids)) - weights).max())
        return float(np.max(errors))

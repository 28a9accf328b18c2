"""The graph, the seeds, the timer and the correctness check. It needs only NumPy."""

import statistics
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np

from .workload import Ids

NODES, EDGES, BATCH, SEED = 1_000_000, 20_000_000, 1024, 20261225

Hop = Callable[[Ids, int], Ids]


def make(folder: Path) -> None:
    """A Chung-Lu multigraph with a degree exponent of 2.5, in random order."""
    random = np.random.default_rng(SEED)
    for name in ("src", "dst"):
        ranks = (random.random(EDGES) ** 3 * NODES).astype(np.int64)
        np.save(folder / name, random.permutation(NODES)[ranks])
    np.save(folder / "weight", (0.01 + random.random(EDGES)).astype(np.float32))


def load(folder: Path) -> list[np.ndarray]:
    return [np.load(folder / f"{name}.npy") for name in ("src", "dst", "weight")]


def seed_batches() -> list[Ids]:
    random = np.random.default_rng(SEED + 1)
    return [random.choice(NODES, BATCH, replace=False) for _ in range(512)]


def check(hop: Hop, src: Ids, dst: Ids, replace: bool) -> None:
    seeds = seed_batches()[0]
    theirs = np.isin(src, seeds)
    degrees, found = np.unique(src[theirs], return_counts=True)[1], hop(seeds, 10)
    expected = 10 * len(degrees) if replace else np.minimum(degrees, 10).sum()
    if len(found) != expected or not np.isin(found, dst[theirs]).all():
        raise SystemExit(f"the sample is wrong: {len(found)} edges, for {expected}")


def rates(hop: Hop) -> list[float]:
    """Million sampled edges a second for one hop (10) and two (25, 10): the median of 3 seconds."""

    def two_hops(seeds: Ids) -> int:
        first = hop(seeds, 25)
        return len(first) + len(hop(first, 10))

    def one_second(step: Callable[[Ids], int]) -> float:
        start, edges = time.perf_counter(), 0
        while (seconds := time.perf_counter() - start) < 1:
            batches.append(batches.pop(0))
            edges += step(batches[0])
        return edges / seconds / 1e6

    batches = seed_batches()
    steps = (lambda seeds: len(hop(seeds, 10)), two_hops)
    return [statistics.median(one_second(step) for _ in range(3)) for step in steps]

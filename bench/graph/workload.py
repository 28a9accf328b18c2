"""The graph, the seeds, the timer and the correctness check. It needs only NumPy."""

import statistics
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np

from ..table.workload import Ids

NODES, EDGES, BATCH, SEED = 1_000_000, 20_000_000, 1024, 20261225

Hop = Callable[[Ids, int], Ids]


def draw_ends(count: int, scatter: Ids, random: np.random.Generator) -> Ids:
    """Ends of the edges of a Chung-Lu multigraph with a degree exponent of 2.5, in random order."""
    return scatter[(random.random(count) ** 3 * len(scatter)).astype(np.int64)]


def make(folder: Path) -> None:
    random = np.random.default_rng(SEED)
    for name in ("src", "dst"):
        np.save(folder / name, draw_ends(EDGES, random.permutation(NODES), random))
    np.save(folder / "weight", (0.01 + random.random(EDGES)).astype(np.float32))


def load(folder: Path) -> list[np.ndarray]:
    return [np.load(folder / f"{name}.npy") for name in ("src", "dst", "weight")]


def seed_batches(nodes: int = NODES) -> list[Ids]:
    random = np.random.default_rng(SEED + 1)
    return [random.choice(nodes, BATCH, replace=False) for _ in range(512)]


def check(hop: Hop, src: Ids, dst: Ids, replace: bool) -> None:
    seeds = seed_batches()[0]
    theirs = np.isin(src, seeds)
    degrees, found = np.unique(src[theirs], return_counts=True)[1], hop(seeds, 10)
    expected = 10 * len(degrees) if replace else np.minimum(degrees, 10).sum()
    if len(found) != expected or not np.isin(found, dst[theirs]).all():
        raise SystemExit(f"the sample is wrong: {len(found)} edges, for {expected}")


def two_hops(hop: Hop, seeds: Ids) -> tuple[int, int]:
    """The edges that each hop sampled."""
    first = hop(seeds, 25)
    return len(first), len(hop(first, 10))


def rates(hop: Hop) -> list[float]:
    """Million sampled edges a second for one hop (10) and two (25, 10): the median of 3 seconds."""

    def one_second(step: Callable[[Ids], int]) -> float:
        start, edges = time.perf_counter(), 0
        while (seconds := time.perf_counter() - start) < 1:
            batches.append(batches.pop(0))
            edges += step(batches[0])
        return edges / seconds / 1e6

    batches = seed_batches()
    steps = (lambda seeds: len(hop(seeds, 10)), lambda seeds: sum(two_hops(hop, seeds)))
    return [statistics.median(one_second(step) for _ in range(3)) for step in steps]

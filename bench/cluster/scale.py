"""What ten times the rows or the edges cost."""

import contextlib
import itertools
from collections.abc import Callable

import numpy as np

import shardwell as sw

from ..driver import resident, table, take_turns
from ..graph.sampler import Sampler
from ..table.trainer import Trainer
from ..table.workload import IDS_PER_STEP, draw_gradient, draw_ranks

STEPS, BATCHES = 13, 60
# Odd, so that distinct ranks stay distinct.
SCATTER = np.int64(0x5851F42D4C957F2D)

# Fills a cluster to a size. What it returns does some work, and gives the ids or edges of that.
Fill = Callable[[sw.Cluster, int], Callable[[], int]]


def rows(dim: int) -> Fill:
    def fill(cluster: sw.Cluster, size: int) -> Callable[[], int]:
        trainer = Trainer(cluster, draw_gradient(dim))
        # Shuffled, or the rows that are used most would lie side by side.
        trainer.make_rows(np.random.default_rng(0).permutation(size) * SCATTER)
        batches = itertools.cycle(draw_ranks(size, np.random.default_rng(1)) * SCATTER)

        def train() -> int:
            trainer.train(itertools.islice(batches, STEPS))
            if len(trainer.table) != size:
                raise SystemExit("training left the table's rows")
            return STEPS * IDS_PER_STEP

        return train

    return fill


def edges(cluster: sw.Cluster, size: int) -> Callable[[], int]:
    sampler = Sampler(cluster, size)
    return lambda: int(sampler.sample(BATCHES).sum())


def bare_reads(*sizes: float) -> np.ndarray:
    """The nanoseconds of a read at random, in arrays of these bytes."""
    random, reads, rounds = np.random.default_rng(0), 200_000, 25

    def reader(size: float) -> Callable[[], object]:
        array = np.ones(int(size) // 8, np.int64)
        places = iter(random.integers(len(array), size=(1 + rounds, reads)))
        return lambda: array.take(next(places))

    return np.array(take_turns(*map(reader, sizes), rounds=rounds)) / reads * 1e9


def compare(what: str, fill: Fill, smaller: int) -> list[str]:
    works, sizes = [], []
    with contextlib.ExitStack() as stack:
        for size in (smaller, 10 * smaller):
            local = stack.enter_context(sw.local_cluster())
            cluster, before = stack.enter_context(local.connect()), resident(local.pids[0])
            works.append(fill(cluster, size))
            sizes.append((resident(local.pids[0]) - before) / size)
        counts = [np.mean([work() for _ in range(5)]) for work in works]
        nanos = np.array(take_turns(*works, rounds=25)) / counts * 1e9
    slowdown = nanos[1] / nanos[0]
    return [
        f"{smaller // 10**6}M to {smaller // 10**5}M {what}",
        "{:.1f}, {:.1f}".format(*nanos),
        f"{slowdown:.2f}x",
        "{:.1f}, {:.1f}".format(*sizes),
        "{:.1f}, {:.1f}".format(*bare_reads(smaller * sizes[0], 10 * smaller * sizes[1])),
    ]


def main() -> None:
    header = [
        "",
        "ns an id or sampled edge",
        "ratio",
        "bytes a row or edge",
        "a bare read of as much memory, ns",
    ]
    lines = [
        compare("rows of dim 16", rows(16), 10**6),
        compare("rows of dim 64", rows(64), 10**6),
        compare("rows of dim 4", rows(4), 10**7),
        compare("edges", edges, 2 * 10**6),
        compare("edges", edges, 2 * 10**7),
    ]
    table("Ten times the size:", header, lines)

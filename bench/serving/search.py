"""Exact search over 1M rows, beside FAISS's flat index, and training's speed meanwhile."""

import statistics
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import faiss
import numpy as np

import shardwell as sw

from ..driver import table

ROWS, DIM, K, ROUNDS = 1_000_000, 64, 10, 9


def seconds(repeats: int, *works: Callable[[], object]) -> list[float]:
    """The median of each. They take turns, with a pause in which FAISS's threads stop spinning."""
    laps: list[list[float]] = [[] for _ in works]
    for _ in range(ROUNDS):
        for work, theirs in zip(works, laps, strict=True):
            time.sleep(0.1)
            for _ in range(repeats):
                start = time.perf_counter()
                work()
                theirs.append(time.perf_counter() - start)
    return [statistics.median(it) for it in laps]


def pushes(rows: sw.SparseTable) -> list[str]:
    """The median and the 99th percentile of a small push's time."""
    generator, laps = np.random.default_rng(2), []
    gradients, end = np.zeros((500, DIM), np.float32), time.perf_counter() + 2
    while time.perf_counter() < end:
        ids, start = generator.integers(0, ROWS, len(gradients)), time.perf_counter()
        rows.push(ids, gradients)
        laps.append(time.perf_counter() - start)
    return [f"{it * 1e3:.2f}" for it in np.percentile(laps, [50, 99])]


def main() -> None:
    generator = np.random.default_rng(0)
    vectors = generator.standard_normal((ROWS, DIM), np.float32)
    queries = generator.standard_normal((256, DIM), np.float32)
    index = faiss.IndexFlatIP(DIM)
    index.add(vectors)
    with sw.local_cluster() as local, local.connect() as cluster:
        rows = cluster.sparse_table("t", DIM, optimizer=sw.Adagrad(0.1))
        for ids in np.array_split(np.arange(ROWS), 20):
            rows.assign(ids, vectors[ids])

        def compare(count: int, k: int) -> list[str]:
            some = queries[:count]
            # FAISS's float32 sums may swap two rows that nearly tie.
            if (rows.search(some, k)[0] == index.search(some, k)[1]).mean() < 0.999:
                raise SystemExit("Shardwell and FAISS have found other rows")
            works = lambda: rows.search(some, k), lambda: index.search(some, k)
            ours, theirs = seconds(8 if count == 1 else 1, *works)
            times = f"{ours * 1e3:.1f}", f"{theirs * 1e3:.1f}"
            return [str(count), str(k), *times, f"{theirs / ours:.2f}x"]

        table(
            f"Search of {ROWS:,} rows of dim {DIM} under Adagrad, by dot product, in ms:",
            ["queries", "k", "Shardwell", "FAISS", "speed"],
            [compare(1, K), compare(16, K), compare(256, K), compare(256, 100)],
        )

        alone, done = pushes(rows), threading.Event()

        def keep_searching() -> None:
            while not done.is_set():
                rows.search(queries, K)

        with ThreadPoolExecutor() as pool:
            searching = pool.submit(keep_searching)
            beside = pushes(rows)
            done.set()
            searching.result()
        lines = [["alone", *alone], ["during searches of 256 queries", *beside]]
        table("A push of 500 rows to that table, in ms:", ["", "median", "p99"], lines)

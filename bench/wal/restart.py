"""How long a restart takes, how large the folder is, and how long requests wait meanwhile."""

import tempfile
import time
from pathlib import Path

import numpy as np

import shardwell as sw

from ..driver import serving, table
from .disk import evict, read_seconds

DIM, PUSH_IDS = 16, 20_000
ROW_BYTES = 8 + 2 * 4 * DIM
STEPS = 300


def step_seconds(*flags: object) -> float:
    """One step of a job that pushes one row."""
    with serving(*flags) as server, sw.connect(server.address) as cluster, cluster.job() as job:
        rows, start = cluster.sparse_table("t", 1, optimizer=sw.SGD()), time.perf_counter()
        for _ in range(STEPS):
            with job.step() as step:
                step.push(rows, [7], [[1]])
        return (time.perf_counter() - start) / STEPS


def one_size(count: int, folder: Path) -> list[str]:
    random, gradient = np.random.default_rng(0), np.ones((PUSH_IDS, DIM), np.float32)
    probes, waits = np.arange(0, count, 997), []
    with serving("--data", folder) as server, sw.connect(server.address) as cluster:
        rows = cluster.sparse_table("t", DIM, optimizer=sw.Adagrad())
        for start in range(0, count, PUSH_IDS):
            rows.push(np.arange(start, start + PUSH_IDS), gradient)
        # Enough for a whole round of compaction, and so for a log of its full length.
        for _ in range(2 * count // PUSH_IDS):
            ids, start = random.integers(0, count, PUSH_IDS), time.perf_counter()
            rows.push(ids, gradient)
            waits.append(time.perf_counter() - start)
        expected = rows.pull(probes)
    files = sorted(folder.glob("log/*.log"))
    size = sum(it.stat().st_size for it in files)
    evict(files)
    reading = read_seconds(files)
    evict(files)
    start = time.perf_counter()
    with serving("--data", folder) as server, sw.connect(server.address, timeout=600) as cluster:
        rows = cluster.sparse_table("t")
        found = rows.pull(probes)
        seconds = time.perf_counter() - start
        if len(rows) != count or not np.array_equal(found, expected):
            raise SystemExit("the rows differ after the restart")
    return [
        f"{count:,}",
        f"{size / 1e9:.2f} ({size / count / ROW_BYTES:.2f}x)",
        f"{reading:.2f}",
        f"{seconds:.2f} ({seconds / reading:.1f}x)",
        ", ".join(f"{it * 1e3:.1f}" for it in np.percentile(waits, [50, 99, 100])),
    ]


def main() -> None:
    rows = []
    for count in 2_000_000, 20_000_000:
        with tempfile.TemporaryDirectory() as folder:
            rows.append(one_size(count, Path(folder)))
    header = ["rows", "folder, GB (of the data)", "reading it, s", "a restart, s"]
    table(f"Rows of dim {DIM}:", [*header, "a push, ms: median, p99, slowest"], rows)
    with tempfile.TemporaryDirectory() as folder:
        durable, memory = step_seconds("--data", folder) * 1e3, step_seconds() * 1e3
    print(f"\nA job's step of one row takes {durable:.2f} ms, and {memory:.2f} in memory.")

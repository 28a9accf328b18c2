"""A server's memory per row, and its slowest request, as a table grows to 10M rows."""

import mmap
import time
from pathlib import Path

import numpy as np
import psutil

import shardwell as sw

from ..driver import table
from .workload import ROWS

PUSH_IDS = 4096
HUGE_PAGE_BYTES = int(Path("/sys/kernel/mm/transparent_hugepage/hpage_pmd_size").read_text())


def page_faults(size: int) -> list[float]:
    """The milliseconds that the machine takes to hand out each huge page of this much memory."""
    laps = []
    with mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE) as memory:
        memory.madvise(mmap.MADV_HUGEPAGE)
        for start in range(0, size, HUGE_PAGE_BYTES):
            began = time.perf_counter()
            memory[start] = 1
            laps.append((time.perf_counter() - began) * 1e3)
    return laps


def grow(dim: int) -> list[str]:
    ids = np.random.default_rng(0).permutation(ROWS) * np.int64(0x5851F42D4C957F2D)
    gradient = np.ones((PUSH_IDS, dim), np.float32)
    with sw.local_cluster() as local, local.connect() as cluster:
        rows = cluster.sparse_table("ids", dim, optimizer=sw.Adagrad(lr=1), init=sw.Constant(0))
        server = psutil.Process(local.pids[0])

        def push_all() -> list[float]:
            laps = []
            for start in range(0, ROWS, PUSH_IDS):
                batch, began = ids[start : start + PUSH_IDS], time.perf_counter()
                rows.push(batch, gradient[: len(batch)])
                laps.append((time.perf_counter() - began) * 1e3)
            return laps

        before = server.memory_info().rss
        growing = push_all()
        overhead = (server.memory_info().rss - before) / ROWS - 2 * 4 * dim
        grown = push_all()
        if len(rows) != ROWS or not np.allclose(rows.pull(ids[::1000]), -1 - 0.5**0.5):
            raise SystemExit("the table ended with wrong rows")
        faults = page_faults(ROWS * 2 * 4 * dim)
    return [
        str(dim),
        f"{overhead:.1f}",
        f"{np.median(growing):.1f}",
        f"{np.percentile(growing, 99.5):.1f}",
        f"{max(growing):.1f}",
        f"{max(grown):.1f}",
        f"{np.median(faults):.1f}, {max(faults):.1f}",
    ]


def main() -> None:
    header = [
        "dim",
        "bytes a row beyond weights and state",
        "median push, ms",
        "99.5th percentile, ms",
        "slowest push, ms",
        "slowest without growth, ms",
        "a bare page fault: median, slowest, ms",
    ]
    table(f"Growing to {ROWS:,} rows, {PUSH_IDS:,} at a time:", header, [grow(16), grow(64)])

"""What cold rows take of memory and of the disk, while they are rewritten over and over."""

import tempfile
import time

import numpy as np

import shardwell as sw

from ..driver import resident, serving
from ..table.trainer import make_table
from .workload import DIM, ROW_BYTES, folder_bytes

ROWS, REWRITES, BATCH = 1_000_000, 10, 20_000
NARROW_ROWS = 8_000_000


def rewrite() -> None:
    """Uniform ids leave every extent partly current, which is the worst for the disk."""
    size, random = ROWS * ROW_BYTES, np.random.default_rng(0)
    gradient = np.ones((BATCH, DIM), np.float32)
    with (
        tempfile.TemporaryDirectory() as folder,
        serving("--data", folder, "--max-memory", size // 10) as server,
        sw.connect(server.address) as cluster,
    ):
        table, sizes, start = make_table(cluster, "t", DIM), [], time.perf_counter()
        for ids in np.arange(ROWS).reshape(-1, BATCH):
            table.push(ids, gradient)
        for _ in range(REWRITES * ROWS // BATCH):
            table.push(random.choice(ROWS, BATCH, replace=False), gradient)
            sizes.append(folder_bytes(folder) / size)
    rate = (1 + REWRITES) * ROWS / (time.perf_counter() - start)
    print(f"\nRewritten {REWRITES} times at {rate / 1e3:.0f}k rows/s, the folder ended at", end=" ")
    print(f"{sizes[-1]:.2f} times the rows' bytes, and was at most {max(sizes):.2f} times.")


def bytes_a_row() -> None:
    """Narrow rows, so that the index of the cold ones comes to fill most of the memory."""
    with (
        tempfile.TemporaryDirectory() as folder,
        serving("--data", folder, "--max-memory", "256MiB") as server,
        sw.connect(server.address) as cluster,
    ):
        table, zeros = cluster.sparse_table("t", 8), np.zeros((BATCH, 8), np.float32)
        for ids in np.arange(NARROW_ROWS).reshape(-1, BATCH):
            table.assign(ids, zeros)
        (usage,) = cluster.status()["tables"]
        # A hot row has its words, and about 24 bytes in its index and its heat.
        hot = (usage["rows"] - usage["cold_rows"]) * (4 * 8 + 24)
        print(f"A cold row takes {(usage['bytes'] - hot) / usage['cold_rows']:.1f} bytes.", end=" ")
        peak = resident(server.pid, peak=True) / (256 << 20)
        print(f"The server's peak was {peak:.0%} of its budget.")


def main() -> None:
    rewrite()
    bytes_a_row()

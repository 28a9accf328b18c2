"""The many-table workload with every row made beforehand. It needs only NumPy and psutil."""

import os

import numpy as np

from ..table.shapes import ROWS, Layer, Shape
from ..table.workload import WARMUP, Ids

TABLES, BATCH, DIM = 26, 4096, 64
# An id, its weights and Adagrad's sums.
ROW_BYTES = 8 + 8 * DIM
TABLE_BYTES = TABLES * ROWS * ROW_BYTES
BUDGET = TABLE_BYTES // 10
# So many steps fill the memory with the rows that are used most, and so many are timed.
STEPS = {"Zipf": (60, 60), "uniform": (5, 15)}


def draw(kind: str) -> tuple[Ids, Ids]:
    """The batches that go before the timed ones, and those."""
    before, timed = STEPS[kind]
    if kind == "Zipf":
        batches = Shape(TABLES, BATCH, 1, before + timed).draw()
    else:
        shape = WARMUP + before + timed, TABLES, BATCH, 1
        batches = np.random.default_rng(0).integers(ROWS, size=shape)
    return batches[:before], batches[before:]


def distinct_per_step(work: Layer) -> float:
    return float(
        np.mean([sum(len(np.unique(it)) for it in step) for step in work.batches[WARMUP:]])
    )


def folder_bytes(folder: str) -> int:
    """What its files take of the disk."""
    total = 0
    for root, _, names in os.walk(folder):
        for name in names:
            try:
                total += os.stat(os.path.join(root, name)).st_blocks * 512
            except FileNotFoundError:
                continue
    return total

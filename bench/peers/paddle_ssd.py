"""Paddle's SSD table on the many-table workload, as one table whose ids tell the 26 apart.

It has no budget: a row that is pulled stays in memory until the next save. So all rows are moved
to the disk before each kind of ids, and only as many steps are made as fill our budget about once.
"""

import os
from pathlib import Path

import numpy as np

from ..cold.workload import BATCH, DIM, STEPS, TABLES, draw, folder_bytes
from ..table.shapes import ROWS, Layer
from ..table.workload import WARMUP, report
from ..wal.disk import evict
from . import paddle_cluster

BEFORE, TIMED = {"Zipf": 15, "uniform": 0}, {"Zipf": 8, "uniform": 3}
CHANGES_ONLY = 1


def train() -> None:
    gradient = np.random.default_rng(1).standard_normal((TABLES * BATCH, DIM), np.float32) * 0.01
    model = paddle_cluster.Model(DIM, gradient, on_ssd=True)
    everything = np.resize(1 + np.arange(TABLES * ROWS), (-(-ROWS // BATCH), TABLES * BATCH))
    # A row gets its full width at its second push.
    for ids in [*everything, *everything]:
        model.step(ids)
        model.client.client_flush()

    def step(batch: np.ndarray) -> None:
        model.step(1 + batch[:, :, 0].T + np.arange(TABLES) * ROWS)
        model.client.client_flush()

    figures, errors = {}, []
    for kind in STEPS:
        rows = model.pull(everything[0, :100])
        model.client.save_one_model(0, str(Path("saved").absolute()), CHANGES_ONLY)
        evict(it for it in Path().glob("database*/**/*.sst"))
        errors.append(float(np.abs(model.pull(everything[0, :100]) - rows).max()))
        before, timed = draw(kind)
        for batch in before[: BEFORE[kind]]:
            step(batch)
        work = Layer(kind, DIM, timed[: WARMUP + TIMED[kind]])
        figures[kind] = work.time(step, work.batches, server_pids=[int(os.environ["SERVER_PID"])])
    report(runs=figures, error=max(errors), disk=folder_bytes("."))


if __name__ == "__main__":
    paddle_cluster.run(train)

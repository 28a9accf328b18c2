"""How long Paddle's parameter server takes to save and to load a million rows of dim 16."""

import gzip
import time
from pathlib import Path

import numpy as np

from ..table.workload import IDS_PER_STEP, report
from . import paddle_cluster

DIM, STEPS = 16, 10


def save_and_load() -> None:
    gradient = np.random.default_rng(1).standard_normal((IDS_PER_STEP, DIM), np.float32)
    model = paddle_cluster.Model(DIM, gradient)
    batches = np.arange(1, STEPS * IDS_PER_STEP + 1).reshape(STEPS, -1)
    # A row gets its full width at its second push.
    for batch in [*batches, *batches]:
        model.step(batch)
        model.client.client_flush()
    folder, before = Path("checkpoint").absolute(), model.pull(batches[0])
    start = time.perf_counter()
    model.client.save_one_model(0, str(folder), 0)
    saved = time.perf_counter()
    model.client.load_one_table(0, str(folder), 0)
    loaded = time.perf_counter()
    rows = sum(gzip.decompress(part.read_bytes()).count(b"\n") for part in folder.glob("*/*"))
    error = float(np.abs(model.pull(batches[0]) - before).max())
    report(rows=rows, save_s=saved - start, restore_s=loaded - saved, error=error)


if __name__ == "__main__":
    paddle_cluster.run(save_and_load)

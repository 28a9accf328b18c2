"""A server's memory through ten minutes of training on a table of steady size."""

import time

import numpy as np
import psutil

import shardwell as sw

from ..driver import table
from .workload import IDS_PER_STEP, LR, draw_batches

DIM, MOST_ROWS, WARMUP_SECONDS, SECONDS = 16, 2_000_000, 30, 600


def main() -> None:
    batches, sizes, steps = draw_batches(), [], 0
    gradient = np.random.default_rng(1).standard_normal((IDS_PER_STEP, DIM), np.float32)
    with sw.local_cluster() as local, local.connect() as cluster, cluster.job() as job:
        rows = cluster.sparse_table("t", DIM, optimizer=sw.Adagrad(LR), max_rows=MOST_ROWS)
        server, start = psutil.Process(local.pids[0]), time.monotonic() + WARMUP_SECONDS
        while time.monotonic() < start + SECONDS:
            # New ids keep coming, so rows are made and evicted throughout.
            batch = batches[steps % len(batches)] + (steps // len(batches) << 32)
            rows.pull(batch)
            with job.step() as step:
                step.push(rows, batch, gradient)
            steps += 1
            if time.monotonic() > start:
                sizes.append(server.memory_info().rss / 2**20)
        if len(rows) != MOST_ROWS:
            raise SystemExit("the table is not at its size")
    swing = max(sizes) / min(sizes) - 1
    figures = [f"{steps:,}", *(f"{it:.1f}" for it in (sizes[0], sizes[-1]))]
    header = ["steps", "MiB at first", "at last", "from the least to the most"]
    table(f"{SECONDS} s at {MOST_ROWS:,} rows:", header, [[*figures, f"{swing:.1%}"]])

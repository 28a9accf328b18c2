"""Shardwell on tables of ten times its server's budget, or on the same tables in memory."""

import sys
import tempfile
import time
from typing import Any

import numpy as np
import torch

import shardwell as sw
from shardwell.torch import EmbeddingBag, EmbeddingBagCollection, Optimizer, prefetch

from ..driver import resident, serving
from ..table.shapes import ROWS, Layer
from ..table.trainer import make_table
from ..table.workload import WARMUP, report
from .workload import BUDGET, DIM, STEPS, TABLES, distinct_per_step, draw, folder_bytes

LOADED_ROWS = 20_000


def load(cluster: sw.Cluster) -> list[sw.SparseTable]:
    tables = [make_table(cluster, str(at), DIM) for at in range(TABLES)]
    zeros = np.zeros((LOADED_ROWS, DIM), np.float32)
    for ids in np.arange(ROWS).reshape(-1, LOADED_ROWS):
        for table in tables:
            table.assign(ids, zeros)
    return tables


def train(cluster: sw.Cluster, tables: list[sw.SparseTable], pid: int) -> dict[str, Any]:
    """The figures of each kind of ids, without `prefetch` and with it."""
    model = EmbeddingBagCollection({it.name: EmbeddingBag(it, "sum") for it in tables})
    optimizer, figures, done, marks = Optimizer(model), {}, [], []

    def mark() -> None:
        disk = cluster.status()["servers"][0]["disk"] or {"misses": 0, "reads": 0}
        marks.append(np.array([time.perf_counter(), disk["misses"], disk["reads"]]))

    def step(batch: Any) -> None:
        optimizer.zero_grad()
        model(*batch).backward(gradient)
        optimizer.step()

    def ahead(batches: Any) -> Any:
        return prefetch(batches, {model: lambda batch: batch}, depth=2)

    for kind in STEPS:
        before, timed = draw(kind)
        halves = timed[: (len(timed) + WARMUP) // 2], timed[(len(timed) - WARMUP) // 2 :]
        # The second half begins with the first one's last batches, which are not timed.
        runs = {"": before, kind: halves[0], f"{kind}, prefetch": halves[1]}
        for name, batches in runs.items():
            work = Layer(name, DIM, batches, mark)
            gradient = torch.from_numpy(work.gradient)
            inputs = [tuple(map(torch.from_numpy, batch)) for batch in work.packed()]
            done.append(batches)
            if not name:
                for batch in inputs:
                    step(batch)
                continue
            timing = work.time(step, inputs, ahead if "prefetch" in name else iter, [pid])
            seconds, misses, reads = marks[-1] - marks[-2]
            hits = 1 - misses / (len(batches) - WARMUP) / distinct_per_step(work)
            figures[name] = {**timing, "hits": hits, "reads_per_s": reads / seconds}
    whole = Layer("", DIM, np.concatenate(done))
    return {"runs": figures, "error": whole.error(lambda at, ids: tables[at].pull(ids))}


def main() -> None:
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder:
        flags = ("--data", folder, "--max-memory", BUDGET) if sys.argv[1] == "cold" else ()
        with serving(*flags) as server, sw.connect(server.address) as cluster:
            start = time.perf_counter()
            tables = load(cluster)
            rows_per_s = TABLES * ROWS / (time.perf_counter() - start)
            figures = train(cluster, tables, server.pid)
            peak, disk = resident(server.pid, peak=True), folder_bytes(folder)
            report(**figures, loaded_per_s=rows_per_s, peak=peak, disk=disk)


if __name__ == "__main__":
    main()

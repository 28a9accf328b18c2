"""Saving and restoring 10M rows, beside a plain write and beside Paddle."""

import os
import shutil
import statistics
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import psutil

import shardwell as sw

from ..driver import measure, resident, table
from ..table.workload import IDS_PER_STEP, LR, ROWS, Ids, draw_batches

DIM, ROUNDS = 16, 5


def timed(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def write_plainly(path: Path, size: int) -> None:
    block = memoryview(np.random.default_rng(0).bytes(8 << 20))
    with path.open("wb", buffering=0) as file:
        for start in range(0, size, len(block)):
            file.write(block[: size - start])
        os.fsync(file.fileno())


def one_round(folder: Path, batches: Ids) -> dict[str, float]:
    gradient = np.random.default_rng(1).standard_normal((IDS_PER_STEP, DIM), np.float32)
    figures, probes = {}, np.arange(0, ROWS, 997)
    with sw.local_cluster() as local, local.connect() as cluster:
        rows, server = cluster.sparse_table("t", DIM, optimizer=sw.Adagrad(LR)), local.pids[0]
        for ids in np.array_split(np.arange(ROWS), 100):
            rows.push(ids, gradient[: len(ids)])

        def train(going_on: Callable[[int], bool]) -> float:
            start, steps = time.perf_counter(), 0
            while going_on(steps):
                rows.pull(batch := batches[steps % len(batches)])
                rows.push(batch, gradient)
                steps += 1
            return steps / (time.perf_counter() - start)

        alone, before = train(lambda steps: steps < 200), psutil.Process(server).memory_info().rss
        Path(f"/proc/{server}/clear_refs").write_text("5")  # Resets the peak.
        with ThreadPoolExecutor() as pool:
            saving = pool.submit(cluster.save, folder / "busy")
            figures["throughput"] = train(lambda _: not saving.done()) / alone
        figures["growth"] = resident(server, peak=True) / before - 1
        size = figures["bytes"] = saving.result().bytes
        shutil.rmtree(folder / "busy")

        figures["plain"] = timed(lambda: write_plainly(folder / "plain", size))
        (folder / "plain").unlink()
        figures["save"] = timed(lambda: cluster.save(folder / "quiet"))
        expected = rows.pull(probes)
        changed = np.random.default_rng(2).choice(ROWS, ROWS // 100, replace=False)
        rows.push(changed, gradient[: len(changed)])
        figures["incremental"] = cluster.save(folder / "quiet", incremental=True).bytes / size
    with sw.local_cluster() as local, local.connect() as cluster:
        figures["restore"] = timed(lambda: cluster.restore(folder / "quiet", number=1))
        rows = cluster.sparse_table("t")
        if len(rows) != ROWS or (rows.pull(probes) != expected).any():
            raise SystemExit("the restored table has wrong rows")
    shutil.rmtree(folder / "quiet")
    paddle = measure("paddle", "peers.paddle_checkpoint")
    if paddle["rows"] < 10**6 or paddle["error"] > 1e-5:
        raise SystemExit(f"Paddle did not save and load its rows: {paddle}")
    return figures | {
        f"paddle_{it}": paddle[f"{it}_s"] * ROWS / paddle["rows"] for it in ("save", "restore")
    }


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        batches = draw_batches()
        rounds = [one_round(Path(folder), batches) for _ in range(ROUNDS)]
    middle = {name: statistics.median(it[name] for it in rounds) for name in rounds[0]}

    def shown(name: str, form: str) -> str:
        values = [it[name] for it in rounds]
        return f"{middle[name]:{form}} ({min(values):{form}} to {max(values):{form}})"

    def against_paddle(name: str) -> list[str]:
        ratio = middle[f"paddle_{name}"] / middle[name]
        what = f"Paddle's {name} of 1M rows, scaled to 10M, s"
        return [what, shown(f"paddle_{name}", ".1f"), f"{ratio:.1f}x ours"]

    slowdown = middle["save"] / middle["plain"]
    rows = [
        ["a plain write of the same bytes, with fsync, s", shown("plain", ".2f"), ""],
        ["save, s", shown("save", ".2f"), f"{slowdown:.2f}x the write"],
        ["restore, s", shown("restore", ".2f"), ""],
        against_paddle("save"),
        against_paddle("restore"),
        ["training's throughput during a save", shown("throughput", ".1%"), ""],
        ["the server's growth during a save", shown("growth", ".1%"), ""],
        ["an incremental save of 1% of rows", shown("incremental", ".1%"), ""],
    ]
    title = f"{ROWS:,} rows of dim {DIM}, {middle['bytes'] / 1e9:.2f} GB; median of {ROUNDS} runs:"
    table(title, ["", "measured", "ratio"], rows)

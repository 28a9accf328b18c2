"""How soon a push is readable on a follower under full training load, and what the source pays."""

import contextlib
import itertools
import statistics
import tempfile
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil

import shardwell as sw

from ..driver import Server, serving, table
from ..table.trainer import Trainer
from ..table.workload import ROWS, Ids, draw_gradient, draw_ranks

DIM, SECONDS, ROUNDS = 64, 3, 3
PROBE_SECONDS = 0.01
FOLLOWERS = {"none": None, "float32": (), "int8": ("--dtype", "int8")}
_probe_ids = itertools.count(-1, -1)


def draw_batches() -> Ids:
    """So many that none comes twice while a follower waits between two fetches."""
    random = np.random.default_rng(0)
    ranks = np.concatenate([draw_ranks(ROWS, random) for _ in range(3)])
    return random.permutation(ROWS)[ranks]


def probe(trained: sw.SparseTable, served: sw.SparseTable | None, end: threading.Event) -> list:
    """Pushes a new id now and then. Gives the seconds from each push's start until it was read."""
    waiting, lags = {}, []
    while not end.is_set() or waiting:
        time.sleep(PROBE_SECONDS)
        if not end.is_set():
            id, start = next(_probe_ids), time.perf_counter()
            trained.push([id], np.ones((1, DIM), np.float32))
            waiting |= {id: start} if served is not None else {}
        if waiting:
            ids = np.array(list(waiting))
            found = served.pull(ids, missing="zeros").any(1)
            lags += [time.perf_counter() - waiting.pop(id) for id in ids[found].tolist()]
    return lags


def run(trainer: Trainer, batches: Iterator[Ids], source: Server, flags: tuple | None) -> dict:
    with contextlib.ExitStack() as exits:
        served = None
        if flags is not None:
            follower = exits.enter_context(serving("--follow", source.address, *flags))
            served = exits.enter_context(sw.connect(follower.address)).sparse_table("ids")

        def train(seconds: float) -> int:
            steps, start = 0, time.perf_counter()
            while time.perf_counter() - start < seconds:
                trainer.step(next(batches))
                steps += 1
            return steps

        train(1)
        process, end = psutil.Process(source.pid), threading.Event()
        probing = exits.enter_context(ThreadPoolExecutor(1)).submit(
            probe, trainer.table, served, end
        )
        before = sum(process.cpu_times()[:2])
        steps = train(SECONDS)
        cpu = sum(process.cpu_times()[:2]) - before
        end.set()
        # The last probes too must arrive under load.
        while not probing.done():
            trainer.step(next(batches))
        if served is not None:
            check(trainer.table, served, np.unique(next(batches)), 0.01 if flags else 0)
        return {"cpu": cpu / steps, "steps": steps / SECONDS, "lags": probing.result()}


def check(trained: sw.SparseTable, served: sw.SparseTable, ids: Ids, tolerance: float) -> None:
    rows = trained.pull(ids)
    for _ in range(100):
        if np.abs(served.pull(ids) - rows).max() <= tolerance * np.abs(rows).max():
            return
        time.sleep(0.05)
    raise SystemExit("the follower ended with wrong rows")


def compare(name: str, batches: Ids, *flags: object) -> list[list[str]]:
    runs = {follower: [] for follower in FOLLOWERS}
    with serving(*flags) as source, sw.connect(source.address) as cluster:
        trainer, endless = Trainer(cluster, draw_gradient(DIM)), itertools.cycle(batches)
        trainer.make_rows(np.unique(batches))
        for _, follower in itertools.product(range(ROUNDS), FOLLOWERS):
            runs[follower].append(run(trainer, endless, source, FOLLOWERS[follower]))
    rows = []
    for follower, its in runs.items():
        cpu, steps = (statistics.median(it[key] for it in its) for key in ("cpu", "steps"))
        ratios = (it["cpu"] / alone["cpu"] for it, alone in zip(its, runs["none"], strict=True))
        lags = [lag for it in its for lag in it["lags"]]
        more = f" ({statistics.median(ratios) - 1:+.0%})" if lags else ""
        quantiles = [f"{it:.2f}" for it in np.quantile(lags, [0.5, 0.99])] if lags else ["", ""]
        rows.append([name, follower, f"{cpu * 1e3:.2f}{more}", f"{steps:.0f}", *quantiles])
    return rows


def main() -> None:
    batches = draw_batches()
    rows = compare("in memory", batches)
    with tempfile.TemporaryDirectory() as folder:
        rows += compare("with a folder", batches, "--data", folder)
    header = ["source", "follower", "source's CPU, ms a step", "steps/s", "lag p50, s", "p99"]
    table(f"Training with a follower, median of {ROUNDS} runs:", header, rows)

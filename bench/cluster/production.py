"""Many clients, long runs, TLS, and what a save or the profiler does to requests."""

import contextlib
import os
import statistics
import subprocess
import tempfile
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import numpy as np
import psutil

import shardwell as sw

from ..driver import allow_many_files, serving, table
from ..table.workload import IDS_PER_STEP, LR, ROWS, Ids, draw_batches

DIM, PUSH_IDS, SECONDS, ROUNDS = 16, 4096, 4, 5


def pushes(tables: list[sw.SparseTable]) -> tuple[int, float]:
    """How many all the clients make, and in how many seconds."""
    ids, ones = np.arange(PUSH_IDS), np.ones((PUSH_IDS, DIM), np.float32)
    times = []
    begin = threading.Barrier(len(tables), lambda: times.append(time.perf_counter()))

    def push(rows: sw.SparseTable) -> int:
        begin.wait()
        count = 0
        while time.perf_counter() < times[0] + SECONDS:
            rows.push(ids, ones)
            count += 1
        return count

    with ThreadPoolExecutor(len(tables)) as pool:
        return sum(pool.map(push, tables)), time.perf_counter() - times[0]


def crowd() -> list[list[str]]:
    allow_many_files()
    with serving() as server, contextlib.ExitStack() as exits:

        def connect() -> sw.SparseTable:
            cluster = exits.enter_context(sw.connect(server.address))
            return cluster.sparse_table("t", DIM, optimizer=sw.SGD(lr=1), init=sw.Constant(0))

        tables, memory = [connect() for _ in range(8)], psutil.Process(server.pid).memory_info
        total, before = pushes(tables)[0], memory().rss
        tables += [connect() for _ in range(992)]
        rates = {8: [], 1000: []}
        for _ in range(3):
            for size, found in rates.items():
                count, seconds = pushes(tables[:size])
                total += count
                found.append(count * PUSH_IDS / seconds / 1e6)
        if (tables[0].pull(range(PUSH_IDS)) != -total).any():
            raise SystemExit("pushes were lost or doubled")
        each = (memory().rss - before) / 992 / 1024
    few, many = map(statistics.median, rates.values())
    return [
        [f"1,000 clients push {many:.1f} M ids/s, of the {few:.1f} of 8", f"{many / few:.0%}"],
        ["KiB for each idle connection afterwards", f"{each:.0f}"],
    ]


def trainer(cluster: sw.Cluster, batches: Ids, dim: int = DIM) -> Callable[[], float]:
    """Goes through the batches, and gives the M ids/s."""
    rows = cluster.sparse_table(f"dim {dim}", dim, optimizer=sw.Adagrad(LR))
    gradient = np.random.default_rng(1).standard_normal((IDS_PER_STEP, dim), np.float32)

    def train() -> float:
        start = time.perf_counter()
        for batch in batches:
            rows.pull(batch)
            rows.push(batch, gradient)
        return batches.size / (time.perf_counter() - start) / 1e6

    train()
    return train


def encrypted(folder: Path, batches: Ids) -> list[list[str]]:
    cert, key, rows = folder / "cert.pem", folder / "key.pem", []
    new = "req -x509 -nodes -newkey rsa:2048 -subj /CN=x -addext subjectAltName=IP:127.0.0.1"
    subprocess.run(
        ["openssl", *new.split(), "-keyout", key, "-out", cert], check=True, capture_output=True
    )
    with serving() as plain, serving("--tls-cert", cert, "--tls-key", key) as secure:
        # Rows in shared memory would pass TLS by.
        with mock.patch.dict(os.environ, SHARDWELL_TRANSPORT="tcp"):
            clusters = sw.connect(plain.address), sw.connect(secure.address, tls_ca=cert)
        for dim in (16, 64):
            trainers = [trainer(it, batches, dim) for it in clusters]
            without, within = np.median([[it() for it in trainers] for _ in range(ROUNDS)], axis=0)
            name = f"TLS trains {within:.1f} M ids/s at dim {dim}, of {without:.1f}"
            rows.append([name, f"{within / without:.0%}"])
    return rows


def disturbed(folder: Path) -> list[list[str]]:
    with sw.local_cluster() as local, local.connect() as cluster, ThreadPoolExecutor() as pool:
        rows, small = (
            cluster.sparse_table("t", DIM, optimizer=sw.Adagrad(LR)),
            np.arange(64) * 99_991,
        )
        for ids in np.array_split(np.arange(ROWS), 100):
            rows.push(ids, np.ones((len(ids), DIM), np.float32))

        def pull_ms() -> float:
            start = time.perf_counter()
            rows.pull(small)
            return (time.perf_counter() - start) * 1e3

        def during(work: Callable[[], object]) -> float:
            laps, running = [], pool.submit(work)
            while not running.done():
                laps.append(pull_ms())
                # Without a pause, the quick stretches would have nearly all the samples.
                time.sleep(0.002)
            running.result()
            return np.percentile(laps, 99)

        saving = max(during(lambda: cluster.save(folder / "saved", keep=1)) for _ in range(3))
        edges = np.random.default_rng(0).integers(10**6, size=(2, 20_000_000))
        loading = during(lambda: cluster.graph("g").add_edges(*edges))
        off, on = [], []
        for _ in range(ROUNDS):
            off += [pull_ms() for _ in range(5000)]
            with cluster.profile(folder / "trace.json"):
                on += [pull_ms() for _ in range(5000)]
    return [
        ["p99 of a pull of 64 ids during a save of 10M rows, ms", f"{saving:.1f}"],
        ["the same while 20M edges are added, ms", f"{loading:.1f}"],
        ["its median on an idle server, µs", f"{np.median(off) * 1e3:.1f}"],
        ["the same while the profiler records, µs", f"{np.median(on) * 1e3:.1f}"],
    ]


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        rows = [*crowd(), *encrypted(Path(name), draw_batches()), *disturbed(Path(name))]
    table("One server:", ["", "measured"], rows)

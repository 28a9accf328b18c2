"""What copies cost, and how long training waits for a failover or a move."""

import contextlib
import os
import shutil
import signal
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

import shardwell as sw

from ..driver import free_address, measure, serving, table
from ..table.workload import draw_batches

ROUNDS, ROWS, PUSH_IDS, DIM = 5, 5_000_000, 4096, 16


def throughput(batches: Path, dim: int) -> list[str]:
    rates = {"split": [], "replicated": []}
    for _ in range(ROUNDS):
        for variant, found in rates.items():
            run = measure(None, "table.ours", variant, dim, batches)
            if not run["error"] < 1e-5:
                raise SystemExit(f"{variant} ended with wrong rows")
            found.append(run["ids_per_s"] / 1e6)
    one, two = map(statistics.median, rates.values())
    return [str(dim), f"{one:.2f}", f"{two:.2f}", f"{two / one:.0%}"]


def counters(cluster: sw.Cluster) -> sw.SparseTable:
    rows = cluster.sparse_table("t", DIM, optimizer=sw.SGD(lr=1), init=sw.Constant(0))
    for ids in np.array_split(np.arange(ROWS), 50):
        rows.assign(ids, np.zeros((len(ids), DIM), np.float32))
    return rows


def disturb(cluster: sw.Cluster, rows: sw.SparseTable, event: Callable[[], object]) -> list[float]:
    """The slowest request in ms, and the seconds until every slot is in place with its copies."""

    def await_calm() -> float:
        start, version = time.perf_counter(), cluster.status()["map_version"]
        event()
        while True:
            time.sleep(0.1)
            now = cluster.status()
            busy = now["moving_slots"] or now["missing_copies"] or not now["ready"]
            if now["map_version"] > version and not busy:
                return time.perf_counter() - start
            if time.perf_counter() > start + 300:
                raise SystemExit("the cluster does not settle")

    ids, ones = np.arange(PUSH_IDS) * 1009, np.ones((PUSH_IDS, DIM), np.float32)
    slowest, expected = 0.0, rows.pull(ids)
    with ThreadPoolExecutor() as pool:
        calm = pool.submit(await_calm)
        while not calm.done():
            start = time.perf_counter()
            rows.push(ids, ones)
            pushed, found = time.perf_counter(), rows.pull(ids)
            slowest = max(slowest, pushed - start, time.perf_counter() - pushed)
            if (found != (expected := expected - 1)).any():
                raise SystemExit("an update was lost or doubled")
    if len(rows) != ROWS:
        raise SystemExit("rows were lost")
    return [slowest * 1e3, calm.result()]


@contextlib.contextmanager
def on_etcd() -> Iterator[sw.Cluster]:
    url, peer = f"http://{free_address()}", f"http://{free_address()}"
    flags = [
        "--listen-peer-urls",
        peer,
        "--listen-client-urls",
        url,
        "--advertise-client-urls",
        url,
    ]
    with contextlib.ExitStack() as exits:
        command = ["etcd", "--data-dir", exits.enter_context(tempfile.TemporaryDirectory()), *flags]
        exits.callback(
            exits.enter_context(subprocess.Popen(command, stderr=subprocess.DEVNULL)).kill
        )
        server = ["--etcd", url, "--servers", "3", "--replicas", "2"]
        addresses = [exits.enter_context(serving(*server)).address for _ in range(3)]
        yield exits.enter_context(sw.connect(",".join(addresses)))


def fail(role: str, number: int) -> list[float]:
    with on_etcd() as cluster:
        pid = next(it["pid"] for it in cluster.status()["servers"] if it["role"] == role)
        return disturb(cluster, counters(cluster), lambda: os.kill(pid, number))


def move(replicas: int) -> list[list[float]]:
    with sw.local_cluster(2, replicas=replicas) as local, local.connect() as cluster:
        rows = counters(cluster)
        return [
            disturb(cluster, rows, it) for it in (local.add_server, lambda: local.drain_server(0))
        ]


def summary(name: str, runs: list[list[float]]) -> list[str]:
    slowest, seconds = np.array(runs).T
    figures = [f"{np.median(slowest):.0f}", f"{slowest.max():.0f}", f"{np.median(seconds):.1f}"]
    return [name, *figures]


def main() -> None:
    if not shutil.which("etcd"):
        raise SystemExit("etcd is not installed; `make services` does that")
    with tempfile.TemporaryDirectory() as folder:
        np.save(batches := Path(folder, "batches.npy"), draw_batches())
        rows = [throughput(batches, dim) for dim in (16, 64)]
    header = ["dim", "one replica", "two replicas", "kept"]
    table(f"M ids/s on two servers, median of {ROUNDS} runs:", header, rows)

    rows = []
    for role in ("server", "coordinator"):
        for it in (signal.SIGKILL, signal.SIGSTOP):
            runs = [fail(role, it) for _ in range(3)]
            rows.append(summary(f"{it.name} of the {role}", runs))
    for replicas in (1, 2):
        runs = zip(*(move(replicas) for _ in range(3)), strict=True)
        for name, found in zip(("a third server joins", "one of three drains"), runs, strict=True):
            rows.append(summary(f"{name}, `--replicas {replicas}`", list(found)))
    header = ["", "slowest request, ms: median", "worst", "until all is in place, s"]
    table(f"With {ROWS:,} rows of dim {DIM}, over 3 runs:", header, rows)

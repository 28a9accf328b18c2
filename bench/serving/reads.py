"""Lookups on a follower beside Redis, and a follower's memory."""

import contextlib
import csv
import os
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from unittest import mock

import numpy as np

import shardwell as sw

from ..driver import Server, free_address, measure, resident, serving, table
from .lookups import BATCH, DIM, ROWS, TABLE, TOKEN, draw_batches, rows_of, time_calls

ROUNDS = 3
MEMORY_ROWS = 10_000_000


@contextlib.contextmanager
def redis_server() -> Iterator[str]:
    host, port = (address := free_address()).split(":")
    with tempfile.TemporaryDirectory() as folder:
        command = ["redis-server", "--bind", host, "--port", port, "--dir", folder, "--save", ""]
        command += ["--requirepass", TOKEN]
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
            try:
                next(line for line in server.stdout if "Ready to accept" in line)
                measure("redis", "peers.redis_reads", "fill", address)
                yield address
            finally:
                server.kill()


def pulls(server: Server, transport: str = "tcp") -> dict[str, float]:
    batches = draw_batches()
    with (
        mock.patch.dict(os.environ, SHARDWELL_TRANSPORT=transport),
        sw.connect(server.address) as cluster,
    ):
        return time_calls(cluster.sparse_table(TABLE).pull, batches, batches[-1])


def redis_benchmark(address: str) -> dict[str, float]:
    """Its client is in C, so the server's share of the time is larger."""
    host, port = address.split(":")
    command = ["redis-benchmark", "-h", host, "-p", port, "-a", TOKEN, "--csv", "-r", str(ROWS)]
    command += ["-n", "3000", "-c", "4", "MGET", *[f"{TABLE}:__rand_int__"] * BATCH]
    output = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    [figures] = csv.DictReader(output.splitlines())
    p99 = float(figures["p99_latency_ms"]) / 1e3
    return {"rows_per_s": float(figures["rps"]) * BATCH, "p99": p99, "error": 0}


def compare(title: str, contenders: dict[str, Callable[[], dict[str, float]]]) -> None:
    runs = {name: [] for name in contenders}
    for _ in range(ROUNDS):
        for name, contender in contenders.items():
            runs[name].append(run := contender())
            if run["error"] > (0.005 if "int8" in name else 0):
                raise SystemExit(f"{name} gave wrong rows: they are off by {run['error']}")
    rows, first = [], None
    for name, its in runs.items():
        rate, p99 = (statistics.median(run[key] for run in its) for key in ("rows_per_s", "p99"))
        first = first or rate
        rows.append([name, f"{rate / 1e6:.2f} ({rate / first:.1f}x)", f"{p99 * 1e3:.2f}"])
    table(f"{title}, median of {ROUNDS} runs:", ["", "M rows/s", "p99, ms"], rows)


def fill(cluster: sw.Cluster, start: int, end: int) -> None:
    for ids in np.array_split(np.arange(start, end), (end - start) // 100_000):
        rows = rows_of(ids) if end <= ROWS else np.ones((len(ids), DIM), np.float32)
        cluster.sparse_table(TABLE, DIM).assign(ids, rows)


def lookups(source: Server) -> None:
    resp, follow = free_address(), ("--follow", source.address)
    with (
        redis_server() as redis,
        serving(*follow, "--resp", resp) as exact,
        serving(*follow, "--dtype", "int8") as small,
    ):
        for follower in (exact, small):
            sw.connect(follower.address).close()
        mget = partial(measure, "redis", "peers.redis_reads", "read")
        contenders = {
            "Redis, `MGET` through hiredis": partial(mget, redis),
            "a follower, the same over `--resp`": partial(mget, resp),
            "a follower, `pull` over TCP": partial(pulls, exact),
            "the same in int8": partial(pulls, small),
            "a follower, `pull` through shared memory": partial(pulls, exact, "auto"),
            "a training server, `pull` over TCP": partial(pulls, source),
        }
        compare(f"One Python client, {BATCH} rows a call", contenders)
        servers = {"Redis": redis, "a follower": resp}
        loads = {name: partial(redis_benchmark, address) for name, address in servers.items()}
        compare("`redis-benchmark` with 4 connections", loads)


def memory(source: Server) -> None:
    rows = []
    for dtype in ("float32", "float16", "int8"):
        flags = ("--follow", source.address, *(("--dtype", dtype) if dtype != "float32" else ()))
        with serving(*flags, "--tables", "absent") as empty:
            idle = resident(empty.pid)
        start = time.perf_counter()
        with serving(*flags) as follower, sw.connect(follower.address) as copy:
            seconds = time.perf_counter() - start
            assert len(copy.sparse_table(TABLE)) == MEMORY_ROWS
            sizes = resident(follower.pid) - idle, resident(follower.pid)
        rows.append([dtype, *(f"{it / MEMORY_ROWS:.1f}" for it in sizes), f"{seconds:.1f}"])
    header = ["dtype", "bytes a row", "with the empty process", "seconds until ready"]
    table(f"A follower of {MEMORY_ROWS:,} rows of dim {DIM}:", header, rows)


def main() -> None:
    with (
        mock.patch.dict(os.environ, SHARDWELL_TOKEN=TOKEN),
        serving() as source,
        sw.connect(source.address) as cluster,
    ):
        fill(cluster, 0, ROWS)
        lookups(source)
        fill(cluster, ROWS, MEMORY_ROWS)
        memory(source)

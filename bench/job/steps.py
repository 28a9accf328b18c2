"""The cost of steps among several workers. The coordinator is in this process."""

import contextlib
import json
import os
import socket
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np

import shardwell as sw

from ..driver import ROOT, table
from ..table.workload import draw_batches

ROUNDS = 5


@contextlib.contextmanager
def workers(count: int, *arguments: object) -> Iterator[list[subprocess.Popen]]:
    command = [sys.executable, "-m", "bench.job.worker", *map(str, arguments)]
    with sw.local_cluster() as local, contextlib.ExitStack() as stack:
        started = []
        for rank in range(count):
            env = {**os.environ, **local.env, "RANK": str(rank), "WORLD_SIZE": str(count)}
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
            started.append(
                stack.enter_context(subprocess.Popen(command, cwd=ROOT, env=env, **pipes))
            )
            stack.callback(started[-1].kill)
        yield started


def measure(*arguments: object) -> dict[str, float]:
    print("bench.job.worker", *arguments, file=sys.stderr)
    with workers(2, *arguments) as pair:
        outputs = [it.communicate(timeout=600)[0] for it in pair]
        if any(it.returncode for it in pair):
            raise SystemExit(f"{arguments[0]} failed")
    return json.loads(outputs[0].removeprefix("RESULT "))


def empty() -> dict[str, float]:
    def echo() -> None:
        with listener.accept()[0] as link:
            link.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while data := link.recv(64):
                link.send(data)

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=echo, daemon=True).start()
        return measure("empty", listener.getsockname()[1])


def coordinator_seconds(size: int) -> float:
    steps, readings = 20_000 // size, []
    with workers(1, "crowd", size, steps) as [crowd]:
        for expected in (1, 1 + steps):
            if int(crowd.stdout.readline()) != expected:
                raise SystemExit("the ranks did not make their steps")
            readings.append(time.process_time())
            print(file=crowd.stdin, flush=True)
        crowd.wait()
    return (readings[1] - readings[0]) / steps


def middle(runs: list[dict[str, float]], name: str) -> float:
    return statistics.median(run[name] for run in runs)


def main() -> None:
    rows = []
    with tempfile.TemporaryDirectory() as folder:
        runs = [measure("dense", f"{folder}/{turn}") for turn in range(ROUNDS)]
        ours, gloo = middle(runs, "ours"), middle(runs, "gloo")
        ratio = f"{ours / gloo:.2f}x"
        rows.append(
            [
                "100 MB dense, pull included",
                f"{ours * 1e3:.0f} ms",
                f"gloo and SGD, {gloo * 1e3:.0f} ms",
                ratio,
            ]
        )

        np.save(batches := Path(folder, "batches.npy"), draw_batches())
        for dim in (16, 64):
            modes = ("sync", "async")
            runs = [
                {it: measure("sparse", it, dim, batches)["ids_per_s"] for it in modes}
                for _ in range(ROUNDS)
            ]
            sync, free = (middle(runs, mode) / 1e6 for mode in modes)
            ratio = f"{sync / free:.0%}"
            rows.append(
                [
                    f"sparse, dim {dim}",
                    f"{sync:.2f} M ids/s",
                    f"async, {free:.2f}",
                    ratio,
                ]
            )

    runs = [empty() for _ in range(ROUNDS)]
    step, bare = middle(runs, "step"), middle(runs, "bare")
    ratio = f"{step / bare:.1f}x"
    rows.append(
        [
            "empty",
            f"{step * 1e6:.0f} µs",
            f"a bare round trip, {bare * 1e6:.0f} µs",
            ratio,
        ]
    )
    table(
        f"A sync step of two workers, median of {ROUNDS} runs:",
        ["step", "Shardwell", "beside", "ratio"],
        rows,
    )

    sizes = (8, 16, 32, 64, 128, 256)
    each = [statistics.median(coordinator_seconds(size) for _ in range(3)) * 1e6 for size in sizes]
    shares = [f"{cost / size:.1f}" for cost, size in zip(each, sizes, strict=True)]
    rows = [
        ["µs a step", *(f"{it:.0f}" for it in each)],
        ["µs a step and rank", *shares],
    ]
    table(
        "The coordinator's CPU time for empty steps, median of 3 runs:",
        ["ranks", *map(str, sizes)],
        rows,
    )

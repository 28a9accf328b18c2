"""The embedding layer on two servers, each behind a slow link, in network namespaces of its own."""

import contextlib
import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from ..driver import measure, table
from ..peers.isolation import isolate
from ..table.shapes import SHAPES, Layer
from ..table.workload import report
from .wire import wire

BITS_A_SECOND, DELAY, DIM, ROUNDS, TOKEN = 10**9, 0.001, 64, 3, "link"
SHAPE = SHAPES["batch 4,096"]._replace(steps=20)
# Each has a variant, and how far its rows may be from those of float64.
WAYS = {
    "float32": ("float32", 1e-3),
    "float32, `prefetch`": ("float32+prefetch", 1e-3),
    "bfloat16": ("bfloat16", 1e-2),
    "bfloat16, `prefetch`": ("bfloat16+prefetch", 1e-2),
}


@contextlib.contextmanager
def server(number: int, *flags: str) -> Iterator[None]:
    """At 10.0.0.`number`, behind a link of its own."""
    serve = [
        sys.executable,
        "-m",
        "shardwell",
        "serve",
        "--in-memory",
        "--listen",
        f"10.0.0.{number}:7470",
        *flags,
    ]
    command = ["unshare", "--net", "sh", "-c", 'echo; read _; exec "$@"', "sh", *serve]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
    with subprocess.Popen(command, **pipes) as process:
        try:
            process.stdout.readline()
            ends = "10.0.0.9", f"10.0.0.{number}"
            with wire(f"port{number}", *ends, process.pid, BITS_A_SECOND, DELAY):
                process.stdin.write(b"\n")
                process.stdout.readline()
                yield
        finally:
            process.kill()


def run(work: Layer) -> None:
    import psutil
    import torch

    import shardwell as sw

    from ..table.layer import train

    def traffic() -> np.ndarray:
        links = psutil.net_io_counters(pernic=True)
        return np.mean([links[port][:2] for port in ("port1", "port2")], 0)

    torch.set_num_threads(1)
    os.environ.update(SHARDWELL_TOKEN=TOKEN, SHARDWELL_LOG="error")
    # The servers reach each other through this namespace.
    Path("/proc/sys/net/ipv4/ip_forward").write_text("1")
    with (
        server(1, "--servers", "2"),
        server(2, "--join", "10.0.0.1:7470"),
        sw.connect("10.0.0.1:7470", wire_dtype=work.variant.split("+")[0]) as cluster,
    ):
        before = traffic()
        figures = train(work, cluster, [])
        steps_a_second = figures["ids_per_s"] / work.batches[0].size
        up, down = (traffic() - before) / len(work.batches) * steps_a_second * 8 / BITS_A_SECOND
    report(**figures, up=up, down=down)


def main() -> None:
    runs = {name: [] for name in WAYS}
    with tempfile.TemporaryDirectory() as folder:
        np.save(path := Path(folder, "batches.npy"), SHAPE.draw())
        for _ in range(ROUNDS):
            for name, (variant, tolerance) in WAYS.items():
                runs[name].append(measure(None, "transport.link", variant, DIM, path))
                if not (error := runs[name][-1]["error"]) < tolerance:
                    raise SystemExit(f"{name} ended with wrong rows: they are off by {error}")
    rows = []
    for name, found in runs.items():
        rate, up, down = (
            statistics.median(run[it] for run in found) for it in ("ids_per_s", "up", "down")
        )
        rows.append([name, f"{rate / 1e6:.2f}", f"{up:.0%}", f"{down:.0%}"])
    header = ["", "M ids/s", "of a link, to the server", "from it"]
    table(f"Two servers behind 1 Gbit/s, median of {ROUNDS} runs:", header, rows)


if __name__ == "__main__":
    isolate()
    run(Layer.from_arguments())

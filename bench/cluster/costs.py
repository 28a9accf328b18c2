"""Where the client's and the server's CPU time goes, by `perf`."""

import collections
import os
import re
import shutil
import signal
import subprocess
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import shardwell as sw

from ..driver import table
from ..graph.sampler import Sampler
from ..table.trainer import Trainer
from ..table.workload import STEPS, WARMUP, draw_batches, draw_gradient

SAMPLES_A_SECOND, BATCHES = 5000, 1000
# The first that matches a sample's thread, symbol and file names it.
COSTS = {
    "first touch of new memory": r"shardwell-pages|init_pages|clear_(huge_)?page|_fault",
    "the kernel: sockets and switches": r"\[kernel",
    "the store": r"shardwell_store::|shardwell-(io|rows|help) .*core::iter",
    "deduplication": r"table::distinct",
    "building the output": r"pooling::pool",
    "summing the gradient": r"pooling::unpool",
    "checks, routing, copies and the rest": r"_native|libc\.so",
    "Python and PyTorch": r"",
}


def profile(work: Callable[[], object], steps: int, server: int) -> dict[str, float]:
    """The milliseconds of each cost in a step."""
    with tempfile.TemporaryDirectory() as folder:
        path, pids = Path(folder, "samples"), f"{os.getpid()},{server}"
        command = ["perf", "record", "-q", "-F", str(SAMPLES_A_SECOND), "-o", path, "-p", pids]
        with subprocess.Popen(command) as recorder:
            time.sleep(1)  # It does not say when it has attached.
            work()
            recorder.send_signal(signal.SIGINT)
        command = ["perf", "script", "-i", path, "-F", "comm,ip,sym,dso"]
        samples = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    counts = collections.Counter(
        next(name for name, pattern in COSTS.items() if re.search(pattern, sample))
        for sample in samples.splitlines()
    )
    return {name: counts[name] / SAMPLES_A_SECOND / steps * 1e3 for name in COSTS}


def training(dim: int) -> dict[str, float]:
    with sw.local_cluster() as local, local.connect() as cluster:
        trainer, batches = Trainer(cluster, draw_gradient(dim)), draw_batches()
        trainer.train(batches[:WARMUP])
        return profile(lambda: trainer.train(batches[WARMUP:]), STEPS, local.pids[0])


def sampling() -> dict[str, float]:
    with sw.local_cluster() as local, local.connect() as cluster:
        sampler = Sampler(cluster)
        return profile(lambda: sampler.sample(BATCHES), BATCHES, local.pids[0])


def main() -> None:
    if shutil.which("perf") is None:
        return print("\nThe costs of a step need `perf`.")
    columns = [training(16), training(64), sampling()]
    lines = [[name, *(f"{it[name]:.2f}" for it in columns)] for name in COSTS]
    lines.append(["all", *(f"{sum(it.values()):.2f}" for it in columns)])
    header = ["", "training, dim 16", "training, dim 64", "two-hop sampling"]
    table("CPU ms a step, in the client and the server together:", header, lines)

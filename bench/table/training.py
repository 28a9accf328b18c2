"""Training throughput on one table, beside the peers."""

import statistics
import tempfile
from pathlib import Path

import numpy as np

from ..driver import measure, table
from .workload import draw_batches

DIMS = (16, 64)
ROUNDS = 5
TOLERANCE = 1e-5
AHEAD, PLAIN = "Shardwell with `prefetch`", "Shardwell without"
# Each has a peer's environment or none, a module, and a variant.
CONTENDERS = {
    AHEAD: (None, "table.ours", "prefetch"),
    PLAIN: (None, "table.ours", "torch"),
    "Shardwell with `prefetch`, rows made beforehand": (None, "table.ours", "existing"),
    "FBGEMM in process, one thread": ("torch", "peers.fbgemm", "1"),
    "FBGEMM in process, two threads": ("torch", "peers.fbgemm", "2"),
    "torch RPC server, tuned": ("torch", "peers.rpc", "tuned"),
    "Paddle's parameter server": ("paddle", "peers.paddle_sparse", "async"),
}


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        batches = Path(folder, "batches.npy")
        np.save(batches, draw_batches())
        for dim in DIMS:
            compare(dim, batches)


def compare(dim: int, batches: Path) -> None:
    runs = {name: [] for name in CONTENDERS}
    # Taking turns spreads the machine's slow spells over all of them.
    for _ in range(ROUNDS):
        for name, (environment, module, variant) in CONTENDERS.items():
            runs[name].append(measure(environment, module, variant, dim, batches))
            if not (error := runs[name][-1]["error"]) < TOLERANCE:
                raise SystemExit(f"{name} ended with wrong rows: they are off by {error}")

    rates = {name: sorted(run["ids_per_s"] / 1e6 for run in runs[name]) for name in runs}
    medians = {name: statistics.median(rates[name]) for name in rates}

    rows = []
    for name, (environment, *_) in CONTENDERS.items():
        times = [medians[ours] / medians[name] for ours in (AHEAD, PLAIN)]
        ratios = [f"{it:.2f}x" if environment else "" for it in times]
        cpu = statistics.median(run["cpu_ms_per_step"] for run in runs[name])
        spread = f"{rates[name][0]:.2f} to {rates[name][-1]:.2f}"
        rows.append([name, f"{medians[name]:.2f}", spread, f"{cpu:.0f}", *ratios])
    header = ["", "M ids/s", "range", "CPU ms a step", "with `prefetch`", "without"]
    table(f"Dim {dim}, median of {ROUNDS} runs:", header, rows)

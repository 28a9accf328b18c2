"""Training throughput, beside the peers."""

import statistics
import tempfile
from pathlib import Path

import numpy as np

from .driver import measure, table, verdict
from .workload import draw_batches

DIMS = (16, 64)
ROUNDS = 5
TOLERANCE = 1e-5
OURS = "Shardwell, `shardwell.torch`"
# Each has an environment, a module, a variant, and how many times faster Shardwell should be.
CONTENDERS = {
    OURS: (None, "ours", "torch", None),
    "Shardwell, `shardwell.torch` with `prefetch`": (None, "ours", "prefetch", None),
    "Shardwell, `shardwell.torch`, rows made beforehand": (None, "ours", "existing", None),
    "Shardwell, `pull` and `push` from NumPy": (None, "ours", "numpy", None),
    "FBGEMM, in process, one thread": ("torch", "peers.fbgemm", "1", 1),
    "FBGEMM, in process, two threads": ("torch", "peers.fbgemm", "2", None),
    "torch RPC server, tuned": ("torch", "peers.rpc", "tuned", 2),
    "Paddle's parameter server": ("paddle", "peers.paddle_sparse", "async", 5),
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
        for name, (environment, module, variant, _) in CONTENDERS.items():
            runs[name].append(measure(environment, module, variant, dim, batches))
            if not (error := runs[name][-1]["error"]) < TOLERANCE:
                raise SystemExit(f"{name} ended with wrong rows: they are off by {error}")

    rates = {name: sorted(run["ids_per_s"] / 1e6 for run in runs[name]) for name in runs}
    rows = []
    for name, (environment, _, _, target) in CONTENDERS.items():
        rate = statistics.median(rates[name])
        ratio = statistics.median(rates[OURS]) / rate
        rows.append(
            [
                name,
                f"{rate:.2f}",
                f"{rates[name][0]:.2f} to {rates[name][-1]:.2f}",
                f"{statistics.median(run['cpu_ms_per_step'] for run in runs[name]):.0f}",
                verdict(f"{ratio:.2f}x", ratio >= (target or 0)) if environment else "",
                f"{target}x" if target else "",
            ]
        )
    header = ["", "M ids/s", "range", "CPU ms a step", "Shardwell is", "target"]
    table(f"Dim {dim}, median of {ROUNDS} runs:", header, rows)

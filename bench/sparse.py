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
AHEAD, PLAIN = "Shardwell with `prefetch`", "Shardwell without"
TABLES = "Shardwell with `prefetch`, 26 tables"
# Each has an environment, a module, a variant, and how many times faster Shardwell should be, with
# `prefetch` and without.
CONTENDERS = {
    AHEAD: (None, "ours", "prefetch", None),
    PLAIN: (None, "ours", "torch", None),
    "Shardwell with `prefetch`, rows made beforehand": (None, "ours", "existing", None),
    TABLES: (None, "ours", "tables", None),
    "FBGEMM in process, one thread": ("torch", "peers.fbgemm", "1", (1.5, 1)),
    "FBGEMM in process, two threads": ("torch", "peers.fbgemm", "2", (1.5, 0)),
    "torch RPC server, tuned": ("torch", "peers.rpc", "tuned", (3, 2)),
    "Paddle's parameter server": ("paddle", "peers.paddle_sparse", "async", (0, 5)),
}
KEPT_BY_TABLES = 0.8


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
    medians = {name: statistics.median(rates[name]) for name in rates}

    def ratio(ours: str, theirs: str, target: float) -> str:
        times = medians[ours] / medians[theirs]
        return verdict(f"{times:.2f}x" + (f" of {target}x" if target else ""), times >= target)

    rows = []
    for name, (*_, targets) in CONTENDERS.items():
        ratios = map(ratio, (AHEAD, PLAIN), [name] * 2, targets) if targets else ("", "")
        cpu = statistics.median(run["cpu_ms_per_step"] for run in runs[name])
        spread = f"{rates[name][0]:.2f} to {rates[name][-1]:.2f}"
        rows.append([name, f"{medians[name]:.2f}", spread, f"{cpu:.0f}", *ratios])
    header = ["", "M ids/s", "range", "CPU ms a step", "with `prefetch`, and its target", "without"]
    table(f"Dim {dim}, median of {ROUNDS} runs:", header, rows)
    kept = medians[TABLES] / medians[AHEAD]
    text = (
        f"26 tables keep {kept:.0%} of one table's throughput, for a target of {KEPT_BY_TABLES:.0%}"
    )
    print(f"\n{verdict(text, kept >= KEPT_BY_TABLES)}.")

"""Training on many tables with a data folder, beside the same in memory and beside Redis."""

import statistics
import tempfile
from pathlib import Path

import numpy as np

from ..driver import measure, table
from ..table.many import DIMS, TOLERANCE
from ..table.shapes import SHAPES
from .disk import write_rate

ROUNDS = 3


def checked(*arguments: object) -> dict[str, float]:
    run = measure(*arguments)
    if not run["error"] < TOLERANCE:
        raise SystemExit(f"{arguments} ended with wrong rows: they are off by {run['error']}")
    return run


def compare(dim: int, path: Path) -> list[str]:
    runs = {variant: [] for variant in ("memory", "second", "always")}
    disk = []
    for turn in range(ROUNDS):
        disk.append(write_rate())
        for variant, its in runs.items():
            if variant != "always" or turn == 0:
                its.append(checked(None, "wal.layer", variant, dim, path))
    memory, durable, always = (
        statistics.median(run["ids_per_s"] for run in its) / 1e6 for its in runs.values()
    )
    logged = statistics.median(run["bytes_per_s"] for run in runs["second"])
    redis = checked("redis", "peers.redis_layer", "everysec", dim, path)["ids_per_s"] / 1e6
    return [
        f"{memory:.2f}",
        f"{durable:.2f} ({durable / memory:.0%})",
        f"{logged / 1e6:.0f} ({logged / statistics.median(disk):.0%})",
        f"{always:.2f}",
        f"{redis:.2f}",
    ]


def main() -> None:
    rows = []
    with tempfile.TemporaryDirectory() as folder:
        for name, shape in SHAPES.items():
            np.save(path := Path(folder, "batches.npy"), shape.draw())
            rows += [[f"{name}, dim {dim}", *compare(dim, path)] for dim in DIMS]
    header = ["in memory", "with a folder", "its log, MB/s (of the disk's)", "`--sync always`"]
    table(f"26 tables, M ids/s, median of {ROUNDS} runs:", ["", *header, "Redis"], rows)

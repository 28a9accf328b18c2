"""Training throughput on many tables, beside FBGEMM and PyTorch."""

import statistics
import tempfile
from pathlib import Path

import numpy as np

from ..driver import measure, table
from .shapes import SHAPES, WIDE

DIMS = (16, 64)
ROUNDS = 3
# A sum that nearly cancels can change its sign in float32, and Adagrad makes a step of any size.
TOLERANCE = 1e-3
FBGEMM, SPARSE, OURS = "FBGEMM", "`nn.EmbeddingBag(sparse=True)`", "`EmbeddingBagCollection`"
PEERS = {FBGEMM: "fbgemm", SPARSE: "sparse"}
# Each has a variant, and the peer that it is compared with.
WAYS = {
    OURS: ("packed", FBGEMM),
    "on rows made beforehand": ("existing", FBGEMM),
    "with `prefetch`": ("prefetch", FBGEMM),
    "over TCP": ("tcp", FBGEMM),
    "on the private server": ("private", FBGEMM),
    "`EmbeddingCollection` and `torch.cat`": ("dict", FBGEMM),
    "26 converted modules": ("separate", SPARSE),
}


def rates(runs: dict[str, tuple[str | None, str, str, int, Path]]) -> dict[str, float]:
    """Each one's median, in millions of ids a second."""
    found = {name: [] for name in runs}
    # Taking turns spreads the machine's slow spells over all of them.
    for _ in range(ROUNDS):
        for name, arguments in runs.items():
            run = measure(*arguments)
            if not run["error"] < TOLERANCE:
                raise SystemExit(f"{name} ended with wrong rows: they are off by {run['error']}")
            found[name].append(run["ids_per_s"] / 1e6)
    return {name: statistics.median(its) for name, its in found.items()}


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        paths = {name: Path(folder, f"{at}.npy") for at, name in enumerate(SHAPES)}
        for name, path in paths.items():
            np.save(path, SHAPES[name].draw())
        np.save(wide := Path(folder, "wide.npy"), WIDE.draw())
        for dim in DIMS:
            compare(dim, paths, wide)


def compare(dim: int, paths: dict[str, Path], wide: Path) -> None:
    columns = []
    for path in paths.values():
        runs = {name: ("torch", "peers.layer", it, dim, path) for name, it in PEERS.items()}
        runs |= {name: (None, "table.layer", it, dim, path) for name, (it, _) in WAYS.items()}
        if not columns:
            runs["wide"] = (None, "table.layer", "packed", dim, wide)
        columns.append(rates(runs))
    rows = [[name, *(f"{it[name]:.2f}" for it in columns)] for name in PEERS]
    for name, (_, peer) in WAYS.items():
        rows.append([name, *(f"{it[name]:.2f} ({it[name] / it[peer]:.2f}x)" for it in columns)])
    table(f"26 tables of dim {dim}, M ids/s, median of {ROUNDS} runs:", ["", *paths], rows)
    kept = columns[0]["wide"] / columns[0][OURS]
    print(f"\n{WIDE.tables} tables at batch {WIDE.batch} keep {kept:.0%} of the first column.")

"""What each dtype of an export costs on MovieLens, and how fast a large one is written and read."""

import argparse
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

import shardwell as sw

from ..driver import ROOT, table, take_turns

sys.path.append(str(ROOT / "examples"))
DTYPES = ["float32", "float16", "int8", "int4"]
ROWS, DIM, PULLED = 1_000_000, 64, 500


def accuracy(folder: Path) -> dict[str, float]:
    """The test RMSE of the example's model: from the live tables, and from each dtype's exports."""
    import movielens
    import movielens_data
    import torch

    ratings = movielens_data.packaged()
    users, movies, stars = map(torch.tensor, (ratings.users, ratings.movies, ratings.stars))
    test = torch.arange(len(stars)) % 5 == 4
    with sw.connect() as cluster, cluster.job() as job:
        model = movielens.Factorisation(cluster, 16, "float32", 0.1, stars[~test].mean().item())
        options = argparse.Namespace(checkpoint=None, epochs=10, mode="sync")
        movielens.train(job, model, [users[~test], movies[~test], stars[~test]], options)

        def rmse(tables: dict[str, sw.SparseTable] | dict[str, sw.Export]) -> float:
            rows = {
                name: it.pull((users if "user" in name else movies)[test], missing="zeros")
                for name, it in tables.items()
            }
            terms = np.hstack([rows["user"] * rows["movie"], rows["user_bias"], rows["movie_bias"]])
            errors = model.mean + terms.sum(1, dtype=float) - stars[test].numpy()
            return float(np.sqrt(np.square(errors).mean()))

        live = {name: module.table for name, module in model.rows.items()}
        figures = {"live": rmse(live)}
        for dtype in DTYPES:
            paths = {name: folder / f"{name}.safetensors" for name in live}
            for name, path in paths.items():
                live[name].export(path, dtype)
            figures[dtype] = rmse({name: sw.open_export(path) for name, path in paths.items()})
    return figures


def speed(rows: sw.SparseTable, path: Path, dtype: str) -> list[str]:
    start = time.perf_counter()
    rows.export(path, dtype)
    written = time.perf_counter() - start
    export, batches = (
        sw.open_export(path),
        np.random.default_rng(1).integers(0, ROWS, (400, PULLED)),
    )
    export.verify()
    if np.abs(export.pull(batches[0]) - rows.pull(batches[0])).max() > 0.4:
        raise SystemExit(f"the export in {dtype} has wrong rows")

    def pull() -> None:
        for ids in batches:
            export.pull(ids)

    opening, pulling = take_turns(lambda: sw.open_export(path), pull)
    size, rate = path.stat().st_size / ROWS, batches.size / pulling
    return [f"{size:.1f}", f"{written:.2f}", f"{opening * 1e3:.2f}", f"{rate / 1e6:.1f}"]


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        figures = accuracy(Path(folder))
        lines = [
            [it, f"{rmse:.5f}", f"{rmse - figures['live']:+.5f}"] for it, rmse in figures.items()
        ]
        table("MovieLens, with all four tables in one dtype:", ["", "test RMSE", "change"], lines)

        with sw.local_cluster() as local, local.connect() as cluster:
            rows, generator = cluster.sparse_table("t", DIM), np.random.default_rng(0)
            for ids in np.array_split(np.arange(ROWS), 20):
                rows.assign(ids, generator.standard_normal((len(ids), DIM), np.float32))
            lines = [[it, *speed(rows, Path(folder) / "t.safetensors", it)] for it in DTYPES]
        header = ["", "bytes a row", "writing, s", "opening, ms", f"pulls of {PULLED}, M rows/s"]
        table(f"An export of {ROWS:,} rows of dim {DIM}, from a live table:", header, lines)

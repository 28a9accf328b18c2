"""DeepFM (Guo et al., 2017), a click model, on a CSV or Parquet file of categorical columns.

python examples/deepfm.py clicks.csv
python examples/deepfm.py day_0.gz  # Criteo's click logs
shardwell run --servers 2 --workers 4 examples/deepfm.py clicks.parquet
"""

import argparse
from collections.abc import Iterator
from pathlib import Path

import clicks_data
import numpy as np
import torch
from torch import nn
from tqdm import tqdm

import shardwell as sw
from shardwell.torch import Embedding, EmbeddingCollection, Optimizer

BATCH = 512


class DeepFM(nn.Module):
    """A weight for each value, every pair of their vectors' products, and a network on top."""

    def __init__(self, cluster: sw.Cluster, columns: int, dim: int) -> None:
        super().__init__()
        adagrad = sw.Adagrad(lr=0.05)
        vectors = cluster.sparse_table("vectors", dim, optimizer=adagrad)
        weights = cluster.sparse_table("weights", 1, optimizer=adagrad, init=sw.Constant(0))
        self.rows = EmbeddingCollection(
            {"vectors": Embedding(vectors), "weights": Embedding(weights)}
        )
        self.deep = nn.Sequential(
            nn.Flatten(), nn.Linear(columns * dim, 64), nn.ReLU(), nn.Linear(64, 1)
        )

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        vectors, weights = self.rows({"vectors": ids, "weights": ids}).values()
        pairs = (vectors.sum(1).square() - vectors.square().sum(1)).sum(1) / 2
        return weights.sum((1, 2)) + pairs + self.deep(vectors).squeeze(1)


def share(
    arguments: argparse.Namespace, job: sw.Job, test: bool
) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
    """This rank's batches. Every fifth row of each is for testing."""
    for number, batch in enumerate(clicks_data.batches(arguments.file, arguments.label, BATCH)):
        ids, labels = map(torch.from_numpy, batch)
        chosen = (torch.arange(len(ids)) % 5 == 4) == test
        if number % job.size == job.rank and chosen.any():
            yield ids[chosen], labels[chosen]


def area_under_curve(scores: np.ndarray, labels: np.ndarray) -> float:
    others = np.sort(scores[labels == 0])
    beaten = sum(np.searchsorted(others, scores[labels == 1], side) for side in ("left", "right"))
    return beaten.mean() / (2 * len(others))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("file", type=Path, help="every column but the label is a category")
    parser.add_argument("--label", help="the column of 0 and 1, if it is not label or click")
    parser.add_argument("--dim", type=int, default=8)
    parser.add_argument("--epochs", type=int, default=2)
    arguments = parser.parse_args()
    first = next(clicks_data.batches(arguments.file, arguments.label, 5), None)
    if first is None or len(first[0]) < 5:
        raise clicks_data.DataError(f"{arguments.file} has too few rows to hold every fifth out")

    torch.manual_seed(0)
    with sw.connect() as cluster, cluster.job(mode="sync") as job:
        model = DeepFM(cluster, first[0].shape[1], arguments.dim)
        optimizer = Optimizer(model, dense=sw.Adam(lr=1e-3), job=job)
        for epoch in range(arguments.epochs):
            batches = share(arguments, job, test=False)
            for ids, labels in tqdm(
                batches, f"epoch {epoch + 1}", unit=" steps", disable=job.rank > 0
            ):
                loss = nn.functional.binary_cross_entropy_with_logits(model(ids), labels)
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
        # Ranks can have different numbers of batches, so the last steps may be without this one.
        job.finish()
        job.barrier()

        model.eval()
        with torch.no_grad():
            tested = [
                torch.stack([model(ids), labels])
                for ids, labels in share(arguments, job, test=True)
            ]
        with cluster.job("test") as testers:
            gathered = testers.gather("tested", torch.cat([torch.zeros(2, 0), *tested], 1))
    scores, labels = np.concatenate(list(gathered.values()), 1)
    if job.rank == 0:
        loss = np.mean(np.logaddexp(0, scores) - scores * labels)
        area = f", AUC {area_under_curve(scores, labels):.4f}" if 0 < labels.mean() < 1 else ""
        print(f"{len(labels):,} test rows: log loss {loss:.4f}{area}")


if __name__ == "__main__":
    try:
        main()
    except (clicks_data.DataError, sw.ShardwellError) as error:
        raise SystemExit(f"error: {error}") from None

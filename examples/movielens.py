"""Matrix factorisation on MovieLens, with every parameter in Shardwell tables.

python examples/movielens.py [ratings.csv]
shardwell run --servers 2 --workers 4 examples/movielens.py [ratings.csv]
"""

import argparse
from collections.abc import Iterator
from pathlib import Path

import movielens_data
import torch
from tqdm import tqdm

import shardwell as sw
from shardwell.torch import Embedding, EmbeddingCollection, Optimizer, restore, save

BATCH = 1024
PENALTY = 0.1
# A movie with fewer ratings is mostly noise, and is not recommended.
LEAST_RATINGS = 20
MODES = {"sync": "sync", "async": "async", "bounded": sw.Bounded(2), "geo": sw.Geo(2)}


class Factorisation(torch.nn.Module):
    """The mean rating, plus a bias for the user and the movie, plus their vectors' product."""

    def __init__(self, cluster: sw.Cluster, dim: int, dtype: str, lr: float, mean: float) -> None:
        super().__init__()
        adagrad, zero = sw.Adagrad(lr), sw.Constant(0)
        tables = [
            cluster.sparse_table("user", dim, optimizer=adagrad, dtype=dtype),
            cluster.sparse_table("movie", dim, optimizer=adagrad, dtype=dtype),
            cluster.sparse_table("user_bias", 1, optimizer=adagrad, dtype=dtype, init=zero),
            cluster.sparse_table("movie_bias", 1, optimizer=adagrad, dtype=dtype, init=zero),
        ]
        self.rows = EmbeddingCollection({table.name: Embedding(table) for table in tables})
        self.mean = mean

    def forward(self, users: torch.Tensor, movies: torch.Tensor) -> tuple[torch.Tensor, ...]:
        """The predicted ratings, and the vectors' mean squared norm."""
        rows = self.rows({"user": users, "movie": movies, "user_bias": users, "movie_bias": movies})
        biases = (rows["user_bias"] + rows["movie_bias"]).squeeze(1)
        norms = (rows["user"].square() + rows["movie"].square()).sum(1)
        return self.mean + biases + (rows["user"] * rows["movie"]).sum(1), norms.mean()


def my_batches(job: sw.Job, mode: str, count: int, epoch: int) -> Iterator[torch.Tensor]:
    """In sync, a part of every batch, so that any number of workers trains the same model."""
    shuffled = torch.randperm(count, generator=torch.Generator().manual_seed(epoch))
    for number, batch in enumerate(shuffled.split(BATCH)):
        if mode == "sync":
            yield batch[job.rank :: job.size]
        elif number % job.size == job.rank:
            yield batch


def train(
    job: sw.Job, model: Factorisation, data: list[torch.Tensor], arguments: argparse.Namespace
) -> None:
    (users, movies, stars), url, epochs = data, arguments.checkpoint, arguments.epochs
    optimizer, first = Optimizer(model, job=job), 0
    if url and (checkpoint := restore(job, url, model, optimizer, missing_ok=True)):
        first = min(int(checkpoint.extra), epochs)
        print(f"resuming after epoch {int(checkpoint.extra)}")
    for epoch in tqdm(
        range(first, epochs), initial=first, total=epochs, unit="epoch", disable=job.rank > 0
    ):
        for batch in my_batches(job, arguments.mode, len(stars), epoch):
            optimizer.zero_grad()
            if len(batch):
                predicted, norm = model(users[batch], movies[batch])
                (torch.nn.functional.mse_loss(predicted, stars[batch]) + PENALTY * norm).backward()
            optimizer.step()
        if url:
            save(job, url, model, optimizer, extra=b"%d" % (epoch + 1), keep=2)


def recommend(
    cluster: sw.Cluster, model: Factorisation, users: torch.Tensor, movies: torch.Tensor
) -> dict[int, float]:
    """The best five movies that the first user has not rated, with their predicted ratings."""
    user = users[:1]
    candidates, counts = movies.unique(return_counts=True)
    candidates = candidates[counts >= min(LEAST_RATINGS, counts.max() // 2)]
    rows = model.rows(
        {"user": user, "user_bias": user, "movie": candidates, "movie_bias": candidates}
    )
    # With the bias as one more column, a movie's part in a rating is a single dot product.
    catalogue = cluster.sparse_table("movie_catalogue", rows["movie"].shape[1] + 1, replace=True)
    catalogue.assign(candidates, torch.cat([rows["movie"], rows["movie_bias"]], dim=1))
    query = torch.cat([rows["user"][0], torch.ones(1)])
    best, scores = catalogue.search(query, 5, exclude=movies[users == user])
    cluster.drop(catalogue.name)
    ratings = model.mean + rows["user_bias"].item() + scores
    return dict(zip(best.tolist(), ratings.tolist(), strict=True))


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return int(text)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("ratings", nargs="?", type=Path, help="u.data, ratings.dat or a CSV")
    parser.add_argument("--dim", type=positive, default=16)
    parser.add_argument("--epochs", type=positive, default=10)
    parser.add_argument("--mode", choices=MODES, default="sync", help="for several workers")
    parser.add_argument("--dtype", choices=["float32", "float16", "bfloat16"], default="float32")
    parser.add_argument("--checkpoint", metavar="URL", help="save each epoch here, and resume")
    arguments = parser.parse_args()
    if arguments.ratings:
        ratings = movielens_data.from_file(arguments.ratings)
    else:
        ratings = movielens_data.packaged()

    users, movies, stars = map(torch.tensor, (ratings.users, ratings.movies, ratings.stars))
    test = torch.arange(len(stars)) % 5 == 4
    with sw.connect() as cluster, cluster.job(mode=MODES[arguments.mode]) as job:
        servers = len(cluster.status()["servers"])
        if job.rank == 0:
            if not arguments.ratings:
                print("MovieLens, by GroupLens (Harper and Konstan, 2015), for non-commercial use")
            print(f"{len(stars):,} ratings, {servers} server{'s' * (servers > 1)}", end="")
            print(f", {job.size} workers, {arguments.mode}" if job.size > 1 else "")
        # Geo averages the workers' changes, so a row that one alone saw moves that much less.
        lr = 0.1 * (job.size if arguments.mode == "geo" else 1)
        model = Factorisation(
            cluster, arguments.dim, arguments.dtype, lr, stars[~test].mean().item()
        )
        train(job, model, [users[~test], movies[~test], stars[~test]], arguments)
        job.finish()
        if job.rank > 0:
            return
        job.barrier()  # Until the others have finished too.

        model.eval()  # Users and movies that training never saw now read as zeros.
        with torch.no_grad():
            predicted, _ = model(users[test], movies[test])
            print(f"test RMSE {(predicted - stars[test]).square().mean().sqrt():.4f}")
            print("recommended to the first user:")
            for movie, rating in recommend(cluster, model, users, movies).items():
                print(f"  {rating:.2f}  {ratings.titles.get(movie, f'movie {movie}')}")


if __name__ == "__main__":
    try:
        main()
    except (movielens_data.DataError, sw.ShardwellError) as error:
        raise SystemExit(f"error: {error}") from None

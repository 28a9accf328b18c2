"""Matrix factorisation on MovieLens, with every parameter in Shardwell tables.

python examples/movielens.py [ratings.csv]
shardwell run --servers 2 examples/movielens.py [ratings.csv]
"""

import argparse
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


class Factorisation(torch.nn.Module):
    """The mean rating, plus a bias for the user and the movie, plus their vectors' product."""

    def __init__(self, cluster: sw.Cluster, dim: int, dtype: str, mean: float) -> None:
        super().__init__()
        adagrad, zero = sw.Adagrad(lr=0.1), sw.Constant(0)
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


def train(
    cluster: sw.Cluster,
    model: Factorisation,
    data: list[torch.Tensor],
    epochs: int,
    url: str | None,
) -> None:
    users, movies, stars = data
    optimizer = Optimizer(model)
    first = 0
    if url and (checkpoint := restore(cluster, url, model, optimizer, missing_ok=True)):
        first = min(int(checkpoint.extra), epochs)
        print(f"resuming after epoch {int(checkpoint.extra)}")
    total, done = epochs * len(stars), first * len(stars)
    with tqdm(total=total, initial=done, unit=" ratings", unit_scale=True) as progress:
        for epoch in range(first, epochs):
            torch.manual_seed(epoch)  # A resumed run then sees the same batches.
            progress.set_description(f"epoch {epoch + 1}/{epochs}", refresh=False)
            for batch in torch.randperm(len(stars)).split(BATCH):
                predicted, norm = model(users[batch], movies[batch])
                loss = torch.nn.functional.mse_loss(predicted, stars[batch]) + PENALTY * norm
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
                progress.update(len(batch))
            if url:
                save(cluster, url, model, optimizer, extra=b"%d" % (epoch + 1), keep=2)


def recommend(model: Factorisation, users: torch.Tensor, movies: torch.Tensor) -> dict[int, float]:
    """The best five movies that the first user has not rated, with their predicted ratings."""
    candidates, counts = movies.unique(return_counts=True)
    unseen = ~torch.isin(candidates, movies[users == users[0]])
    candidates = candidates[unseen & (counts >= min(LEAST_RATINGS, counts.max() // 2))]
    predicted, _ = model(users[0].expand_as(candidates), candidates)
    best = predicted.topk(min(5, len(candidates)))
    return dict(zip(candidates[best.indices].tolist(), best.values.tolist(), strict=True))


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return int(text)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("ratings", nargs="?", type=Path, help="a CSV of userId, movieId, rating")
    parser.add_argument("--dim", type=positive, default=16)
    parser.add_argument("--epochs", type=positive, default=10)
    parser.add_argument("--dtype", choices=["float32", "float16", "bfloat16"], default="float32")
    parser.add_argument("--checkpoint", metavar="URL", help="save each epoch here, and resume")
    arguments = parser.parse_args()
    if arguments.ratings:
        ratings = movielens_data.from_csv(arguments.ratings)
    else:
        print("MovieLens, by GroupLens (Harper and Konstan, 2015), for non-commercial use")
        ratings = movielens_data.packaged()

    users, movies, stars = map(torch.tensor, (ratings.users, ratings.movies, ratings.stars))
    test = torch.arange(len(stars)) % 5 == 4
    with sw.connect() as cluster:
        servers = len(cluster.status()["servers"])
        print(f"{len(stars):,} ratings, {servers} server{'s' * (servers > 1)}")
        model = Factorisation(cluster, arguments.dim, arguments.dtype, stars[~test].mean().item())
        data = [users[~test], movies[~test], stars[~test]]
        train(cluster, model, data, arguments.epochs, arguments.checkpoint)

        model.eval()  # Users and movies that training never saw now read as zeros.
        with torch.no_grad():
            predicted, _ = model(users[test], movies[test])
            print(f"test RMSE {(predicted - stars[test]).square().mean().sqrt():.4f}")
            print("recommended to the first user:")
            for movie, rating in recommend(model, users, movies).items():
                print(f"  {rating:.2f}  {ratings.titles.get(movie, f'movie {movie}')}")


if __name__ == "__main__":
    try:
        main()
    except (movielens_data.DataError, sw.ShardwellError) as error:
        raise SystemExit(f"error: {error}") from None

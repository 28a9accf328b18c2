"""A two-tower retrieval model that trains on MovieLens while a follower answers its queries.

python examples/two_tower.py [ratings.csv]
"""

import argparse
import contextlib
import os
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import movielens_data
import numpy as np
import torch
from numpy.typing import NDArray

import shardwell as sw
from shardwell.torch import Embedding, Optimizer

BATCH, DIM, K = 1024, 32, 20
TEMPERATURE = 0.2
TABLES = ["user", "movie"]

Ids = NDArray[np.int64]


class Towers(torch.nn.Module):
    """A vector for each user and each movie. Their cosine says how well the two go together."""

    def __init__(self, cluster: sw.Cluster) -> None:
        super().__init__()
        tables = (cluster.sparse_table(name, DIM, optimizer=sw.Adagrad(0.02)) for name in TABLES)
        self.user, self.movie = map(Embedding, tables)

    def forward(self, users: torch.Tensor, movies: torch.Tensor) -> torch.Tensor:
        """Every user's score for every movie."""
        unit = torch.nn.functional.normalize
        return unit(self.user(users)) @ unit(self.movie(movies)).T / TEMPERATURE


def train(model: Towers, users: Ids, movies: Ids, epochs: int) -> None:
    """The other movies of a batch are a user's negatives."""
    _, places, counts = np.unique(movies, return_inverse=True, return_counts=True)
    data = [torch.tensor(it) for it in (users, movies, np.log(counts[places], dtype=np.float32))]
    optimizer = Optimizer(model)
    for epoch in range(epochs):
        shuffled = torch.randperm(len(users), generator=torch.Generator().manual_seed(epoch))
        for batch in shuffled.split(BATCH):
            user, movie, popularity = (it[batch] for it in data)
            optimizer.zero_grad()
            # Popular movies are negatives more often, which this makes up for.
            scores = model(user, movie) - popularity
            torch.nn.functional.cross_entropy(scores, torch.arange(len(batch))).backward()
            optimizer.step()


class Test:
    """For each user, the movies that training saw and those that were held out."""

    def __init__(self, users: Ids, movies: Ids, is_held: NDArray[np.bool_]) -> None:
        self.users = np.unique(users[is_held])
        self.seen, self.held = (self.by_user(users[it], movies[it]) for it in (~is_held, is_held))

    def by_user(self, users: Ids, movies: Ids) -> list[Ids]:
        order = np.argsort(users)
        bounds = (np.searchsorted(users[order], self.users, side) for side in ("left", "right"))
        return [movies[order[start:end]] for start, end in zip(*bounds, strict=True)]

    def recall(self, recommended: list[Ids]) -> float:
        pairs = zip(self.held, recommended, strict=True)
        return float(np.mean([np.isin(held, best).mean() for held, best in pairs]))

    def ask(self, cluster: sw.Cluster) -> float:
        """What a service does: it looks users up, and searches the movies for the nearest."""
        user, movie = map(cluster.sparse_table, TABLES)
        best, _ = movie.search(user.pull(self.users), K, "cosine", exclude=self.seen)
        return self.recall(list(best))


@contextlib.contextmanager
def following(address: str, token: str) -> Iterator[str]:
    """Starts a follower, and gives its address."""
    command = [sys.executable, "-m", "shardwell", "serve", "--listen", "127.0.0.1:0"]
    command += ["--follow", address, "--tables", ",".join(TABLES), "--dtype", "int8"]
    env = {**os.environ, "SHARDWELL_TOKEN": token, "SHARDWELL_LOG": "warn"}
    with subprocess.Popen(command, env=env, stdout=subprocess.PIPE, text=True) as follower:
        try:
            yield follower.stdout.readline().split()[-1]
        finally:
            follower.terminate()


def lag(follower: sw.Cluster) -> float:
    return follower.status()["servers"][0]["lag_seconds"]


def answer(follower: sw.Cluster, test: Test, trained: threading.Event) -> None:
    start = time.monotonic()
    while not trained.wait(1):
        print(f"{time.monotonic() - start:4.0f} s: recall@{K} {test.ask(follower):.3f}", end="")
        print(f", {lag(follower):.2f} s behind")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("ratings", nargs="?", type=Path, help="u.data, ratings.dat or a CSV")
    parser.add_argument("--epochs", type=int, default=5)
    arguments = parser.parse_args()
    if arguments.ratings:
        ratings = movielens_data.from_file(arguments.ratings)
    else:
        print("MovieLens, by GroupLens (Harper and Konstan, 2015), for non-commercial use")
        ratings = movielens_data.packaged()
    is_held = np.arange(len(ratings.users)) % 5 == 4
    test = Test(ratings.users, ratings.movies, is_held)
    users, movies = ratings.users[~is_held], ratings.movies[~is_held]

    with sw.local_cluster() as local, local.connect() as cluster:
        model = Towers(cluster)
        token = cluster.create_token("service", tables=TABLES)
        with (
            following(local.env["SHARDWELL_ADDRESS"], token) as address,
            sw.connect(address, token=token) as follower,
            ThreadPoolExecutor(1) as service,
        ):
            answering = service.submit(answer, follower, test, trained := threading.Event())
            try:
                train(model, users, movies, arguments.epochs)
            finally:
                trained.set()
            end = time.monotonic()
            answering.result()
            while time.monotonic() - end < lag(follower):
                time.sleep(0.01)
            print(f"recall@{K} on the follower, in 8 bits: {test.ask(follower):.3f}")
        print(f"recall@{K} on the training server: {test.ask(cluster):.3f}")
    ids, counts = np.unique(movies, return_counts=True)
    popular = ids[np.argsort(-counts, kind="stable")]
    baseline = test.recall([popular[~np.isin(popular, seen)][:K] for seen in test.seen])
    print(f"recall@{K} of the most rated movies: {baseline:.3f}")


if __name__ == "__main__":
    try:
        main()
    except (movielens_data.DataError, sw.ShardwellError) as error:
        raise SystemExit(f"error: {error}") from None

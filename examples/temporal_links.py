"""Predicts which film a MovieLens user rates next, from the ratings that came before.

shardwell run --servers 2 examples/temporal_links.py

The graph and the nodes' vectors are on the servers. Where pyg-lib is installed, the same model is
also trained on PyG's own loader.
"""

import argparse
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import movielens_data
import numpy as np
import torch
import torch_geometric
from torch_geometric.data import HeteroData
from torch_geometric.nn import HeteroConv, SAGEConv

import shardwell as sw
from shardwell import pyg
from shardwell.torch import convert

RATES, RATED_BY = ("user", "rates", "film"), ("film", "rev_rates", "user")
DIM = 32


def read_ratings() -> HeteroData:
    """With the ratings in the order of time."""
    ratings, times = movielens_data.packaged(), movielens_data.packaged_times()
    order, data = np.argsort(times, kind="stable"), HeteroData()
    ends = []
    for kind, ids in {"user": ratings.users, "film": ratings.movies}.items():
        known, positions = np.unique(ids[order], return_inverse=True)
        data[kind].num_nodes = len(known)
        ends.append(torch.from_numpy(positions))
    data[RATES].edge_index, data[RATED_BY].edge_index = torch.stack(ends), torch.stack(ends[::-1])
    data[RATES].time = data[RATED_BY].time = torch.from_numpy(times[order])
    return data


class Model(torch.nn.Module):
    def __init__(self, data: HeteroData) -> None:
        super().__init__()
        self.vectors = torch.nn.ModuleDict(
            {it: torch.nn.Embedding(data[it].num_nodes, DIM) for it in data.node_types}
        )
        for vectors in self.vectors.values():
            torch.nn.init.normal_(vectors.weight, std=0.05)
        self.layer = HeteroConv({it: SAGEConv(DIM, DIM) for it in data.edge_types})

    def forward(self, batch: HeteroData) -> torch.Tensor:
        """By how much each rated film outscores a random one."""
        x = {kind: vectors(batch[kind].n_id) for kind, vectors in self.vectors.items()}
        x = self.layer(x, batch.edge_index_dict)
        users, films = x["user"][batch["user"].src_index], x["film"]
        rated, other = films[batch["film"].dst_pos_index], films[batch["film"].dst_neg_index]
        return (users * (rated - other)).sum(1)


def train(cluster: sw.Cluster, data: HeteroData, loader: Callable[..., Any], epochs: int) -> str:
    """Trains on the first 80% of the ratings, and scores the rest."""

    def batches(links: slice, shuffle: bool) -> Any:
        return loader(
            num_neighbors=[20],
            edge_label_index=(RATES, data[RATES].edge_index[:, links]),
            # A second earlier, so that a rating is not among its own neighbours.
            edge_label_time=data[RATES].time[links] - 1,
            time_attr="time",
            temporal_strategy="last",
            neg_sampling="triplet",
            batch_size=1024,
            shuffle=shuffle,
        )

    torch.manual_seed(0)
    model, split = convert(Model(data), cluster), data[RATES].num_edges * 4 // 5
    optimizer, start = torch.optim.Adagrad(model.parameters(), lr=0.03), time.perf_counter()
    earlier = batches(slice(split), shuffle=True)
    for _ in range(epochs):
        for batch in earlier:
            optimizer.zero_grad()
            torch.nn.functional.softplus(-model(batch)).mean().backward()
            optimizer.step()
    with torch.no_grad():
        margins = torch.cat([model(it) for it in batches(slice(split, None), shuffle=False)])
    auc = (margins.sign().mean() + 1) / 2
    return f"test AUC {auc:.3f}, in {time.perf_counter() - start:.1f} s"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--epochs", type=int, default=3)
    epochs, data = parser.parse_args().epochs, read_ratings()
    with sw.connect() as cluster:
        graph = pyg.from_data(cluster, "ratings", data)
        print(
            "Shardwell's loader:",
            train(cluster, data, partial(pyg.LinkNeighborLoader, graph), epochs),
        )
        if torch_geometric.typing.WITH_PYG_LIB:
            own = partial(torch_geometric.loader.LinkNeighborLoader, data)
            print("PyG's loader:", train(cluster, data, own, epochs))
        else:
            print("PyG's loader needs pyg-lib to sample by time.")


if __name__ == "__main__":
    try:
        main()
    except sw.ShardwellError as error:
        raise SystemExit(f"error: {error}") from None

"""node2vec (Grover and Leskovec, 2016): a sparse table trained from walks on the same cluster.

shardwell run --servers 2 examples/node2vec.py EDGES
"""

import argparse

import numpy as np
import torch
from torch.nn.functional import logsigmoid
from tqdm import trange

import shardwell as sw
from shardwell.torch import Embedding, Optimizer

WALKS, LENGTH, WINDOW, NEGATIVES = 256, 20, 4, 2


def pairs(walks: sw.Walks) -> torch.Tensor:
    """Nodes that lie within the window of each other on one walk."""
    walk, ids = np.arange(len(walks)).repeat(np.diff(walks.offsets)), walks.ids
    near = (
        np.stack([ids[:-gap], ids[gap:]])[:, walk[:-gap] == walk[gap:]]
        for gap in range(1, WINDOW + 1)
    )
    return torch.from_numpy(np.concatenate(list(near), 1))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("edges", nargs="+", help="files, folders or globs")
    parser.add_argument("--dim", type=int, default=32)
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("-p", type=float, default=1.0)
    parser.add_argument("-q", type=float, default=0.5)
    arguments = parser.parse_args()
    with sw.connect() as cluster:
        graph = cluster.graph("graph")
        graph.clear()
        edges = graph.load_edges(arguments.edges, undirected=True)
        print(f"{graph.num_nodes():,} nodes, {edges:,} edges")
        table = cluster.sparse_table(
            "nodes", arguments.dim, optimizer=sw.Adagrad(0.2), init=sw.Normal(0.1)
        )
        model = Embedding(table)
        optimizer = Optimizer(model)
        for step in trange(arguments.steps):
            starts = graph.sample_nodes(WALKS, replace=True, seed=2 * step)
            near = pairs(
                graph.random_walks(
                    starts, LENGTH, weighted=True, p=arguments.p, q=arguments.q, seed=step
                )
            )
            others = graph.sample_nodes(NEGATIVES * near.shape[1], replace=True, seed=2 * step + 1)
            rows = model(torch.cat([near, torch.from_numpy(others).view(NEGATIVES, -1)]))
            scores = (rows[0] * rows[1:]).sum(2)
            optimizer.zero_grad()
            (-logsigmoid(scores[0]) - logsigmoid(-scores[1:]).sum(0)).mean().backward()
            optimizer.step()

        nodes, strangers = (graph.sample_nodes(2000, replace=True, seed=-seed) for seed in (1, 2))
        found = graph.sample_neighbors(nodes, 1, seed=0)
        mine, theirs, random = map(table.pull, (nodes, found.ids, strangers))
        closer = ((mine * theirs).sum(1) > (mine * random).sum(1)).mean()
        print(f"a neighbour is closer than a random node for {closer:.1%} of nodes")


if __name__ == "__main__":
    try:
        main()
    except sw.ShardwellError as error:
        raise SystemExit(f"error: {error}") from None

"""GraphSAGE (Hamilton et al., 2017) on Cora, with the graph and its features on the servers.

shardwell run --servers 2 examples/graphsage.py FOLDER

FOLDER has `edges.tsv`, and `nodes.npz` with `x`, `y` and the ids `train`, `val` and `test`. Cora is
the work of McCallum et al. (2000) and Sen et al. (2008), and its split that of Yang et al. (2016).
"""

import argparse
from pathlib import Path

import numpy as np
import torch
from torch_geometric.nn import GraphSAGE

import shardwell as sw
from shardwell.pyg import NeighborLoader


@torch.no_grad()
def accuracy(model: GraphSAGE, batches: list) -> float:
    model.eval()
    right = [(model(it.x, it.edge_index).argmax(1) == it.y)[: it.batch_size] for it in batches]
    return torch.cat(right).float().mean().item()


def train(graph: sw.Graph, nodes: dict[str, np.ndarray], epochs: int) -> float:
    """The test accuracy at the epoch that did best in validation."""
    model = GraphSAGE(nodes["x"].shape[1], 64, 2, int(nodes["y"].max()) + 1, dropout=0.5)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01, weight_decay=5e-4)
    loader = NeighborLoader(graph, [25, 10], nodes["train"], batch_size=70, shuffle=True)
    val, test = (
        list(NeighborLoader(graph, [-1, -1], nodes[it], batch_size=1000)) for it in ("val", "test")
    )
    best = (0.0, 0.0)
    for _ in range(epochs):
        model.train()
        for batch in loader:
            optimizer.zero_grad()
            out = model(batch.x, batch.edge_index)[: batch.batch_size]
            torch.nn.functional.cross_entropy(out, batch.y[: batch.batch_size]).backward()
            optimizer.step()
        if (score := accuracy(model, val)) > best[0]:
            best = score, accuracy(model, test)
    return best[1]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--seeds", type=int, default=1)
    parser.add_argument("--epochs", type=int, default=30)
    arguments = parser.parse_args()
    nodes = dict(np.load(arguments.folder / "nodes.npz"))
    x = nodes["x"].astype(np.float32)
    with sw.connect() as cluster:
        graph = cluster.graph("cora", in_edges=True)
        graph.clear()
        edges = graph.load_edges(arguments.folder / "edges.tsv")
        features = {"x": x / x.sum(1, keepdims=True).clip(1), "y": nodes["y"].astype(np.int64)}
        graph.set_features(features, np.arange(len(x)))
        print(f"{graph.num_nodes():,} nodes, {edges:,} edges")
        scores = []
        for seed in range(arguments.seeds):
            torch.manual_seed(seed)
            scores.append(train(graph, nodes, arguments.epochs))
            print(f"seed {seed}: {scores[-1]:.1%}")
    print(f"test accuracy {np.mean(scores):.1%}")


if __name__ == "__main__":
    try:
        main()
    except (OSError, sw.ShardwellError) as error:
        raise SystemExit(f"error: {error}") from None

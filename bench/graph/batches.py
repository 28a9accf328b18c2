"""PyG's loaders on the graph workload: `batches.py shardwell FOLDER`, or `pyg` for its own."""

import itertools
import json
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch_geometric.data import Data
from torch_geometric.sampler import NodeSamplerInput

from . import workload as work

FANOUTS, DIM, SECONDS = [15, 10, 5], 100, 5


def make_data(folder: Path, timed: bool) -> Data:
    src, dst, _ = work.load(folder)
    data = Data(edge_index=torch.from_numpy(np.stack([src, dst])), num_nodes=work.NODES)
    if timed:
        data.time = torch.arange(work.EDGES)
    else:
        data.x, data.y = torch.rand(work.NODES, DIM), torch.randint(40, (work.NODES,))
    return data


def rate(steps: Iterator[int]) -> dict[str, float]:
    """Batches a second, as the median of some seconds, and the mean edges in one."""
    rates, sizes = [], list(itertools.islice(steps, 3))
    for _ in range(SECONDS):
        start, before = time.perf_counter(), len(sizes)
        while (seconds := time.perf_counter() - start) < 1:
            sizes.append(next(steps))
        rates.append((len(sizes) - before) / seconds)
    return {"per_s": statistics.median(rates), "edges": statistics.mean(sizes)}


def whole(loader: Callable[..., Any], data: Any) -> dict[str, float]:
    batches = loader(data, FANOUTS, batch_size=work.BATCH, shuffle=True)
    return rate(batch.num_edges for batch in batches)


def temporal(sampler: Callable[..., Any], data: Any, strategy: str) -> Iterator[int]:
    """Each seed has a time of its own, in the later half of all times."""
    sampling = sampler(data, FANOUTS, time_attr="time", temporal_strategy=strategy)
    random = np.random.default_rng(work.SEED)
    for seeds in itertools.cycle(work.seed_batches()):
        times = random.integers(work.EDGES // 2, work.EDGES, len(seeds))
        inputs = NodeSamplerInput(None, torch.from_numpy(seeds), torch.from_numpy(times))
        yield len(sampling.sample_from_nodes(inputs).row)


def pyg(folder: Path) -> dict[str, Any]:
    from torch_geometric.loader import NeighborLoader
    from torch_geometric.sampler import NeighborSampler

    figures = {"whole": whole(NeighborLoader, make_data(folder, timed=False))}
    data = make_data(folder, timed=True)
    return figures | {it: rate(temporal(NeighborSampler, data, it)) for it in ("uniform", "last")}


def shardwell(folder: Path) -> dict[str, Any]:
    import shardwell as sw
    from shardwell.pyg import NeighborLoader, Sampler, from_data

    from ..driver import resident, serving

    with serving() as server, sw.connect(server.address) as cluster:
        figures = {
            "whole": whole(NeighborLoader, from_data(cluster, "g", make_data(folder, False)))
        }
    with serving() as server, sw.connect(server.address) as cluster:
        before = resident(server.pid)
        graph = from_data(cluster, "g", make_data(folder, timed=True))
        figures["bytes"] = (resident(server.pid) - before) / work.EDGES / 2
        for strategy in ("uniform", "last"):
            figures[strategy] = rate(temporal(Sampler, graph, strategy))
        command = [sys.executable, "-m", "bench.graph.stream", server.address, str(folder)]
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as writer:
            writer.stdout.readline()
            for strategy in ("uniform", "last"):
                figures[f"{strategy} streaming"] = rate(temporal(Sampler, graph, strategy))
            figures["streamed"] = float(writer.communicate()[0])
        figures["bytes streamed"] = (resident(server.pid) - before) / graph.num_edges() / 2
    return figures


if __name__ == "__main__":
    contender = {"pyg": pyg, "shardwell": shardwell}[sys.argv[1]]
    print("RESULT", json.dumps(contender(Path(sys.argv[2]))))

"""Loading a graph and sampling it, beside the peers."""

import statistics
import tempfile
import time
from pathlib import Path

import numpy as np
import pyarrow.csv

import shardwell as sw

from ..driver import measure, resident, table
from . import workload as work

KINDS = {
    "uniform": {},
    "replace": {"weighted": True, "replace": True},
    "weighted": {"weighted": True},
}
HUB_EDGES = 200_000


def hop(graph: sw.Graph, kind: str) -> work.Hop:
    return lambda seeds, k: graph.sample_neighbors(seeds, k, **KINDS[kind]).ids


def load(local: sw.LocalCluster, graph: sw.Graph, path: Path) -> list[float]:
    """The seconds, and the bytes an edge afterwards and at the peak."""
    before, start = sum(map(resident, local.pids)), time.perf_counter()
    if graph.load_edges(path) != work.EDGES:
        raise SystemExit("some edges were not loaded")
    seconds = time.perf_counter() - start
    after = (sum(resident(pid, peak) for pid in local.pids) for peak in (False, True))
    return [seconds, *((it - before) / work.EDGES for it in after)]


def hub_cost(graph: sw.Graph) -> float:
    """What a weighted sample of a hub costs, over that of a node with 20 edges."""
    sources = np.repeat([-1, -2], [HUB_EDGES, 20])
    graph.add_edges(sources, np.arange(len(sources)), np.random.default_rng(0).random(len(sources)))
    laps = {-1: [], -2: []}
    for node in [-1, -2] * 200:
        seeds, start = np.full(work.BATCH, node), time.perf_counter()
        graph.sample_neighbors(seeds, 10, weighted=True)
        laps[node].append(time.perf_counter() - start)
    return statistics.median(laps[-1]) / statistics.median(laps[-2])


def ours(folder: Path, servers: int, src: np.ndarray, dst: np.ndarray) -> dict:
    with sw.local_cluster(servers) as local, local.connect() as cluster:
        graph = cluster.graph("g")
        figures = {"load": load(local, graph, folder / "weighted.tsv")}
        for kind in KINDS:
            work.check(hop(graph, kind), src, dst, kind == "replace")
            figures[kind] = work.rates(hop(graph, kind))
        if servers == 1:
            random = np.random.default_rng(1)
            for _ in range(1000):
                graph.add_edges(
                    *(it[random.integers(work.EDGES, size=1000)] for it in (src, dst)),
                    random.random(1000),
                )
            figures |= {"changed": work.rates(hop(graph, "uniform")), "hub": hub_cost(graph)}
    return figures


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        work.make(folder := Path(name))
        src, dst, weight = work.load(folder)
        options = pyarrow.csv.WriteOptions(include_header=False, delimiter="\t")
        for file, columns in [("plain", [src, dst]), ("weighted", [src, dst, weight])]:
            pyarrow.csv.write_csv(
                pyarrow.table(columns, list("abc")[: len(columns)]), folder / f"{file}.tsv", options
            )
        loads = []
        for _ in range(3):
            with sw.local_cluster() as local, local.connect() as cluster:
                loads.append(load(local, cluster.graph("g"), folder / "plain.tsv"))
            loads[-1].append(measure("paddle", "peers.paddle_graph", folder)["seconds"])
        one, dgl = ours(folder, 1, src, dst), measure("dgl", "peers.dgl_sampling", folder)
        two, deep = ours(folder, 2, src, dst), measure("deepgnn", "peers.deepgnn_sampling", folder)

    rows = []
    for what, mine, peer, theirs in [
        ("uniform, 2 servers", two["uniform"], "DeepGNN, 2 servers", deep["uniform"]),
        ("uniform, 1 server", one["uniform"], "GraphBolt, one thread", dgl["uniform"]),
        ("uniform, 1 server", one["uniform"], "GraphBolt, two threads", dgl["two_threads"]),
        (
            "weighted with replacement, 2 servers",
            two["replace"],
            "DeepGNN, 2 servers",
            deep["replace"],
        ),
        ("weighted, 1 server", one["weighted"], "DGL, one thread", dgl["weighted"]),
        ("uniform, after 1M insertions", one["changed"], "before them", one["uniform"]),
    ]:
        ratios = (f"{a / b:.2f}x" for a, b in zip(mine, theirs, strict=True))
        both = [" / ".join(f"{it:.1f}" for it in rates) for rates in (mine, theirs)]
        rows.append([what, both[0], peer, both[1], " / ".join(ratios)])
    table(
        "Million sampled edges a second, one hop / two hops:",
        ["", "Shardwell", "beside", "", "ratio"],
        rows,
    )
    print(
        f"\nA weighted sample of a node with {HUB_EDGES:,} edges costs "
        f"{one['hub']:.1f} times that of one with 20."
    )

    *plain, paddle = np.median(loads, 0)
    rows = []
    for what, (seconds, size, peak), beside in [
        ("without weights", plain, f"{paddle:.1f}"),
        ("with weights", one["load"], ""),
    ]:
        rows.append([what, f"{seconds:.1f}", beside, f"{size:.1f}", f"{peak:.1f}"])
    table(
        f"Loading {work.EDGES:,} edges of text on one server:",
        ["", "seconds", "Paddle's", "bytes an edge", "at the peak"],
        rows,
    )

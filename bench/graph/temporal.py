"""PyG's batches and sampling by time, beside pyg-lib, and what edges' columns cost."""

import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np

import shardwell as sw

from ..driver import measure, resident, serving, table
from . import workload as work

RELATIONS = 237


def beside_pyg() -> None:
    with tempfile.TemporaryDirectory() as folder:
        work.make(Path(folder))
        theirs = measure("pyg-lib", "graph.batches", "pyg", folder)
        ours = measure(None, "graph.batches", "shardwell", folder)
    rows = []
    for what, key in [
        ("whole batches", "whole"),
        ("by time, uniform", "uniform"),
        ("by time, latest", "last"),
    ]:
        mine, peer = ours[key]["per_s"], theirs[key]["per_s"]
        if abs(ours[key]["edges"] / theirs[key]["edges"] - 1) > 0.05:
            raise SystemExit(f"the batches of {what} differ in size")
        streaming = ours.get(f"{key} streaming")
        kept = f"{streaming['per_s']:.1f} ({streaming['per_s'] / mine:.0%})" if streaming else ""
        rows.append(
            [
                what,
                f"{ours[key]['edges']:,.0f}",
                f"{mine:.1f}",
                f"{peer:.1f}",
                f"{mine / peer:.2f}x",
                kept,
            ]
        )
    table(
        "Batches a second:",
        ["", "edges in one", "Shardwell", "pyg-lib", "ratio", "while edges stream in"],
        rows,
    )
    print(
        f"\n{ours['streamed']:,.0f} edges a second were added. An edge with an id and a time took "
        f"{ours['bytes']:.1f} bytes a direction, and {ours['bytes streamed']:.1f} afterwards."
    )


def ends(count: int, nodes: int) -> np.ndarray:
    return np.random.default_rng(work.SEED).integers(nodes, size=(2, count))


def timed(graph: sw.Graph, count: int, nodes: int = 100_000, types: int = 1) -> None:
    for number, (src, dst) in enumerate(np.array_split(ends(count, nodes), types, axis=1)):
        graph.add_edges(src, dst, times=np.arange(len(src)), edge_type=("n", str(number), "n"))


def cost(fill: Callable[[sw.Graph], None]) -> list[str]:
    """Of adding the edges, and of sampling two hops along all types."""
    with serving() as server, sw.connect(server.address) as cluster:
        graph, before, start = cluster.graph("g"), resident(server.pid), time.perf_counter()
        fill(graph)
        seconds, grown = time.perf_counter() - start, resident(server.pid) - before
        seeds, start = {"n": graph.sample_nodes(256, node_type="n")}, time.perf_counter()
        edges = 0
        for _ in range(10):
            edges += sum(
                it.shape[1] for it in graph.sample_subgraph(seeds, [5, 5]).edge_index.values()
            )
        return [
            f"{seconds:.2f}",
            f"{grown / 1e6:.0f}",
            f"{(time.perf_counter() - start) / edges * 1e9:.0f}",
        ]


def growth() -> None:
    relation = {"relation": np.arange(2_000_000, dtype=np.int32) % RELATIONS}
    fills: dict[str, Callable[[sw.Graph], None]] = {
        "2M edges with times, 100,000 nodes": lambda it: timed(it, 2_000_000),
        "20M, 1M nodes": lambda it: timed(it, 20_000_000, 1_000_000),
        "2M in 10 types": lambda it: timed(it, 2_000_000, types=10),
        "20M in 100 types": lambda it: timed(it, 20_000_000, types=100),
        f"2M in {RELATIONS} types": lambda it: timed(it, 2_000_000, types=RELATIONS),
        f"2M, with {RELATIONS} relations as a feature": lambda it: it.add_edges(
            *ends(2_000_000, 100_000), features=relation, edge_type=("n", "to", "n")
        ),
    }
    rows = [[what, *cost(fill)] for what, fill in fills.items()]
    table("Larger graphs, and more types:", ["", "seconds to add", "MB", "ns a sampled edge"], rows)


def incremental_save() -> None:
    with (
        tempfile.TemporaryDirectory() as folder,
        sw.local_cluster() as local,
        local.connect() as cluster,
    ):
        (graph := cluster.graph("g")).add_edges(*ends(5_000_000, 250_000))
        full = cluster.save(folder).bytes
        graph.add_edges(*np.random.default_rng(0).integers(250_000, size=(2, 1000)))
        more = cluster.save(folder, incremental=True).bytes
    print(
        f"\nA save of 5M edges writes {full / 1e6:.0f} MB, and of 1,000 more {more / 1e6:.2f} MB."
    )


def main() -> None:
    beside_pyg()
    growth()
    incremental_save()

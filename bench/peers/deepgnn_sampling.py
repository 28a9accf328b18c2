"""DeepGNN's graph engine, on two server processes."""

import contextlib
import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np

from ..graph import workload as work
from ..table.workload import Ids, report
from .isolation import isolate

ADDRESSES = ["127.0.0.1:23620", "127.0.0.1:23621"]
RECORD = np.dtype([("dst", "<u8"), ("feature_at", "<u8"), ("type", "<i4"), ("weight", "<f4")])


def write_shard(shard: int, src: Ids, dst: Ids, weight: np.ndarray) -> None:
    """Its converter is too slow for the edges, so it gets the nodes and the rest is filled in."""
    from deepgnn.graph_engine.snark.convert import MultiWorkersConverter
    from deepgnn.graph_engine.snark.decoders import EdgeListDecoder

    folder, nodes = Path(str(shard)), np.arange(shard, work.NODES, 2)
    folder.mkdir()
    Path("nodes.csv").write_text("".join(f"{node},-1,0,1\n" for node in nodes))
    options = {"skip_node_sampler": True, "skip_edge_sampler": True}
    MultiWorkersConverter("nodes.csv", str(folder), EdgeListDecoder(), **options).convert()
    mine = np.flatnonzero(src % 2 == shard)
    mine = mine[np.argsort(src[mine] * work.NODES + dst[mine])]
    records = np.zeros(len(mine) + 1, RECORD)
    records["dst"][:-1], records["weight"] = dst[mine], np.append(weight[mine], -1)
    records.tofile(folder / "edge_0_0.index")
    np.append(np.searchsorted(src[mine], nodes), len(mine)).tofile(folder / "neighbors_0_0.index")
    meta = json.loads((folder / "meta.json").read_text())
    meta.update(edge_count=len(mine), edge_type_count=1, edge_count_per_type=[len(mine)])
    meta["partitions"]["0"]["edge_weight"] = [float(weight[mine].sum())]
    (folder / "meta.json").write_text(json.dumps(meta))


def serve(shard: str) -> None:
    from deepgnn.graph_engine.snark.server import Server

    server = Server(shard, [0], ADDRESSES[int(shard)])
    print("READY", flush=True)
    sys.stdin.read()
    server.reset()


def main() -> None:
    from deepgnn.graph_engine.snark.client import DistributedGraph

    src, dst, weight = work.load(Path(sys.argv[1]))
    with contextlib.ExitStack() as stack:
        for shard in (0, 1):
            write_shard(shard, src, dst, weight)
            command = [sys.executable, "-m", __spec__.name, "serve", str(shard)]
            server = stack.enter_context(
                subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
            )
            stack.callback(server.kill)
            next(line for line in server.stdout if line.startswith(b"READY"))
        graph = DistributedGraph(ADDRESSES)

        def uniform(seeds: Ids, k: int) -> Ids:
            padded = graph.uniform_sample_neighbors(True, seeds, 0, k)[0]
            return padded[padded >= 0]

        def with_replacement(seeds: Ids, k: int) -> Ids:
            padded = graph.weighted_sample_neighbors(seeds, 0, k)[0]
            return padded[padded >= 0]

        work.check(uniform, src, dst, replace=False)
        work.check(with_replacement, src, dst, replace=True)
        report(uniform=work.rates(uniform), replace=work.rates(with_replacement))


if __name__ == "__main__":
    for name in ("APPLICATIONINSIGHTS_CONNECTION_STRING", "APPINSIGHTS_INSTRUMENTATIONKEY"):
        os.environ.pop(name, None)
    os.environ["APPLICATIONINSIGHTS_STATSBEAT_DISABLED_ALL"] = "true"
    isolate()
    serve(sys.argv[2]) if sys.argv[1] == "serve" else main()

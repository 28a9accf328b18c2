"""Uniform two-hop sampling of the graph workload, at any size."""

import itertools
import tempfile
from pathlib import Path

import numpy as np
import pyarrow
import pyarrow.parquet

import shardwell as sw

from . import workload as work

GROUP_EDGES = 2_000_000


class Sampler:
    def __init__(self, cluster: sw.Cluster, edges: int = work.EDGES) -> None:
        nodes, random = edges * work.NODES // work.EDGES, np.random.default_rng(work.SEED)
        scatters = {name: random.permutation(nodes) for name in ("src", "dst")}
        self.graph, self.seeds = cluster.graph("g"), itertools.cycle(work.seed_batches(nodes))
        schema = pyarrow.schema(dict.fromkeys(scatters, pyarrow.int64()))
        with tempfile.TemporaryDirectory() as folder:
            path, plain = Path(folder, "edges"), {"compression": "none", "use_dictionary": False}
            with pyarrow.parquet.ParquetWriter(path, schema, **plain) as file:
                for _ in range(edges // GROUP_EDGES):
                    ends = [work.draw_ends(GROUP_EDGES, it, random) for it in scatters.values()]
                    file.write_table(pyarrow.table(ends, schema=schema))
            if self.graph.load_edges(path) != edges:
                raise SystemExit("some edges were not loaded")

    def sample(self, batches: int) -> np.ndarray:
        """The edges of each hop of the next batches."""

        def hop(seeds: np.ndarray, k: int) -> np.ndarray:
            return self.graph.sample_neighbors(seeds, k).ids

        return np.array([work.two_hops(hop, next(self.seeds)) for _ in range(batches)])

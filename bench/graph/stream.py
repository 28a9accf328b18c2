"""Adds later edges to the graph workload at a steady rate, until its input ends."""

import select
import sys
import time
from pathlib import Path

import numpy as np

import shardwell as sw

from . import workload as work

EDGES_PER_S, WRITE_EDGES = 100_000, 5000


def main() -> None:
    (src, dst, _), random = work.load(Path(sys.argv[2])), np.random.default_rng(0)
    with sw.connect(sys.argv[1]) as cluster:
        graph, start, count = cluster.graph("g"), time.perf_counter(), 0
        print(flush=True)
        while True:
            ends = (it[random.integers(work.EDGES, size=WRITE_EDGES)] for it in (src, dst))
            graph.add_edges(*ends, times=work.EDGES + count + np.arange(WRITE_EDGES))
            count += WRITE_EDGES
            ahead = start + count / EDGES_PER_S - time.perf_counter()
            if select.select([sys.stdin], [], [], max(0, ahead))[0]:
                break
        print(count / (time.perf_counter() - start))


if __name__ == "__main__":
    main()

"""A large graph lies in arenas, which change where its edges are and nothing else."""

import hashlib
import re
from itertools import product
from pathlib import Path

import numpy as np
import pytest
from support import usage

import shardwell as sw

NODES, EDGES = 100_000, 3_000_000


def mix(numbers):
    """The same in every version of NumPy, unlike its generators."""
    bits = numbers.astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    return ((bits ^ bits >> np.uint64(29)) * np.uint64(0xBF58476D1CE4E5B9) >> np.uint64(40)).astype(
        int
    )


def fill(graph):
    """In several writes, so that lists grow and move. Low ids are hubs, and weights come late."""
    for turn, numbers in enumerate(np.split(np.arange(EDGES), 4)):
        sources = mix(numbers) % (1 + mix(numbers + EDGES) % NODES)
        weights = mix(numbers + 3 * EDGES) % 9 if turn > 1 else None
        graph.add_edges(sources, mix(numbers + 2 * EDGES) % NODES, weights)
    return graph


def arena_bytes(pid):
    """What is resident in mappings that ask for huge pages, and that a fork leaves out."""
    text = Path(f"/proc/{pid}/smaps").read_text()
    mappings = re.findall(r"^Rss:\s*(\d+) kB.*?^VmFlags:([^\n]*)", text, re.MULTILINE | re.DOTALL)
    return sum(int(kib) << 10 for kib, flags in mappings if {"hg", "dc"} <= set(flags.split()))


@pytest.mark.skipif(
    not Path("/sys/kernel/mm/transparent_hugepage").exists(), reason="there are no huge pages"
)
def test_edges_are_on_huge_pages_that_are_counted_and_come_back():
    with sw.local_cluster() as local, local.connect() as cluster:
        graph = fill(cluster.graph("g"))
        full = arena_bytes(local.pids[0])
        assert 12 * EDGES <= full <= usage(cluster, graph)["bytes"] <= 22 * EDGES
        graph.remove_nodes(np.arange(NODES // 4))
        assert arena_bytes(local.pids[0]) <= usage(cluster, graph)["bytes"] < full * 2 // 3
        graph.clear()
        assert arena_bytes(local.pids[0]) == 0
        assert usage(cluster, graph)["bytes"] < 1 << 20


def test_a_seeds_samples_never_change():
    with sw.local_cluster() as local, local.connect() as cluster:
        graph = fill(cluster.graph("g"))
        ids = mix(np.arange(3000)) % (NODES + 1000)
        digest = hashlib.sha256()
        cases = product([1, 5, 3000], [0, 1, 10, 64, 65], [False, True], [False, True])
        for count, k, weighted, replace in cases:
            found = graph.sample_neighbors(
                ids[:count], k, weighted=weighted, replace=replace, seed=7
            )
            digest.update(found.offsets.tobytes() + found.ids.tobytes() + found.weights.tobytes())
        assert digest.hexdigest()[:16] == "f9608a37312bb267"

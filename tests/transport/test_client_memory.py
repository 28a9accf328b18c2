"""A call that is too large for the client raises MemoryError, and the process goes on."""

import os
import subprocess
import sys

import numpy as np
import pytest
from support import PATIENCE

import shardwell as sw

MANY = 2_000_000
SCRIPT = """
import resource, sys
import numpy as np, psutil, shardwell as sw

cluster = sw.connect()
graph, table = cluster.graph("g"), cluster.sparse_table("t")
many = np.ones(2_000_000, np.int64)
distinct = np.arange(2_000_000)
job = cluster.job(sys.argv[2], rank=0, size=1, mode=sw.Geo(100))

def geo_step():
    with job.step() as step:
        step.push(table, distinct[:4000], wide)

wide = np.ones((4000, 2000), np.float32)
limit = psutil.Process().memory_info().vms + int(sys.argv[3])
resource.setrlimit(resource.RLIMIT_AS, (limit, resource.RLIM_INFINITY))
try:
    eval(sys.argv[1])
except MemoryError:
    resource.setrlimit(resource.RLIMIT_AS, (resource.RLIM_INFINITY,) * 2)
    print("MemoryError", graph.num_nodes(), graph.num_edges(), len(table))
job.finish()
"""


@pytest.fixture(scope="module", params=[1, 2], ids=["1 server", "2 servers"])
def filled(request):
    with sw.local_cluster(request.param) as local, local.connect() as cluster:
        graph = cluster.graph("g")
        graph.add_edges(np.ones(1000, np.int64), np.arange(1000) % 2 + 1)
        graph.add_edges([2], [1])
        graph.add_nodes(np.arange(MANY), node_type="many")
        graph.set_features("x", [1], np.ones((1, 1_000_000), np.float32))
        graph.set_features("text", [1], ["a" * 1_000_000])
        table = cluster.sparse_table("t", 2000, optimizer=sw.SGD(1))
        table.assign(np.arange(6000), np.ones((6000, 2000), np.float32))
        yield local


@pytest.mark.parametrize(
    ("call", "spare_mib"),
    [
        ("graph.sample_nodes(2**31, replace=True)", 32),
        ("graph.sample_nodes(2_000_000, node_type='many')", 32),
        ("graph.sample_neighbors([1] * 1000, 4_000_000, replace=True)", 8),
        ("graph.sample_neighbors([1] * 1000, 4_000_000, replace=True)", 512),
        ("graph.sample_neighbors(many, -1)", 512),
        ("graph.sample_subgraph(many[:2000], [-1])", 48),
        ("graph.random_walks(many[:200_000], 2**31)", 48),
        ("graph.random_walks(many[:200_000], 5, q=2)", 24),
        ("graph.features('x', many[:2000])", 512),
        ("graph.features('text', many[:2000])", 128),
        ("graph.nodes(node_type='many')", 8),
        ("graph.degree(many)", 8),
        ("graph.add_edges(distinct, many)", 8),
        ("graph.set_features('y', distinct, many)", 64),
        ("list(table.items(2**40))", 32),
        ("table.contains(distinct)", 8),
        ("job.gather('value', wide)", 48),
        ("geo_step()", 96),
    ],
)
def test_too_large_a_call_raises_and_changes_nothing(filled, call, spare_mib, request):
    done = subprocess.run(
        [sys.executable, "-c", SCRIPT, call, request.node.name, str(spare_mib << 20)],
        env={**os.environ, **filled.env},
        capture_output=True,
        text=True,
        timeout=PATIENCE,
    )
    assert (done.returncode, done.stdout) == (0, "MemoryError 2 1001 6000\n"), done.stderr

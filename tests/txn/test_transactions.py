"""A graph's write, and an async step, take effect whole or not at all."""

import contextlib
import itertools
import select
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from fleet import Fleet
from proxy import Proxy
from support import background, counter, edges_of, free_address, kill, script, wait_for

import shardwell as sw

SIZE = 200
WRITERS = {
    "graph": "lambda: cluster.graph('g').add_edges(range(200), range(1000, 1200))",
    "async": "lambda job=cluster.job(sys.argv[1], mode='async'): step(job)",
    "bounded": "lambda job=cluster.job(sys.argv[1], mode=sw.Bounded(1)): step(job)",
}


@contextlib.contextmanager
def writing(*writes):
    """Calls each function with 0, 1, 2 and so on until the end, on a thread of its own."""
    ending = threading.Event()

    def repeat(write):
        return [write(it) for it in itertools.takewhile(lambda _: not ending.is_set(), range(9999))]

    with ThreadPoolExecutor(len(writes)) as pool:
        running = [pool.submit(repeat, write) for write in writes]
        try:
            yield running
        finally:
            ending.set()
    for future in running:
        future.result()


@pytest.mark.parametrize("removal", ["edges", "nodes"])
def test_writes_that_race_leave_both_directions_alike(local, graph, removal):
    graph.add_edges([-1], [-2])
    with local.connect() as other, ThreadPoolExecutor() as pool:
        theirs = other.graph("g")
        for start in range(0, 60_000, 1000):
            sources, targets = np.arange(1000).reshape(2, 500) + start
            if removal == "edges":
                removed = pool.submit(theirs.remove_edges, sources, targets)
            else:
                removed = pool.submit(theirs.remove_nodes, targets)
            graph.add_edges(sources, targets)
            removed.result()
            degrees = [*graph.degree(sources), *graph.degree(targets, direction="in")]
            assert set(degrees) in ({0}, {1})
    assert set(np.array(edges_of(graph))[:, 1]) <= set(graph.nodes())


@pytest.mark.parametrize("kind", WRITERS)
def test_a_client_killed_at_any_request_leaves_all_or_nothing(serve, tmp_path, kind):
    path = script(
        tmp_path,
        f"""
        import sys, shardwell as sw
        cluster = sw.connect()
        def step(job):
            with job.step() as step:
                step.push(table, range(200), [[1]] * 200)
        table, write = cluster.sparse_table("counter"), {WRITERS[kind]}
        for _ in range(2):
            write()
            print(flush=True)
            input()
        """,
    )
    first, inner = serve("--servers", 2), free_address()
    with Proxy(inner) as proxy:
        serve("--join", first.address, "--advertise", proxy.address, listen=inner)
        cluster, writes = sw.connect(first.address), set()
        table, graph = counter(cluster), cluster.graph("g")

        def applied():
            return graph.num_edges() if kind == "graph" else -table.pull(range(SIZE)).sum()

        for allowed in itertools.count():
            options = {"env": {"SHARDWELL_ADDRESS": first.address}, "stdin": subprocess.PIPE}
            with background(sys.executable, path, allowed, **options) as client:
                client.stdout.readline()
                before, proxy.swallowed = applied(), 0
                proxy.requests_left = allowed
                print(file=client.stdin, flush=True)
                wait_for(lambda: proxy.swallowed or select.select([client.stdout], [], [], 0)[0])
            proxy.requests_left = float("inf")
            if not proxy.swallowed:
                break
            wait_for(lambda: applied() % SIZE == 0)
            writes.add((applied() - before) / SIZE)
        assert writes <= {0, 1}
        assert allowed > 1


def test_a_checkpoint_never_holds_half_of_a_write(local, cluster, graph, tmp_path):
    graph.add_edges([], [])
    with writing(lambda at: graph.add_edges(range(SIZE), np.arange(SIZE) + (at + 1) * SIZE)):
        for number in range(6):
            wait_for(lambda number=number: graph.num_edges() > number * SIZE)
            cluster.save(tmp_path, incremental=number % 2 == 1)
    for number in range(1, 7):
        cluster.restore(tmp_path, number=number)
        writes = graph.num_edges() // SIZE
        assert (graph.degree(range(SIZE)) == writes).all()
        assert graph.degree(graph.nodes(), direction="in").sum() == writes * SIZE
        assert graph.num_nodes() == (writes + 1) * SIZE


@pytest.mark.parametrize("role", ["server", "coordinator"])
def test_commits_and_their_counts_outlive_a_failover(tmp_path, role):
    with contextlib.ExitStack() as exits:
        fleet = Fleet(tmp_path, exits)
        graph, table = fleet.cluster.graph("g"), counter(fleet.cluster)
        job = fleet.cluster.job(mode="async")

        def step(_):
            with job.step() as step:
                step.push(table, range(SIZE), np.ones((SIZE, 1)))

        def load(at):
            path = tmp_path / "nodes.txt"
            path.write_text("".join(f"node\t{at * SIZE + id}\n" for id in range(SIZE)))
            return graph.load_nodes(path)

        graph.add_nodes([])
        with writing(load, step) as running:
            wait_for(lambda: job.steps > 5 and graph.num_nodes())
            kill(fleet.with_role(role).pid)
            goal = job.steps + 5
            wait_for(lambda: job.steps > goal or any(it.done() for it in running))
        added, steps = (it.result() for it in running)
        assert (set(added), graph.num_nodes()) == ({SIZE}, SIZE * len(added))
        assert (table.pull(range(SIZE)) == -len(steps)).all()
        job.finish()

"""However a server grows, its resident memory stays within --max-memory."""

import contextlib
import itertools
import os
import re
import signal
from pathlib import Path

import numpy as np
import pytest
from support import counter, kill, usage, wait_for

import shardwell as sw

MIB = 256


def mib(pid, field="VmHWM"):
    return int(re.search(rf"{field}:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[1]) >> 10


@pytest.fixture(autouse=True)
def two_cores():
    """Servers inherit this. Their stripes, and so what fits, depend on the number of cores."""
    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, sorted(cores)[:2])
    yield
    os.sched_setaffinity(0, cores)


@contextlib.contextmanager
def budgeted(servers=1, **options):
    """A cluster whose servers must never have exceeded their budget when it ends."""
    with (
        sw.local_cluster(servers, max_memory=f"{MIB}MiB", **options) as local,
        local.connect() as cluster,
    ):
        yield local, cluster
        peaks = [mib(pid) for pid in local.pids if Path(f"/proc/{pid}/exe").exists()]
        assert 0 < max(peaks) <= MIB


def until_full(write, count):
    """Calls `write` with `count` new ids at a time, until it is refused."""
    with pytest.raises(sw.MemoryFullError):  # noqa: PT012
        for start in itertools.islice(itertools.count(step=count), 2000):
            write(np.arange(start, start + count))


def fill_table(table):
    ones = np.ones((400_000 // (table.dim + 3), table.dim), np.float32)
    until_full(lambda ids: table.push(ids, ones), len(ones))
    return table


def fill_graph(graph, nodes=500_000):
    random = np.random.default_rng(0)
    until_full(lambda _: graph.add_edges(*random.integers(nodes, size=(2, 500_000))), 1)
    return graph


def add_lists(graph):
    """Gives 20,000 nodes 1,000 edges each, which nearly fills the budget."""
    targets = np.tile(np.arange(1000), 1000)
    for start in range(0, 20_000, 1000):
        graph.add_edges(np.arange(start, start + 1000).repeat(1000), targets)


def fill_features(graph):
    rows = np.ones((10_000, 64), np.float32)
    until_full(lambda ids: graph.set_features("x", ids, rows), len(rows))
    return graph


@pytest.mark.parametrize("how", ["drop", "clear"])
def test_a_graphs_memory_serves_a_table(how):
    with budgeted() as (_, cluster):
        graph = fill_graph(cluster.graph("g", in_edges=True))
        cluster.drop("g") if how == "drop" else graph.clear()
        assert len(fill_table(counter(cluster, dim=64))) > 500_000


def test_the_memory_of_many_small_tables_serves_a_large_one():
    with budgeted() as (_, cluster):
        tables = [counter(cluster, f"t{number}", dim=64) for number in range(200)]
        for table in tables:
            table.push(range(1800), np.ones((1800, 64)))
        for table in tables[:-1]:
            table.clear()
        assert len(fill_table(counter(cluster, dim=64))) > 500_000


def test_waiting_ids_are_counted_and_their_memory_comes_back():
    with budgeted() as (_, cluster):
        options = {"optimizer": sw.SGD(), "admit_after": 9, "max_waiting": 10**9}
        table = fill_table(cluster.sparse_table("t", 1, **options))
        assert usage(cluster, table)["waiting"] > 5_000_000
        cluster.sparse_table("t", 1, admit_after=1)
        assert len(fill_table(counter(cluster, dim=64))) > 500_000


def test_a_few_weighted_edges_reserve_the_weights_of_all():
    with budgeted() as (_, cluster):
        graph, ids = cluster.graph("g"), np.arange(10_000)
        add_lists(graph)
        with pytest.raises(sw.MemoryFullError):
            graph.add_edges(ids, ids, weights=np.full(10_000, 2.0))
        assert graph.num_edges() == 20_000_000


def test_small_additions_to_a_full_graph_do_not_move_it_past_the_budget():
    with budgeted() as (_, cluster):
        add_lists(graph := cluster.graph("g"))
        # Each list outgrows its place.
        graph.add_edges(range(20_000), np.zeros(20_000, int))
        assert graph.num_edges() == 20_020_000


@pytest.mark.parametrize("setting", [{"ttl": 1000}, {"max_rows": 10**9}, {"track_scores": True}])
def test_a_setting_whose_columns_do_not_fit_is_refused(setting):
    with budgeted() as (_, cluster):
        table = fill_table(counter(cluster))
        before = table.settings
        with pytest.raises(sw.MemoryFullError, match="counter"):
            cluster.sparse_table("counter", 1, **setting)
        assert cluster.sparse_table("counter").settings == before
        table.remove(np.arange(len(table) * 7 // 8))
        assert setting.items() <= cluster.sparse_table("counter", 1, **setting).settings.items()


def test_a_full_table_of_wide_rows_takes_every_limit():
    with budgeted() as (_, cluster):
        fill_table(counter(cluster, dim=256))
        limits = {"ttl": 1000, "max_rows": 1000, "track_scores": True, "admit_after": 2}
        table = cluster.sparse_table("counter", 256, **limits)
        wait_for(lambda: len(table) == 1000)


def test_steps_fill_a_server_no_further_than_pushes():
    with budgeted() as (_, cluster), cluster.job() as job:
        table, ones = (
            cluster.sparse_table("t", 1, optimizer=sw.SGD(), ttl=1000),
            np.ones((50_000, 1)),
        )

        def step(ids):
            with job.step() as step:
                step.push(table, ids, ones)

        until_full(step, len(ones))
        assert usage(cluster, table)["bytes"] <= MIB * 3 // 4 << 20


@pytest.mark.parametrize(
    ("fill", "size"),
    [
        (lambda cluster: fill_table(counter(cluster, "it")), len),
        (lambda cluster: fill_table(counter(cluster, "it", dim=64)), len),
        (lambda cluster: fill_graph(cluster.graph("it", in_edges=True)), sw.Graph.num_edges),
        (lambda cluster: fill_features(cluster.graph("it")), sw.Graph.num_nodes),
    ],
    ids=["narrow rows", "wide rows", "edges", "features"],
)
def test_a_full_server_restores_what_it_saved(fill, size, tmp_path):
    with budgeted() as (_, cluster):
        saved = size(full := fill(cluster))
        cluster.save(tmp_path)
        with pytest.raises(sw.MemoryFullError, match="drop them first"):
            cluster.restore(tmp_path)
        assert size(full) == saved
        cluster.drop("it")
        cluster.restore(tmp_path)
        assert size(full) == saved


def test_a_full_server_restores_a_chain_with_removals(tmp_path):
    with budgeted() as (_, cluster):
        table = fill_table(counter(cluster))
        cluster.save(tmp_path)
        table.remove(np.arange(0, len(table), 5))
        fill_table(table)
        rows = len(table)
        cluster.save(tmp_path, incremental=True)
        cluster.drop("counter")
        cluster.restore(tmp_path)
        assert len(table) == rows


def test_a_copy_that_does_not_fit_is_refused():
    with budgeted() as (_, cluster):
        table = fill_table(counter(cluster, dim=64))
        rows = len(table)
        with pytest.raises(sw.MemoryFullError):
            cluster._native.copy_tables([(table.name, "copy", None, False)])
        assert (cluster.tables(), len(table)) == ([table.name], rows)


@pytest.mark.parametrize("how", ["shrink", "max_rows"])
def test_most_rows_of_a_full_table_go_at_once(how):
    with budgeted() as (_, cluster):
        setting = {"track_scores": True} if how == "shrink" else {"max_rows": 10**9}
        table = fill_table(cluster.sparse_table("t", 1, optimizer=sw.SGD(), **setting))
        table.shrink(min_score=1) if how == "shrink" else cluster.sparse_table("t", max_rows=9)
        wait_for(lambda: len(table) < 10)


@pytest.mark.parametrize(
    ("fill", "size"),
    [
        (lambda cluster: fill_table(counter(cluster, dim=64)), len),
        (lambda cluster: fill_features(cluster.graph("g")), sw.Graph.num_nodes),
    ],
    ids=["table", "graph"],
)
def test_a_join_and_a_failover_of_full_servers(fill, size, capfd):
    with budgeted(2, replicas=2) as (local, cluster):
        before = size(full := fill(cluster))
        local.add_server()
        rows = len(other := fill_table(counter(cluster, "other", dim=64)))
        assert cluster.status()["missing_copies"] == 0
        kill(local.pids[0])
        # The two that are left have no room for the missing copies.
        wait_for(lambda: "over its memory budget" in capfd.readouterr().err)
        assert (size(full), len(other)) == (before, rows)


def test_a_drain_into_a_full_server_loses_nothing(capfd):
    with budgeted(2) as (local, cluster):
        rows = len(table := fill_table(counter(cluster, dim=64)))
        os.kill(local.pids[1], signal.SIGTERM)
        wait_for(lambda: "over its memory budget" in capfd.readouterr().err)
        assert len(table) == rows


@pytest.mark.parametrize(("servers", "replicas", "rows"), [(2, 1, 100_000), (3, 2, 90_000)])
def test_a_drain_that_cannot_fit_is_refused_at_once(servers, replicas, rows):
    with (
        sw.local_cluster(servers, replicas=replicas, max_memory="32MiB") as local,
        local.connect() as cluster,
    ):
        table = cluster.sparse_table("t", 64)
        for ids in np.array_split(np.arange(rows), 20):
            table.assign(ids, np.ones((len(ids), 64), np.float32))
        with pytest.raises(sw.MemoryFullError, match="add a server"):
            local.drain_server(0)
        assert (len(local.pids), len(table)) == (servers, rows)
        local.add_server()
        local.drain_server(0)
        assert len(table) == rows

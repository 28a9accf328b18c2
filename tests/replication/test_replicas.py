"""Servers die, pause, join and leave under a coordinator that lives."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from fleet import IDS, count_to_100, load, settled
from support import (
    PATIENCE,
    as_ranks,
    contents,
    counter,
    edges_of,
    fill,
    is_gone,
    kill,
    script,
    shardwell,
    stopped,
    wait_for,
)

import shardwell as sw


@pytest.fixture
def local():
    with sw.local_cluster(3, replicas=2) as local:
        yield local


@pytest.fixture
def cluster(local):
    with local.connect() as cluster:
        yield cluster


def shares(status):
    return [it["slots"] + it["backup_slots"] for it in status["servers"]]


def test_a_primary_is_killed_at_the_50th_push(local, cluster):
    table = count_to_100(cluster, lambda: kill(local.pids[0]))
    assert shares(settled(cluster, 2)) == [1024, 1024]
    kill(local.pids[1])
    assert (table.pull(IDS) == -100).all()
    assert (len(table), cluster.status()["missing_copies"]) == (len(IDS), 1024)


def test_three_replicas_outlive_two_servers_at_once():
    with sw.local_cluster(4, replicas=3) as local, load(local.connect) as (go_on, _):
        for pid in local.pids[1:3]:
            os.kill(pid, signal.SIGKILL)
        go_on()


def test_a_paused_primary_is_replaced_and_comes_back_empty(local, cluster):
    late, table = local.connect(), counter(cluster)
    stale = counter(late)
    stale.push(IDS, np.ones((len(IDS), 1)))
    with load(local.connect) as (go_on, _):
        with stopped(local.pids[0]):
            table.push(IDS, np.ones((len(IDS), 1)))
            wait_for(lambda: len(local.pids) == 2)
        # This client has yet to hear of the new map.
        assert (stale.pull(IDS) == -2).all()
        assert max(shares(settled(cluster, 3))) <= 684
        go_on()
    assert (table.pull(IDS) == -2).all()


def populate(cluster):
    """One of everything that a slot can hold."""
    settings = {"optimizer": sw.Adam(lr=0.1), "dtype": "bfloat16", "track_scores": True}
    rows = cluster.sparse_table("rows", 5, admit_after=2, ttl=3600, **settings)
    dense = cluster.dense_table("dense", np.ones((300, 1000), "f"), optimizer=sw.Adagrad(lr=0.1))
    graph, random = cluster.graph("graph", in_edges=True), np.random.default_rng(0)
    for count in (3000, 2000, 1000):
        fill(rows, count)
    rows.remove(range(100))
    rows.shrink(decay=0.5, min_score=0.01)
    dense.push(random.standard_normal((300, 1000)))
    graph.add_edges(*random.integers(900, size=(2, 5000)), random.random(5000))
    graph.set_features("x", range(500), random.random((500, 3)))
    graph.remove_nodes(range(50))
    return rows, dense, graph


def go_further(rows, dense, graph):
    """What they hold after one more write, which shows the optimizers' state and the counts too."""
    fill(rows, 3000)
    dense.push(np.ones((300, 1000)))
    graph.add_edges([1, 2], [3, 4])
    sample = graph.sample_neighbors(range(900), 3, weighted=True, seed=1).ids.tolist()
    features = graph.features("x", range(50, 500)).tobytes()
    removed = rows.shrink(min_score=0.22)
    return (
        removed,
        contents(rows),
        dense.pull().tobytes(),
        edges_of(graph, direction="in"),
        sample,
        features,
    )


@pytest.mark.parametrize("replicas", [1, 2])
def test_every_kind_of_table_outlives_all_of_its_first_servers(single, replicas):
    with sw.local_cluster(2, replicas=replicas) as local, local.connect() as cluster:
        tables = populate(cluster)
        for _ in range(2):
            first = local.pids[0]
            if replicas == 2:
                kill(first)
                wait_for(lambda: len(local.pids) == 1)
            local.add_server()
            if replicas == 1:
                local.drain_server(0)
            wait_for(lambda: is_gone(first))  # noqa: B023
            settled(cluster, 2)
        assert go_further(*tables) == go_further(*populate(single))


def test_a_join_moves_one_share_under_a_load_and_a_scan():
    with sw.local_cluster(3) as local, local.connect() as cluster:
        table = counter(cluster)
        fill(table, 100_000)
        before, pages = contents(table), table.items(batch=1000)
        seen = [next(pages)[0] for _ in range(20)]
        with load(local.connect):
            assert local.add_server() == 3
        assert shares(settled(cluster, 4)) == [256] * 4
        seen += [ids for ids, _ in pages]
        assert sorted(np.concatenate(seen)) == list(range(100_000))
        assert (contents(table), len(table)) == (before, 100_000)


@pytest.mark.parametrize("victim", [0, 3], ids=["a giver", "the taker"])
def test_a_server_is_killed_while_slots_move(local, cluster, victim):
    table = counter(cluster, dim=32)
    fill(table, 300_000)
    before = table.pull(range(300_000))
    with load(local.connect), ThreadPoolExecutor() as pool:
        adding = pool.submit(local.add_server)
        status = wait_for(lambda: (it := cluster.status())["moving_slots"] and it, pause=0)
        kill(status["servers"][victim]["pid"])
        assert isinstance(adding.exception(), sw.UnavailableError if victim == 3 else type(None))
        settled(cluster, 3)
    assert (table.pull(range(300_000)) == before).all()


def test_a_server_is_killed_during_a_save(local, cluster, single, tmp_path):
    table, victim = counter(cluster, dim=64), local.pids[1]
    fill(table, 200_000)
    with load(local.connect), ThreadPoolExecutor() as pool:
        with stopped(victim):
            saving = pool.submit(cluster.save, tmp_path, tables=[table.name])
            wait_for(lambda: any(it.is_file() for it in tmp_path.rglob("*")))
            os.kill(victim, signal.SIGKILL)
        assert saving.result().rows == 200_000
    single.restore(tmp_path)
    assert (
        single.sparse_table(table.name).pull(range(200_000)) == table.pull(range(200_000))
    ).all()


def test_a_restore_fills_the_backups_too(local, cluster, single, tmp_path):
    expected = populate(single)
    single.save(tmp_path)
    cluster.restore(tmp_path)
    kill(local.pids[0])
    tables = cluster.sparse_table("rows"), cluster.dense_table("dense"), cluster.graph("graph")
    assert go_further(*tables) == go_further(*expected)


def test_an_incremental_save_after_a_failover_is_whole(local, cluster, single, tmp_path):
    table = counter(cluster)
    fill(table, 5000)
    cluster.save(tmp_path)
    fill(table, 500, start=4800)
    table.remove(range(100))
    kill(local.pids[0])
    cluster.save(tmp_path, incremental=True)
    single.restore(tmp_path)
    assert contents(single.sparse_table(table.name)) == contents(table)


def test_evictions_reach_the_backups(local, cluster):
    table = cluster.sparse_table("few", 1, optimizer=sw.SGD(lr=1), max_rows=3000)
    for start in range(0, 20_000, 1000):
        fill(table, 1000, start)
    before = contents(table)
    kill(local.pids[2])
    after = contents(table)
    assert after.items() <= before.items()
    assert len(after) > 2800


@pytest.mark.parametrize("mode", ["sync", "async"])
def test_a_step_that_waits_on_a_dying_server_applies_once(local, cluster, mode):
    def work(cluster, job):
        dense = cluster.dense_table("w", np.zeros(200_000, "f"), optimizer=sw.SGD(lr=1))
        for number in range(10):
            with job.step() as step:
                # One of this size goes to the servers at once.
                step.push(dense, np.ones(200_000))
                if job.rank == 0 and number in (3, 6):
                    kill(local.pids[0]) if number == 3 else local.add_server()

    as_ranks(local, 2, work, mode=mode)
    assert (cluster.dense_table("w").pull() == {"sync": -10, "async": -20}[mode]).all()
    wait_for(lambda: not any(it["staged_steps"] for it in cluster.status()["servers"]))


def test_graph_writes_and_samples_go_on_through_faults(local, cluster):
    graph, random = cluster.graph("g"), np.random.default_rng(0)

    def disturb():
        kill(local.pids[0])
        local.add_server()
        local.drain_server(0)

    with ThreadPoolExecutor() as pool:
        faults, rounds = pool.submit(disturb), 0
        while not faults.done():
            graph.add_edges(IDS, random.integers(5000, size=len(IDS)))
            rounds += 1
            found = graph.sample_neighbors(IDS[:500], -1, via=0 if rounds % 2 else None)
            assert (np.diff(found.offsets) == rounds).all()
        faults.result()
    assert graph.num_edges() == rounds * len(IDS)


def test_a_slot_without_a_copy_is_an_error_until_it_is_restored(in_memory, serve, tmp_path):
    first = serve("--servers", 2, "--storage", tmp_path)
    join = ["--join", first.address, "--storage", tmp_path]
    second, cluster = serve(*join), sw.connect(first.address)
    table, other = count_to_100(cluster, lambda: None), counter(cluster, "other")
    cluster.save(tmp_path / "saved", tables=[table.name])
    second.kill()
    serve(*join, listen=second.address)
    for call in (lambda: table.pull(IDS), lambda: len(table), lambda: cluster.save(tmp_path / "x")):
        with pytest.raises(sw.UnavailableError, match=r"only copy of 512 .* cluster\.restore"):
            call()
    cluster.restore(tmp_path / "saved")
    assert (table.pull(IDS) == -100).all()
    for call in (lambda: other.pull([1]), lambda: len(other), lambda: other.push([1], [[1]])):
        with pytest.raises(sw.UnavailableError, match=r'"other" lost 512 of .* or drop it'):
            call()
    assert '"other" lost 512' in shardwell("status", "--address", first.address).stdout
    cluster.drop("other")
    settled(cluster, 2)


def test_drain_and_sigterm_hand_over_the_only_copies(serve):
    first = serve("--servers", 3)
    second, third = (serve("--join", first.address) for _ in range(2))
    env = {"SHARDWELL_ADDRESS": first.address}
    with load(lambda: sw.connect(first.address)) as (go_on, _):
        assert shardwell("drain", second.address, env=env).returncode == 0
        go_on()
        third.process.terminate()
        assert [it.process.wait(PATIENCE) for it in (second, third)] == [0, 0]
        go_on()
    for server, status, named in [(0, 2, "no other server"), (1, 1, "below 1"), ("x", 1, '"x"')]:
        done = shardwell("drain", server, env=env)
        assert (done.returncode, named in done.stderr) == (status, True)


def test_a_server_with_other_replicas_is_refused(serve):
    join = ["--listen", "127.0.0.1:0", "--join", serve("--replicas", 2).address]
    done = shardwell("serve", *join, "--replicas", 3)
    assert (done.returncode, "has --replicas 2, not 3" in done.stderr) == (1, True)


def test_copies_lie_on_different_machines(serve):
    first = serve("--servers", 4, "--replicas", 2, "--machine", "a")
    others = [serve("--join", first.address, "--machine", machine) for machine in "bab"]
    with sw.connect(first.address) as cluster:
        count_to_100(cluster, lambda: [it.kill() for it in others[::2]])


def test_a_backup_without_memory_does_not_stop_training(serve):
    first = serve("--replicas", 2)
    small = serve("--join", first.address, "--max-memory", "128MiB")
    with sw.connect(first.address) as cluster:
        table = cluster.sparse_table("t", 256, optimizer=sw.SGD(lr=1), on_full="drop")
        for start in range(0, 300_000, 5000):
            fill(table, 5000, start)
        assert small.process.poll() is None
        assert cluster.status()["servers"][1]["bytes"] < 128 << 20


def test_run_goes_on_without_a_server_and_keeps_them_through_sigterm(tmp_path):
    code = """
        import os, signal, shardwell as sw
        cluster = sw.connect()
        table = cluster.sparse_table("t", 1, optimizer=sw.SGD(lr=1), init=sw.Constant(0))
        pids = [it["pid"] for it in cluster.status()["servers"]]
        os.kill(pids[1], signal.SIGTERM)
        for number in range(100):
            if number == 50:
                os.kill(pids[0], signal.SIGKILL)
            table.push(range(99), [[1]] * 99)
        print(set(table.pull(range(99)).flat) == {-100})
    """
    done = shardwell("run", "--replicas", 2, script(tmp_path, code))
    assert (done.returncode, done.stdout.split()[-1:]) == (0, ["True"]), done.stderr


def test_only_its_maker_adds_to_a_cluster():
    with sw.local_cluster() as local:
        pass
    with pytest.raises(sw.InvalidInputError, match="running cluster"):
        local.add_server()
    with pytest.raises(sw.InvalidInputError, match="2 replicas need as many servers"):
        sw.local_cluster(1, replicas=2)

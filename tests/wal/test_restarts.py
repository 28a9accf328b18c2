"""Whatever has returned is there after a restart, once."""

import itertools
import signal
import time
from concurrent.futures import ThreadPoolExecutor, wait

import numpy as np
import pytest
from durable import connect, everything, kill_all
from fleet import IDS, count_to_100, load, settled
from support import PATIENCE, contents, counter, edges_of, etcd, fill, shardwell, stopped, wait_for

import shardwell as sw
from shardwell import federated as fl

TABLES = {
    "sgd": {"optimizer": sw.SGD(lr=0.1, momentum=0.9)},
    "adam": {"optimizer": sw.Adam(lr=0.1), "dtype": "bfloat16"},
    "admitted": {"optimizer": sw.Adagrad(lr=0.1), "admit_after": 3},
    "scored": {"optimizer": sw.Ftrl(lr=0.1), "track_scores": True},
    "timed": {"optimizer": sw.RowwiseAdagrad(lr=0.1), "ttl": 3600},
}


def churn(cluster, seed):
    """Some writes of every kind, which are the same for the same seed."""
    random = np.random.default_rng(seed)
    for name, settings in TABLES.items():
        table = cluster.sparse_table(name, 32, init=sw.Normal(seed=1), **settings)
        ids = random.integers(-4000, 4000, 3000)
        values = random.standard_normal((len(ids), 32), np.float32)
        table.push(ids, values, lr=random.choice([None, 0.01]))
        table.assign(ids[:1], values[:1])
        table.add(ids[100:200], values[:100])
        table.remove(ids[200:300])
        if name == "scored" and seed % 3 == 0:
            table.shrink(decay=0.5, min_score=0.06)
        if random.random() < 0.05:
            table.clear()
    dense = cluster.dense_table("dense", np.zeros(50_000, np.float32), optimizer=sw.Adam(lr=0.1))
    dense.push(random.standard_normal(50_000, np.float32))
    graph = cluster.graph("g", in_edges=True)
    sources, targets = random.integers(0, 200, (2, 500))
    graph.add_edges(sources, targets, np.ones(500) * (1 + seed))
    graph.set_features("x", np.arange(50) + seed, random.standard_normal((50, 3), np.float32))
    graph.remove_edges(sources[:100], targets[:100])
    graph.remove_nodes(targets[:2])


@pytest.mark.parametrize(("servers", "replicas"), [(1, 1), (2, 1), (3, 2)])
def test_kills_and_compaction_change_no_bit(nodes, servers, replicas):
    cluster_nodes = nodes(servers, replicas)
    with connect(cluster_nodes) as cluster, sw.connect() as twin:
        for seed in range(18):
            churn(cluster, seed)
            churn(twin, seed)
            if seed % 6 == 4:
                kill_all(cluster_nodes)
                for node in np.random.default_rng(seed).permutation(cluster_nodes):
                    node.start()
                settled(cluster, servers)
        assert everything(cluster) == everything(twin)
        assert int(cluster_nodes[0].segments[0].stem) > 0, "the log was never compacted"
        if replicas > 1:
            settled(cluster, servers)
            cluster_nodes[1].kill()
            assert everything(cluster) == everything(twin)


@pytest.mark.parametrize(("servers", "replicas"), [(1, 1), (2, 2)])
def test_writes_in_flight_are_applied_once(nodes, servers, replicas):
    cluster_nodes = nodes(servers, replicas)
    with load(lambda: connect(cluster_nodes)) as (go_on, _):
        for order in itertools.islice(itertools.cycle([1, -1]), 4):
            kill_all(cluster_nodes)
            for node in cluster_nodes[::order]:
                node.start()
            go_on()


def test_a_cluster_on_etcd_forms_again_after_a_stop_and_after_kills(node, tmp_path):
    with etcd(tmp_path) as store:
        servers = [node("--etcd", store.url, "--servers", 2, "--replicas", 2) for _ in range(2)]

        def stop():
            assert shardwell("stop", "--address", servers[0].address).returncode == 0
            assert [it.process.wait(PATIENCE) for it in servers] == [0, 0]

        with load(lambda: connect(servers)) as (go_on, _):
            for end in stop, lambda: kill_all(servers):
                end()
                for server in servers:
                    server.start()
                go_on()


@pytest.mark.parametrize("how", [signal.SIGTERM, signal.SIGINT, "stop"])
def test_the_first_server_ends_at_once_and_keeps_its_data(nodes, how):
    first, second = nodes(2)

    def restart():
        if how == "stop":
            assert shardwell("stop", "--address", first.address).returncode == 0
            assert second.process.wait(PATIENCE) == 0
            second.start()
        else:
            first.process.send_signal(how)
        assert first.process.wait(PATIENCE) == 0
        first.start()

    with connect([first]) as cluster:
        count_to_100(cluster, restart)


def test_sigterm_drains_and_leaves_an_empty_folder(nodes):
    first, second = nodes(2)
    with connect([first]) as cluster:
        table = count_to_100(cluster, second.process.terminate)
        assert second.process.wait(PATIENCE) == 0
        assert not (second.data / "log").exists()
        first.restart()
        second.start()
        settled(cluster, 2)
        kill_all([first, second])
        first.start(), second.start()
        assert (table.pull(IDS) == -100).all()


def test_sigterm_does_not_wait_for_a_stalled_cluster(nodes):
    first, second = nodes(2)

    def restart():
        with stopped(first.process.pid):
            second.process.terminate()
            assert second.process.wait(PATIENCE) == 0
        second.start()

    with connect([first]) as cluster:
        count_to_100(cluster, restart)


def test_a_server_may_come_back_at_another_address(nodes):
    first, second = nodes(2)

    def move():
        second.kill()
        second.address = "127.0.0.1:0"
        second.start()

    with connect([first]) as cluster:
        count_to_100(cluster, move)


@pytest.mark.parametrize(("servers", "mode"), [(1, "sync"), (2, "sync"), (2, "async")])
def test_a_job_goes_on_with_every_step_applied_once(nodes, servers, mode):
    cluster_nodes = nodes(servers)
    steps = [0, 0]

    def rank(number):
        with connect(cluster_nodes) as cluster, cluster.job(rank=number, size=2, mode=mode) as job:
            table = counter(cluster)
            for _ in range(60):
                with job.step() as step:
                    step.push(table, IDS, np.ones((len(IDS), 1)))
                steps[number] += 1
            job.barrier()
            return table.pull(IDS)

    with ThreadPoolExecutor(2) as pool:
        ranks = [pool.submit(rank, number) for number in range(2)]
        for goal in 5, 20, 35:
            wait_for(lambda: steps[0] >= goal or ranks[0].done(), pause=0.001)  # noqa: B023
            kill_all(cluster_nodes)
            for node in cluster_nodes:
                node.start()
        for it in ranks:
            assert (it.result() == (-60 if mode == "sync" else -120)).all()


def test_a_graph_write_is_whole_after_kills(nodes):
    cluster_nodes = nodes(2)
    with connect(cluster_nodes) as cluster, ThreadPoolExecutor(1) as pool:
        graph, written = cluster.graph("g", in_edges=True), []

        def write():
            for number in range(60):
                graph.add_edges(np.arange(100), np.arange(100) + 100 * (number + 1))
                written.append(number)

        writing = pool.submit(write)
        for goal in 5, 30:
            wait_for(lambda: len(written) >= goal or writing.done(), pause=0.001)  # noqa: B023
            kill_all(cluster_nodes)
            for node in cluster_nodes:
                node.start()
        writing.result()
        assert len(edges_of(graph)) == 6000
        assert edges_of(graph) == edges_of(graph, direction="in")


def test_what_was_restored_dropped_or_expired_stays_so(node, tmp_path):
    server = node()
    with connect([server]) as cluster:
        churn(cluster, 0)
        saved = everything(cluster)
        cluster.save(tmp_path / "run")
        churn(cluster, 1)
        cluster.restore(tmp_path / "run")
        counter(cluster, "dropped").assign([1], [[1]])
        cluster.drop("dropped")
        brief = cluster.sparse_table("brief", 1, ttl=0.05)
        brief.assign([1], [[1]])
        wait_for(lambda: len(brief) == 0)
        cluster.sparse_table("brief", 1, ttl=3600).assign([2], [[2]])
        small = cluster.sparse_table("small", 1, optimizer=sw.SGD(), max_rows=100)
        for start in range(0, 500, 50):
            fill(small, 50, start)
        kept = contents(small)
        server.restart()
        assert everything(cluster) == {**saved, "brief": contents(brief), "small": kept}
        assert list(contents(brief)) == [2]
        fill(small, 50, 500)
        assert sorted(contents(small)) == list(range(450, 550))


def test_rows_that_expired_while_it_was_down_are_never_read(node):
    server = node()
    with connect([server]) as cluster:
        table = cluster.sparse_table("t", 1, ttl=1)
        table.assign(IDS, np.ones((len(IDS), 1)))
        expired = time.time() + 1
        server.kill()
        wait_for(lambda: time.time() > expired)
        server.start()
        assert not table.contains(IDS).any()


@pytest.mark.parametrize("absent", [0, 1])
def test_a_save_and_a_federation_wait_for_a_server(nodes, tmp_path, absent):
    servers = nodes(2)
    with connect(servers[:1]) as cluster, ThreadPoolExecutor(2) as pool:
        fill(counter(cluster), 100)
        federation = cluster.federation("f", {"w": [3.0]}, rounds=1, clients_per_round=1)
        servers[absent].kill()
        calls = pool.submit(cluster.save, tmp_path / "run"), pool.submit(federation.model)
        # Longer than a call waits for a server without a folder.
        assert wait(calls[:1], timeout=3).not_done
        servers[absent].start()
        assert (calls[0].result().rows, calls[1].result()["w"]) == (100, 3)


def test_a_restore_does_not_give_up_a_folder_that_other_tables_need(nodes, tmp_path):
    first, second = nodes(2)
    with connect([first], timeout=3) as cluster:
        fill(counter(cluster, "saved"), 100)
        cluster.save(tmp_path / "run")
        other = counter(cluster, "other")
        other.assign(IDS, np.ones((len(IDS), 1)))
        second.kill()
        with pytest.raises(sw.UnavailableError, match="start it again"):
            other.pull(IDS)
        with pytest.raises(sw.UnavailableError, match="a server is down"):
            cluster.restore(tmp_path / "run")
        second.start()
        assert (other.pull(IDS) == 1).all()


def test_a_federation_goes_on_with_its_model_strategy_and_clients(node):
    server = node()
    with connect([server]) as cluster, ThreadPoolExecutor(1) as pool:
        options = {"rounds": 2, "clients_per_round": 1, "strategy": fl.FedAvgM(momentum=0.5)}
        federation = cluster.federation("f", {"w": [0.0]}, **options)
        client = fl.Client(server.address, "f", token=federation.enroll("a"))

        def attend():
            for task in client.tasks():
                task.submit({"w": task.model["w"] + 2}, 1)

        attending = pool.submit(attend)
        for _ in federation.rounds():
            server.restart()
            assert wait_for(lambda: cluster.status()["federations"])[0]["name"] == "f"
        assert federation.model()["w"] == 5
        federation.close()
        attending.result()
        server.restart()
        assert cluster.status()["federations"] == []


@pytest.mark.parametrize("replicas", [1, 2])
def test_a_federation_on_etcd_outlives_kills_and_drains(node, tmp_path, replicas):
    with etcd(tmp_path) as store, ThreadPoolExecutor(1) as pool:
        flags = "--etcd", store.url, "--servers", 2, "--replicas", replicas
        servers = [node(*flags) for _ in range(2)]
        with connect(servers) as cluster:
            # It takes several blobs, and enough of the log to be compacted.
            model = {"w": np.arange(600_000, dtype=np.float32)}
            options = {"rounds": 4, "clients_per_round": 1, "strategy": fl.FedAvgM(momentum=0.5)}
            federation = cluster.federation("f", model, **options)
            addresses = ",".join(it.address for it in servers)
            client = fl.Client(addresses, "f", token=federation.enroll("a"))

            def attend():
                for task in client.tasks():
                    task.submit({"w": task.model["w"] + 2}, 1)

            def restart(order):
                kill_all(servers)
                early, late = servers[::order]
                early.start()
                # Without tables, only the federation is a reason to wait for a dead server.
                wait_for(lambda: "is down" in early.log)
                late.start()

            attending = pool.submit(attend)
            for done in federation.rounds():
                if done.number % 2:
                    settled(cluster, 2)
                    (leaving := servers[done.number // 2]).process.terminate()
                    assert leaving.process.wait(PATIENCE) == 0
                    leaving.start()
                else:
                    restart(1 if done.number == 2 else -1)
            assert (federation.model()["w"] == model["w"] + 2 + 3 + 3.5 + 3.75).all()
            federation.close()
            attending.result()
            restart(1)
            with pytest.raises(sw.NotFoundError):
                federation.model()


def test_force_gives_up_no_copy_in_another_servers_folder(nodes, node):
    first, second, third = nodes(3, replicas=2)
    assert shardwell("drain", "--address", first.address, "0").returncode == 0
    with connect([first]) as cluster, ThreadPoolExecutor(1) as pool:
        table = counter(cluster)
        table.push(IDS, np.ones((len(IDS), 1)))
        kill_all([second, third])
        wait_for(lambda: first.log.count("is down") == 2)
        spare = node("--join", first.address)
        flags = "drain", "--force", "--address", first.address, second.address
        draining = pool.submit(shardwell, *flags)
        wait_for(lambda: f"{second.address} is draining" in first.log)
        third.start()
        assert draining.result().returncode == 0, spare.log
        assert (table.pull(IDS) == -1).all()

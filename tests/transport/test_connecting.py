"""Private servers, local clusters, and handles across threads and processes."""

import gc
import multiprocessing
import os
import pickle
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from proxy import Proxy
from support import PATIENCE, background, counter, free_address, is_gone, run, script, wait_for

import shardwell as sw

IDS, ONES = np.arange(64), np.ones((64, 1))
pytestmark = pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")


def in_child(method, function, *arguments):
    child = multiprocessing.get_context(method).Process(target=function, args=arguments)
    child.start()
    return child


def finish(child):
    child.join(PATIENCE)
    child.kill()
    assert child.exitcode == 0


def push_a_hundred(table):
    for step in range(100):
        table.push(IDS, ONES, wait=step % 2 == 0)


def test_a_private_server_has_a_token_and_ends_with_its_handle():
    with sw.connect() as cluster, sw.connect() as other:
        counter(cluster)
        assert other.tables() == []
        (server,) = cluster.status()["servers"]
        assert server["pid"] == os.getpid()
        assert server["address"].startswith("127.0.0.1:")
        with pytest.raises(sw.UnauthorizedError):
            sw.connect(server["address"])
    with pytest.raises(sw.InvalidInputError, match="closed"):
        cluster.tables()
    with pytest.raises(sw.UnavailableError, match="refused"):
        sw.connect(server["address"], timeout=0.1)


def test_a_table_keeps_its_servers_alive():
    table = counter(sw.local_cluster().connect())
    pid = table._cluster.status()["servers"][0]["pid"]
    gc.collect()
    push_a_hundred(table)
    assert table.pull([1]) == -100
    del table
    wait_for(lambda: is_gone(pid))


@pytest.mark.parametrize(
    "name", ["WORLD_SIZE", "SLURM_STEP_NUM_TASKS", "OMPI_COMM_WORLD_SIZE", "JOB_COMPLETION_INDEX"]
)
def test_one_of_several_ranks_gets_no_private_server(monkeypatch, name):
    monkeypatch.setenv(name, "4")
    with pytest.raises(sw.InvalidInputError, match=f"{name}=4.*shardwell run"):
        sw.connect()


def test_a_single_rank_does(monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "1")
    monkeypatch.setenv("SLURM_NTASKS", "4")
    with sw.connect() as cluster:
        assert cluster.status()["ready"]


def test_the_environment_names_the_cluster(local, cluster, monkeypatch):
    counter(cluster).push(IDS, ONES)
    for name, value in local.env.items():
        monkeypatch.setenv(name, value)
    with sw.connect() as found:
        status = found.status()
    assert [server["pid"] for server in status["servers"]] == local.pids
    assert os.getpid() not in local.pids
    assert all(server["rows"] > 0 for server in status["servers"])
    assert sum(server["slots"] for server in status["servers"]) == 1024
    assert [(it["name"], it["optimizer"], it["rows"]) for it in status["tables"]] == [
        ("counter", "SGD", 64)
    ]


def test_any_address_of_any_server_will_do(local, cluster):
    counter(cluster)
    addresses = f"{free_address()}, {cluster.status()['servers'][-1]['address']}"
    with sw.connect(addresses, token=local.env["SHARDWELL_TOKEN"]) as other:
        assert other.tables() == ["counter"]


def test_many_tables_take_one_request_and_each_id_travels_once(serve):
    with Proxy(serve().address) as proxy, sw.connect(proxy.address) as cluster:
        tables, ids = (
            [counter(cluster, f"t{n}") for n in range(26)],
            np.full(1000, 0x0123456789ABCDEF),
        )
        proxy.sent.clear()
        cluster.push({table: (ids, np.full((1000, 1), n)) for n, table in enumerate(tables)})
        pulled = cluster.pull(dict.fromkeys(tables, ids))
        assert (proxy.requests, proxy.sent.count(ids[0].tobytes())) == (2, 2 * 26)
    assert [pulled[table][-1, 0] for table in tables] == [-1000 * n for n in range(26)]


def test_threads_share_a_handle(cluster):
    table = counter(cluster)
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(push_a_hundred, [table] * 8))
    assert (table.pull(IDS) == -800).all()


@pytest.mark.parametrize("method", ["fork", "spawn"])
@pytest.mark.parametrize("private", [True, False])
def test_parent_and_children_push_together(method, private):
    with sw.connect() if private else sw.local_cluster(2).connect() as cluster:
        table = counter(cluster)
        push_a_hundred(table)
        children = [in_child(method, push_a_hundred, table) for _ in range(2)]
        push_a_hundred(table)
        for child in children:
            finish(child)
        assert (table.pull(IDS) == -400).all()


def test_forking_while_threads_are_in_calls():
    with sw.connect() as cluster, ThreadPoolExecutor(2) as pool:
        busy, table, done = counter(cluster, "busy", 64), counter(cluster), threading.Event()

        def work(wait):
            while not done.is_set():
                busy.push(np.arange(5000), np.ones((5000, 64)), wait=wait)

        workers = [pool.submit(work, wait) for wait in (True, False)]
        try:
            for _ in range(20):
                finish(in_child("fork", lambda: table.push(IDS, ONES, wait=False)))
        finally:
            done.set()
        assert [worker.result() for worker in workers] == [None, None]
        assert (table.pull(IDS) == -20).all()


def test_only_its_maker_stops_a_server():
    with sw.connect() as private, sw.local_cluster() as local, local.connect() as cluster:
        finish(in_child("fork", lambda: [it.close() for it in (private, cluster, local)]))
        for copy in pickle.loads(pickle.dumps([private, cluster, local])):
            copy.close()
        assert counter(private).pull([1]) == counter(cluster).pull([1]) == 0
        pids = local.pids
    assert all(map(is_gone, pids))


def test_a_pickled_table_knows_its_cluster(in_memory, serve):
    server = serve()
    pickled = pickle.dumps(counter(sw.connect(server.address)))
    assert pickle.loads(pickled).pull([1]) == 0
    server.kill()
    counter(sw.connect(serve(listen=server.address).address))
    with pytest.raises(sw.UnavailableError, match="restarted"):
        pickle.loads(pickled).pull([1])


def test_queued_pushes_are_sent_at_exit_and_their_session_ends(tmp_path):
    code = """
        import shardwell as sw
        table = sw.connect().sparse_table("counter")
        for _ in range(500):
            table.push([1], [[1]], wait=False)
    """
    with sw.local_cluster() as local, local.connect() as cluster:
        table = counter(cluster)
        done = run(sys.executable, script(tmp_path, code), env=local.env)
        assert (done.returncode, done.stderr, table.pull([1])) == (0, "", -500)
        wait_for(lambda: cluster.status()["servers"][0]["sessions"] == 0)


def test_local_servers_outlive_their_thread_but_not_their_process(tmp_path):
    code = """
        import concurrent.futures, shardwell as sw, time
        with concurrent.futures.ThreadPoolExecutor() as pool:
            local = pool.submit(sw.local_cluster, 2).result()
        assert local.connect().status()["ready"]
        print(*local.pids, flush=True)
        time.sleep(600)
    """
    with background(sys.executable, script(tmp_path, code)) as child:
        first, second = map(int, child.stdout.readline().split())
    wait_for(lambda: is_gone(first) and is_gone(second))

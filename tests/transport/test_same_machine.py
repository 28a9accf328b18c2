"""Shared memory to a server on this machine, and direct calls to the private one."""

import os
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from frames import Raw, frame, message, pull
from proxy import Proxy
from support import background, certificates, counter, own_disk, run, script, stopped, wait_for

import shardwell as sw

IDS, DIM = np.arange(40_000), 64
ONES = np.ones((len(IDS), DIM), np.float32)


def windows(pid):
    """The address ranges of the memory that a process shares."""
    lines = Path(f"/proc/{pid}/maps").read_text().splitlines()
    ranges = [line.split()[0].split("-") for line in lines if "memfd:shardwell" in line]
    return {(int(start, 16), int(end, 16)) for start, end in ranges}


def socket_bytes(port):
    """What this machine's connections to a port have sent and received."""
    words = run("ss", "--tcp", "--info", "--no-header", f"dport = :{port}").stdout.split()
    return sum(
        int(it.split(":")[1]) for it in words if it.startswith(("bytes_sent:", "bytes_received:"))
    )


def train(cluster, steps=3):
    table = counter(cluster, dim=DIM)
    before = table.pull(IDS)
    for _ in range(steps):
        table.push(IDS, ONES)
    assert (table.pull(IDS) == before - steps).all()
    return table


@pytest.mark.parametrize("kind", ["process", "private"])
@pytest.mark.parametrize("transport", ["", "tcp"])
def test_rows_pass_the_socket_by_unless_tcp_is_forced(serve, monkeypatch, kind, transport):
    monkeypatch.setenv("SHARDWELL_TRANSPORT", transport)
    with sw.connect(serve().address if kind == "process" else None) as cluster:
        train(cluster)
        [server] = cluster.status()["servers"]
        assert (socket_bytes(server["address"].split(":")[1]) > ONES.nbytes) == (transport == "tcp")
    monkeypatch.setenv("SHARDWELL_TRANSPORT", "udp")
    with pytest.raises(sw.InvalidInputError, match="SHARDWELL_TRANSPORT"):
        sw.connect()


def test_a_proxy_is_not_passed_by(serve):
    server = serve()
    with Proxy(server.address) as proxy, sw.connect(proxy.address) as cluster:
        train(cluster)
        assert (len(proxy.sent) > ONES.nbytes, windows(server.pid)) == (True, set())


def test_it_needs_the_token_and_works_beside_tls(serve, tmp_path):
    ca, cert, key = certificates(tmp_path)
    server = serve("--tls-cert", cert, "--tls-key", key, env={"SHARDWELL_TOKEN": "right"})
    with pytest.raises(sw.UnauthorizedError):
        sw.connect(server.address, token="wrong", tls_ca=ca)
    with sw.connect(server.address, token="right", tls_ca=ca) as cluster:
        train(cluster)
        assert windows(server.pid)


def test_a_server_shares_only_a_part_of_its_budget_and_gets_it_back(serve):
    server = serve("--max-memory", "1GiB")
    clusters = [sw.connect(server.address) for _ in range(8)]
    for cluster in clusters:
        train(cluster, 1)
    assert 0 < sum(end - start for start, end in windows(server.pid)) <= 16 << 20
    for cluster in clusters:
        cluster.close()
    wait_for(lambda: not windows(server.pid))


def test_a_small_dev_shm_is_no_obstacle_and_a_killed_client_leaves_nothing(serve, tmp_path):
    code = """
        import numpy as np, os, shardwell as sw
        table = sw.connect().sparse_table("t", 64, optimizer=sw.SGD(lr=1), init=sw.Constant(0))
        for _ in range(100_000):
            table.push(np.arange(40_000), np.ones((40_000, 64), np.float32))
            print(os.listdir("/dev/shm"), flush=True)
    """
    server, before = serve(), set(os.listdir("/dev/shm"))
    command = [*own_disk("/dev/shm", "4k"), sys.executable, script(tmp_path, code)]
    with background(*command, env={"SHARDWELL_ADDRESS": server.address}) as client:
        assert [client.stdout.readline() for _ in range(3)] == ["[]\n"] * 3
    wait_for(lambda: not windows(server.pid))
    with sw.connect(server.address) as cluster:
        rows = cluster.sparse_table("t").pull(IDS)
    assert (rows == rows[:, :1]).all()
    assert -3 >= rows.max() >= rows.min() >= rows.max() - 1
    assert not any("shardwell" in name for name in set(os.listdir("/dev/shm")) - before)


def test_scribbling_on_it_harms_nobody_else(serve):
    server, earlier, done = serve(), windows(os.getpid()), threading.Event()
    with sw.connect(server.address) as cluster:
        table = train(cluster)
        [(start, end)] = windows(os.getpid()) - earlier
        noise = np.random.default_rng(0).bytes(end - start)

        def scribble():
            while not done.is_set():
                # Through a file, so that it fails quietly if the memory has been unmapped.
                with open("/proc/self/mem", "r+b", buffering=0) as memory:
                    if (start, end) in windows(os.getpid()):
                        os.pwrite(memory.fileno(), noise, start)

        with ThreadPoolExecutor(1) as pool:
            scribbling, refusals = pool.submit(scribble), 0
            for _ in range(30):
                try:
                    table.pull(IDS)
                    table.push(IDS, ONES)
                except sw.ShardwellError:
                    refusals += 1
            done.set()
            scribbling.result()
    assert refusals
    with sw.connect(server.address) as cluster:
        assert all(np.isfinite(rows).all() for _, rows in cluster.sparse_table("counter").items())
        cluster.drop("counter")
        train(cluster)


@pytest.mark.parametrize("window", [{"f2": 64}, {"f1": 2**32 - 1, "f2": 2**32 - 1, "f3": 64}])
def test_a_window_without_shared_memory_is_refused(serve, window):
    server = serve()
    with Raw(server.address) as raw:
        assert b"cannot share" in raw.ask(frame(message(f9=message(f1=b"short", f2=b""))))
        assert b"outside" in raw.ask(frame(message(f8=message(**window)) + pull("t", 1, 8)))
    with sw.connect(server.address) as cluster:
        train(cluster)


def test_a_server_that_stops_is_a_timeout_and_its_late_reply_goes_nowhere(serve):
    server = serve()
    with sw.connect(server.address, timeout=0.3) as cluster:
        table = train(cluster)
        with stopped(server.pid), pytest.raises(sw.UnavailableError):
            table.pull(IDS)
        assert (table.pull(IDS + len(IDS)) == 0).all()


@pytest.mark.parametrize("kind", ["process", "private"])
def test_threads_and_forks_each_get_their_own_rows(serve, kind):
    def work(number):
        ids = IDS + number * len(IDS)
        for step in range(5):
            table.push(ids, ONES * number)
            assert (table.pull(ids) == -number * (step + 1)).all()

    with sw.connect(serve().address if kind == "process" else None) as cluster:
        table = train(cluster)
        with ThreadPoolExecutor(2) as pool:
            working = pool.map(work, [1, 2])
            if not (child := os.fork()):
                try:
                    work(3)
                    os._exit(0)
                finally:
                    os._exit(1)
            list(working)
        assert os.waitpid(child, 0)[1] == 0
        assert (table.pull(IDS + 3 * len(IDS)) == -15).all()


def test_closing_the_private_server_under_a_call_is_an_error():
    cluster = sw.connect(timeout=5)
    table, began = train(cluster), threading.Event()

    def push():
        for _ in range(10_000):
            table.push(IDS, ONES)
            began.set()

    with ThreadPoolExecutor(1) as pool:
        pushing = pool.submit(push)
        began.wait()
        cluster.close()
        assert isinstance(pushing.exception(), sw.ShardwellError)

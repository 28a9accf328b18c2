"""Broken connections, dead and stalled servers, and strangers."""

import random
import signal
import socket
import subprocess
import sys
import threading

import numpy as np
import pytest
from proxy import Proxy
from support import (
    PATIENCE,
    background,
    counter,
    dial,
    free_address,
    kill,
    script,
    status_of,
    stopped,
    wait_for,
)

import shardwell as sw

IDS, ONES = np.arange(64), np.ones((64, 1))
# Far beyond the test's own limit, so an error that waited for the timeout fails the test.
NEVER = 3600


@pytest.mark.parametrize("wait", [True, False])
def test_pushes_apply_once_through_a_proxy_that_cuts(serve, wait):
    with Proxy(serve().address, cuts=0.1) as proxy, sw.connect(proxy.address) as cluster:
        table = counter(cluster)
        for _ in range(1000):
            table.push([7], [[1]], wait=wait)
        assert table.pull([7]) == -1000
    assert min(proxy.cut_requests, proxy.cut_replies) > 50


def test_every_kind_of_call_survives_cuts_on_several_servers(serve):
    with Proxy(cuts=0.1, seed=1) as first, Proxy(cuts=0.1, seed=2) as second:
        first.target = serve("--servers", 2, "--advertise", first.address).address
        second.target = serve("--join", first.target, "--advertise", second.address).address
        with sw.connect(first.address) as cluster:
            for round in range(40):
                table = counter(cluster)
                table.assign(IDS, ONES)
                table.clear()
                table.add(IDS, ONES * round)
                table.remove(IDS[:10])
                table.push(IDS, ONES)
                assert table.pull(IDS).ravel().tolist() == [-1] * 10 + [round - 1] * 54
                assert sum(len(ids) for ids, _ in table.items(20)) == len(table) == 64
                cluster.drop("counter")
    assert min(first.cut_replies, second.cut_replies) > 10


def test_a_push_of_several_blocks_resumes_in_order(serve):
    ids, gradients = np.arange(2500), np.ones((2500, 4096), np.float32)
    with Proxy(serve().address, cuts=0.02) as proxy, sw.connect(proxy.address) as cluster:
        table = counter(cluster, dim=4096)
        for _ in range(5):
            table.push(ids, gradients)
        assert (table.pull(ids) == -5).all()
    assert proxy.cut_requests > 0


def test_a_link_that_always_breaks_ends_at_the_timeout(serve):
    with Proxy(serve().address, cuts=1) as proxy, pytest.raises(sw.UnavailableError):
        sw.connect(proxy.address, timeout=0.3)


def test_nothing_listening():
    address = free_address()
    with pytest.raises(sw.UnavailableError, match=f"{address}.*refused"):
        sw.connect(address, timeout=0.2)


def test_a_dead_server_is_named_and_no_write_is_half_applied():
    with sw.local_cluster(2) as local, local.connect(timeout=NEVER) as cluster:
        table = counter(cluster)
        table.pull(IDS)
        kill(local.pids[1])
        for call in (lambda: table.push(IDS, ONES), lambda: table.pull(IDS)):
            with pytest.raises(sw.UnavailableError, match=r"server 1 at 127.0.0.1:.*refused"):
                call()
        status = cluster.status()
        assert not status["ready"]
        assert [(it["rows"], it["error"] is None) for it in status["servers"]] == [
            (0, True),
            (0, False),
        ]


def test_a_restarted_server_is_not_taken_for_the_old_one(in_memory, serve):
    server = serve()
    with sw.connect(server.address) as cluster:
        table = counter(cluster)
        server.kill()
        counter(sw.connect(serve(listen=server.address).address))
        with pytest.raises(sw.UnavailableError, match="restarted"):
            table.pull([1])


def test_a_stalled_server_times_out_and_later_calls_work():
    with sw.local_cluster() as local, local.connect(timeout=1) as cluster:
        table = counter(cluster)
        table.pull([1])
        with stopped(local.pids[0]):
            with pytest.raises(sw.OutcomeUnknownError, match=r"server 0.*no answer in 1s"):
                table.push([1], [[1]])
            with pytest.raises(sw.UnavailableError, match=r"server 0.*no answer"):
                table.push([2], [[1]])
        table.push([3], [[1]])
        assert table.pull([2, 3]).ravel().tolist() == [0, -1]
        wait_for(lambda: table.pull([1]) == -1)


def test_a_push_that_does_not_wait_returns_while_the_server_is_stalled():
    with sw.local_cluster() as local, local.connect(timeout=NEVER) as cluster:
        table = counter(cluster)
        with stopped(local.pids[0]):
            for _ in range(10):
                table.push([1], [[1]], wait=False)
        assert table.pull([1]) == -10


def test_servers_go_on_without_their_coordinator(serve):
    first = serve("--servers", 2)
    second = serve("--join", first.address)
    with sw.connect(first.address) as cluster:
        table = counter(cluster)
        first.kill()
        table.push([2], [[1]])  # Id 2 is in an odd slot.
        assert table.pull([2]) == -1
        assert [it["error"] is None for it in cluster.status()["servers"]] == [False, True]
    wait_for(lambda: "no coordinator" in second.log.read_text())


@pytest.mark.parametrize(
    "call",
    [
        "table.pull([1])",
        "table.push([1], [[1]])",
        "cluster.flush()",
        f"sw.connect(timeout={NEVER})",
    ],
)
def test_ctrl_c_interrupts_a_waiting_call(serve, tmp_path, call):
    code = f"""
        import sys, shardwell as sw
        cluster = sw.connect(timeout={NEVER})
        table = cluster.sparse_table("t", 1, optimizer=sw.SGD())
        table.pull([1])
        input("connected\\n")
        if "flush" in {call!r}:
            table.push([1], [[1]], wait=False)
        try:
            print("calling", flush=True)
            {call}
        except KeyboardInterrupt:
            input("interrupted\\n")
        print(table.pull([2], missing="zeros"))
    """
    server, command = serve(), [sys.executable, script(tmp_path, code)]
    env = {"SHARDWELL_ADDRESS": server.address}
    with background(*command, env=env, stdin=subprocess.PIPE) as child:
        assert child.stdout.readline() == "connected\n"
        with stopped(server.pid):
            print(file=child.stdin, flush=True)
            assert child.stdout.readline() == "calling\n"
            wait_for(lambda: status_of(child.pid) == "sleeping")
            child.send_signal(signal.SIGINT)
            assert child.stdout.readline() == "interrupted\n"
        assert child.communicate("\n", PATIENCE)[0] == "[[0.]]\n"


def test_a_wrong_token_is_refused_and_the_right_one_never_travels(serve):
    server = serve(env={"SHARDWELL_TOKEN": "open sesame"})
    for token, why in [("open barley", "token is wrong"), (None, "SHARDWELL_TOKEN")]:
        with pytest.raises(sw.UnauthorizedError, match=why):
            sw.connect(server.address, token=token, timeout=NEVER)
    with Proxy(server.address) as proxy, sw.connect(proxy.address, token="open sesame") as cluster:
        assert counter(cluster).pull([1]) == 0
        assert "sesame" not in repr(cluster) + server.log.read_text() + str(proxy.sent)


@pytest.mark.parametrize(
    ("garbage", "why"),
    [
        (b"GET / HTTP/1.1\r\n\r\n", b"does not speak Shardwell's protocol"),
        (random.Random(0).randbytes(500), b"does not speak Shardwell's protocol"),
        (b"SHWL" + b"\xff" * 8, b"over the limit"),
        (b"SHWL\x04\0\0\0\0\0\0\0" + b"\xff" * 52, b"malformed"),
        (b"SHWL\x02\0\0\0\0\0\0\0\x2a\0" + bytes(50), b"must begin with a handshake"),
    ],
    ids=["http", "noise", "huge", "malformed", "stop without a handshake"],
)
def test_garbage_is_answered_and_the_server_goes_on(serve, garbage, why):
    server = serve()
    with (
        sw.connect(server.address) as cluster,
        dial(server.address) as half,
        dial(server.address) as stranger,
    ):
        table = counter(cluster)
        half.sendall(b"SH")
        stranger.sendall(garbage)
        assert why in stranger.makefile("rb").read()
        table.push([1], [[1]])
        assert table.pull([1]) == -1
    assert why.decode() in server.log.read_text()


def test_another_kind_of_server_is_recognized():
    with socket.create_server(("127.0.0.1", 0)) as listener:

        def answer():
            with listener.accept()[0] as connection:
                connection.recv(1000)
                connection.sendall(b"HTTP/1.1 400 Bad Request\r\n\r\n")

        threading.Thread(target=answer, daemon=True).start()
        with pytest.raises(sw.UnavailableError, match=r"does not speak.*HTTP/1.1 400"):
            sw.connect(f"127.0.0.1:{listener.getsockname()[1]}", timeout=NEVER)

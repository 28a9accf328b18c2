"""What is too large is refused, and no client can take a server from the others."""

import contextlib
import re
import signal
import struct
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest
from frames import Raw, frame, message, pull
from support import PATIENCE, ROOT, counter, dial, fetch, fill, wait_for

import shardwell as sw


def connections(server):
    return int(
        re.search(r"^shardwell_connections\S+ (\d+)", fetch(f"{server.page}/metrics")[1], re.M)[1]
    )


def test_refusals_come_before_any_allocation(serve):
    server = serve()
    with sw.connect(server.address) as cluster:
        table, graph = counter(cluster, "t", dim=1024), cluster.graph("g")
        graph.add_edges([1], [2])
        # From here on, the server can map only 48 MiB more.
        process = psutil.Process(server.pid)
        process.rlimit(psutil.RLIMIT_DATA, [process.memory_info().data + (48 << 20)] * 2)
        for data, named in [
            (b"SHWL" + struct.pack("<II", 2**32 - 1, 0), b"header of 4294967295 bytes is over"),
            (frame(pull("t", 1024, 1), 2**32 - 1), b"payload of 4294967295 bytes is over"),
            (frame(pull("t", 1024, 1), 2**30), b"over the limit of 67108864"),
            (frame(pull("t", 1024, 2**32 - 1)), b"over the limit of 67108864"),
            (frame(pull("t", 2**32 - 1, 2**32 - 1)), b"over the limit of 67108864"),
            (frame(message(f12=message(f1=b"x" * 100_000))), b"1 to 255 bytes"),
            (frame(message(f12=message(f1=b"u", f2=message(f1=2**31)))), b"from 1 to 65536"),
        ]:
            with Raw(server.address) as raw:
                assert named in raw.ask(data)
        with pytest.raises(sw.InvalidInputError, match="4194304"):
            graph.sample_neighbors([1], 2**30, replace=True)
        with pytest.raises(sw.InvalidInputError, match="2147483648 ids"):
            table.pull(np.broadcast_to(0, 2**31 + 1))
        # The client cuts this reply of 80 MB into blocks.
        assert not table.pull(range(20_000)).any()


def test_the_documented_limits_are_the_real_ones():
    source = (ROOT / "crates/model/src/limits.rs").read_text()
    table = re.findall(
        r"^\|.*\| ([\d,]+)( .iB)? \| `(\w+)` \|$", (ROOT / "docs/operations.md").read_text(), re.M
    )
    assert set(re.findall(r"const (MAX_\w+)", source)) <= {name for *_, name in table}
    for number, unit, name in table:
        value = re.search(rf"const {name}: \w+ = (.*);", source)[1]
        scale = {"": 0, " KiB": 10, " MiB": 20, " GiB": 30}[unit]
        assert (
            eval(value.replace("crate::slot::SLOTS", "1024"))
            == int(number.replace(",", "")) << scale
        ), name


def test_a_connection_over_the_limit_is_told_so(serve):
    server = serve("--http", "127.0.0.1:0", under=["prlimit", "--nofile=128:128"])
    with sw.connect(server.address) as early, contextlib.ExitStack() as exits:
        table = counter(early)
        for _ in range(96 - connections(server)):
            exits.enter_context(Raw(server.address))
        with pytest.raises(sw.UnavailableError, match="limit of 96 connections"):
            sw.connect(server.address)
        assert table.pull([1]) == 0
        exits.close()
        wait_for(lambda: connections(server) < 90)
        assert sw.connect(server.address).tables() == ["counter"]


def test_clients_that_stop_reading_hold_nobody_up(serve):
    server = serve("--max-memory", "512MiB")
    with sw.connect(server.address, timeout=20) as cluster, contextlib.ExitStack() as exits:
        table = counter(cluster, "t", dim=4096)
        job = exits.enter_context(cluster.job(heartbeat_timeout=2))
        for _ in range(3):
            raw = exits.enter_context(Raw(server.address))
            raw.socket.sendall(frame(pull("t", 4096, 4000), 32_000) + bytes(32_000))
        # Small requests have room of their own, and for a large one the stalled are cut off.
        assert not table.pull([1]).any()
        assert not table.pull(range(1000)).any()
        assert job.workers() == {0: "running"}


def test_a_client_that_trickles_holds_nobody_up(serve):
    server = serve("--max-memory", "256MiB")
    with (
        sw.connect(server.address, timeout=20) as cluster,
        Raw(server.address) as raw,
        ThreadPoolExecutor() as pool,
    ):
        table = counter(cluster, "t", dim=4096)
        raw.socket.sendall(frame(pull("t", 4096, 4000), 32_000))
        pulling = pool.submit(lambda: [table.pull(range(1000)).any() for _ in range(3)])
        with pytest.raises(ConnectionError):
            wait_for(lambda: raw.socket.sendall(b"\0"), pause=0.1)
        assert pulling.result() == [False] * 3


def test_pulls_and_heartbeats_go_on_during_a_load(single):
    table, graph = counter(single), single.graph("g", in_edges=True)
    edges = np.random.default_rng(0).integers(10**6, size=(2, 3_000_000))
    with single.job(heartbeat_timeout=2) as job, ThreadPoolExecutor() as pool:
        loading, seen = pool.submit(graph.add_edges, *edges), set()
        while not loading.done():
            table.pull(range(20_000))
            seen.add(single.status()["tables"][1]["edges"])
        # Some were answered while the edges were being sorted in.
        assert (len(seen - {0, 3_000_000}) > 0, job.workers()) == (True, {0: "running"})


def test_idle_connections_are_closed_and_clients_do_not_notice(serve):
    server = serve("--idle-timeout", 2)
    with sw.connect(server.address) as cluster, cluster.job() as job:
        table = counter(cluster)
        table.push([1], [[1]])
        with Raw(server.address) as raw:
            assert raw.reader.read() == b""
        table.push([1], [[1]])
        assert (table.pull([1]), job.workers()) == (-2, {0: "running"})


def test_a_request_in_flight_finishes_after_sigterm(serve):
    server = serve("--http", "127.0.0.1:0")
    counter(sw.connect(server.address), "t")
    with Raw(server.address) as raw:
        raw.socket.sendall(frame(pull("t", 1, 8), 64) + bytes(32))
        server.process.send_signal(signal.SIGTERM)
        wait_for(lambda: fetch(f"{server.page}/readyz")[0] == 503)
        wait_for(lambda: is_turned_away(server))
        assert raw.ask(bytes(32)) == message(f2=b"")
    assert server.process.wait(PATIENCE) == 0


def is_turned_away(server):
    with dial(server.address) as socket, contextlib.suppress(TimeoutError):
        socket.settimeout(0.1)
        return socket.recv(1) == b""


def test_a_save_finishes_after_sigterm(serve, tmp_path):
    server, folder = serve("--storage", tmp_path), tmp_path / "saved"
    with sw.connect(server.address) as cluster, ThreadPoolExecutor() as pool:
        fill(counter(cluster, dim=64), 500_000)
        saving = pool.submit(cluster.save, folder)
        wait_for(folder.exists, pause=0)
        server.process.send_signal(signal.SIGTERM)
        assert (saving.result().rows, server.process.wait(PATIENCE)) == (500_000, 0)

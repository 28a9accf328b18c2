"""No signal, stall or drain of one server loses rows that the others could have taken."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from fleet import IDS, settled
from proxy import Proxy
from support import PATIENCE, counter, free_address, is_gone, kill, shardwell, stopped, wait_for

import shardwell as sw

SIGNALS = [signal.SIGTERM, signal.SIGINT, signal.SIGHUP]


@pytest.fixture(autouse=True)
def without_nohup():
    """Servers would inherit an ignored SIGHUP."""
    before = signal.signal(signal.SIGHUP, signal.SIG_DFL)
    yield
    signal.signal(signal.SIGHUP, before)


@pytest.fixture(autouse=True)
def without_folders(in_memory):
    """A server with a data folder keeps its rows instead of waiting."""


def start(serve, count, **options):
    """Servers that each have the only copy of some rows."""
    first = serve("--servers", count)
    servers = [first, *(serve("--join", first.address, **options) for _ in range(count - 1))]
    counter(sw.connect(first.address)).assign(IDS, np.ones((len(IDS), 1)))
    return servers


def has_all_rows(server):
    with sw.connect(server.address) as cluster:
        return (counter(cluster).pull(IDS) == 1).all()


def until_logged(server, text):
    wait_for(lambda: text in server.log.read_text())


def drain(first, server, *flags):
    return shardwell("drain", "--address", first.address, server.address, *flags)


def test_a_drain_waits_for_a_stalled_server(serve):
    first, second = start(serve, 2)
    with ThreadPoolExecutor() as pool:
        with stopped(second.pid):
            draining = pool.submit(drain, first, second)
            until_logged(first, "is down")
        assert draining.result().returncode == 0, draining.result().stderr
    assert second.process.wait(PATIENCE) == 0
    assert has_all_rows(first)


def test_a_drain_refuses_a_server_that_stays_silent(serve):
    first, second = start(serve, 2)
    with stopped(second.pid):
        until_logged(first, "is down")
        done = drain(first, second)
    assert (done.returncode, "only copy of 512" in done.stderr) == (1, True)
    assert "--force" in done.stderr
    settled(sw.connect(first.address), 2)
    assert has_all_rows(first)


def test_force_gives_up_a_dead_server_and_drains_one_that_lives(serve):
    first, second, third = start(serve, 3)
    assert drain(first, third, "--force").returncode == 0
    assert has_all_rows(first)
    second.kill()
    assert drain(first, second, "--force").returncode == 0
    with pytest.raises(sw.UnavailableError, match="lost 512"):
        has_all_rows(first)


def test_a_local_cluster_gives_rows_up_only_by_force():
    with sw.local_cluster(2) as local, local.connect() as cluster:
        counter(cluster)
        kill(local.pids[1])
        with pytest.raises(sw.UnavailableError, match="only copy of 512"):
            local.drain_server(1)
        local.drain_server(1, force=True)
        assert (len(local.pids), cluster.status()["tables"][0]["lost_slots"]) == (1, 512)


@pytest.mark.parametrize("number", SIGNALS)
def test_each_signal_hands_the_rows_over(serve, number):
    first, second = start(serve, 2)
    second.process.send_signal(number)
    assert second.process.wait(PATIENCE) == 0
    assert has_all_rows(first)


def test_nohup_keeps_a_server_through_sighup(serve):
    first, second = start(serve, 2, under=["nohup"])
    second.process.send_signal(signal.SIGHUP)
    assert drain(first, first).returncode == 0
    assert has_all_rows(second)


def test_the_first_server_hands_over_and_coordinates_until_the_others_have_left(serve):
    first, second, third = start(serve, 3)
    first.process.terminate()
    until_logged(first, "until the other servers have left")
    second.process.terminate()
    assert second.process.wait(PATIENCE) == 0
    assert has_all_rows(third)
    counter(sw.connect(third.address), "new")
    third.process.terminate()
    assert [it.process.wait(PATIENCE) for it in (third, first)] == [0, 0]


@pytest.mark.parametrize("order", [1, -1], ids=["first to last", "last to first"])
def test_servers_that_are_all_signalled_all_end(serve, order):
    servers = start(serve, 4)
    for server in servers[::order]:
        server.process.terminate()
    assert [it.process.wait(PATIENCE) for it in servers] == [0] * 4


def test_a_signalled_server_waits_for_a_paused_coordinator(serve):
    first, second = start(serve, 2)
    with stopped(first.pid):
        second.process.terminate()
        until_logged(second, "no coordinator")
    assert second.process.wait(PATIENCE) == 0
    assert has_all_rows(first)


@pytest.mark.parametrize("silent", ["coordinator", "taker"])
def test_a_server_that_cannot_leave_says_why_and_a_second_signal_ends_it(serve, silent):
    first, second, *third = start(serve, 2 if silent == "coordinator" else 3)
    if third:
        assert drain(first, first).returncode == 0
    with stopped((third or [first])[0].pid):
        second.process.terminate()
        # A terminal that closes sends this too.
        second.process.send_signal(signal.SIGHUP)
        awaited = "a silent server" if third else f"the coordinator at {first.address}"
        until_logged(second, f"it waits for {awaited}")
        assert "loses the rows that it alone has" in second.log.read_text()
        assert second.process.poll() is None
        second.process.terminate()
        assert second.process.wait(PATIENCE) == 0


def test_a_server_that_is_signalled_in_a_stall_hands_over_afterwards(serve):
    first, second = start(serve, 2)
    with stopped(second.pid):
        until_logged(first, "is down")
        second.process.terminate()
    assert second.process.wait(PATIENCE) == 0
    assert has_all_rows(first)


@pytest.mark.parametrize("holds_slots", [True, False])
def test_a_signalled_server_waits_for_a_stalled_taker(serve, holds_slots):
    first, second = start(serve, 2)
    assert drain(first, first).returncode == 0
    if holds_slots:
        taker = serve("--join", first.address)
        settled(sw.connect(first.address), 2)
    else:
        # It gets no slot while the server that has them all is paused.
        with stopped(second.pid):
            taker = serve("--join", first.address)
            taker.process.send_signal(signal.SIGSTOP)
    with stopped(taker.pid):
        until_logged(first, f"{taker.address} is down")
        second.process.terminate()
        until_logged(first, f"{second.address} is draining")
    assert second.process.wait(PATIENCE) == 0
    assert has_all_rows(taker)


def test_a_drain_whose_taker_dies_is_called_off(serve):
    first, second = start(serve, 2)
    assert drain(first, first).returncode == 0
    with Proxy(free_address()) as proxy, ThreadPoolExecutor() as pool:
        # No copy gets through to it, so the drain is still under way when it dies.
        proxy.most_sent = 0
        taker = serve("--join", first.address, "--advertise", proxy.address, listen=proxy.target)
        draining = pool.submit(drain, first, second)
        until_logged(first, f"{second.address} is draining")
        taker.kill()
        proxy.refuse()
        done = draining.result()
    assert (done.returncode, "no other server" in done.stderr) == (2, True)
    assert has_all_rows(second)


def test_a_second_interrupt_ends_a_server_at_once_and_a_dead_coordinator_does(serve):
    first, second, third = start(serve, 3)
    with stopped(first.pid):
        second.process.send_signal(signal.SIGINT)
        until_logged(second, "SIGINT ends it at once")
        second.process.send_signal(signal.SIGINT)
        assert second.process.wait(PATIENCE) == 0
    first.kill()
    third.process.terminate()
    assert third.process.wait(PATIENCE) == 0


def test_a_local_server_hands_over_on_sighup():
    with sw.local_cluster(2) as local, local.connect() as cluster:
        counter(cluster).assign(IDS, np.ones((len(IDS), 1)))
        pid = local.pids[0]
        os.kill(pid, signal.SIGHUP)
        wait_for(lambda: is_gone(pid))
        assert (counter(cluster).pull(IDS) == 1).all()

"""A follower goes on serving, whatever becomes of its source, and training goes on without it."""

import signal
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from fleet import Fleet, settled
from following import (
    HTTP,
    IDS,
    catches_up,
    metric,
    problems,
    random_table,
    rows_sent,
    watched,
)
from proxy import Proxy
from support import contents, counter, fetch, free_address, stopped, usage, wait_for

import shardwell as sw


def test_the_source_is_down_and_comes_back_from_its_folder(serve, follow, connect, tmp_path):
    address, flags = free_address(), ("--data", tmp_path / "data", *HTTP)
    source = serve(*flags, listen=address)
    table = random_table(connect(source), optimizer=sw.SGD(lr=1))
    expected = contents(table)
    follower = follow(source, "--dtype", "float16", *HTTP)
    served = connect(follower).sparse_table("t")
    before = contents(served)
    source.kill()
    wait_for(lambda: address in problems(follower))
    assert (contents(served), fetch(f"{follower.page}/readyz")[0]) == (before, 200)
    assert metric(follower, "follower_lag_seconds") > 1

    with stopped(follower.pid):
        source = serve(*flags, listen=address)
        assert contents(table) == expected
        table.push(IDS[:10], np.ones((10, 8)))
        table.remove(IDS[-5:])
    exact = table.pull(IDS, missing="zeros").astype(np.float16)
    wait_for(lambda: (served.pull(IDS, missing="zeros") == exact).all() and not problems(follower))
    assert rows_sent(source) == 15


def test_a_failover_and_a_new_coordinator(tmp_path, exits, follow, connect):
    fleet = Fleet(tmp_path, exits)
    coordinator = fleet.with_role("coordinator")
    # The only address that it was given is the one that fails.
    with watched(fleet.cluster, connect(follow(coordinator))) as go_on:
        coordinator.kill()
        go_on()


def test_a_silent_primary_is_left_for_its_backup(serve, follow, connect):
    first = serve("--in-memory", "--replicas", 2)
    second = serve("--in-memory", "--join", first.address)
    with watched(connect(first), connect(follow(first))) as go_on, stopped(second.pid):
        go_on()


def test_it_shows_no_row_that_a_failover_could_take_back(serve, follow, connect):
    first = serve("--in-memory", "--replicas", 2)
    second = serve("--in-memory", "--join", first.address)
    trainer = connect(first)
    table = counter(trainer)
    copy = connect(follow(first))
    served = catches_up(copy, table)
    with ThreadPoolExecutor(1) as pool, stopped(second.pid):
        pushed = pool.submit(table.push, IDS, np.ones((len(IDS), 1)))
        wait_for(lambda: served.pull(IDS).any())
        # Not before the backup, which lacks the push, has been given up.
        assert "is down" in first.log.read_text()
        pushed.result()


def test_servers_join_and_leave(serve, follow, connect):
    first = serve("--in-memory")
    trainer = connect(first)
    idle = random_table(trainer)
    copy = connect(follow(first))
    with watched(trainer, copy) as go_on:
        others = [serve("--in-memory", "--join", first.address) for _ in range(2)]
        settled(trainer, 3)
        go_on()
        others[0].process.send_signal(signal.SIGTERM)
        settled(trainer, 2)
    assert contents(copy.sparse_table("t")) == contents(idle)


def test_a_restore_switches_all_tables_at_once_and_sends_what_differs(
    trainer, source, follow, connect, tmp_path
):
    tables = [random_table(trainer, name) for name in "ab"]
    saved = tables[0].pull(IDS)
    trainer.save(tmp_path / "saved")
    for table in tables:
        table.add(IDS[:100], np.ones((100, 8)))
        table.assign([-1], np.ones((1, 8)))
    copy = connect(follow(source))
    served = [copy.sparse_table(name) for name in "ab"]
    sent = rows_sent(source)
    trainer.restore(tmp_path / "saved")

    def is_restored():
        rows = copy.pull(dict.fromkeys(served, IDS))
        is_saved = np.concatenate([(it[:100] == saved[:100]).all(1) for it in rows.values()])
        assert is_saved.all() or not is_saved.any()
        return is_saved.all()

    wait_for(is_restored, pause=0)
    assert [contents(it) for it in served] == [contents(it) for it in tables]
    assert rows_sent(source) - sent == 200


def test_a_source_that_lost_its_data_is_followed_once_it_is_restored(
    trainer, source, serve, follow, connect, tmp_path
):
    table = random_table(trainer)
    trainer.save(tmp_path / "saved")
    table.remove(IDS[:10])
    follower = follow(source)
    copy = connect(follower)
    before = contents(copy.sparse_table("t"))
    source.kill()
    trainer = connect(serve("--in-memory", "--storage", tmp_path, listen=source.address))
    trainer.sparse_table("t", 8)
    catches_up(copy, random_table(trainer, "new"))
    wait_for(lambda: "the source is a new cluster" in problems(follower))
    assert contents(copy.sparse_table("t")) == before
    trainer.restore(tmp_path / "saved")
    assert len(catches_up(copy, trainer.sparse_table("t"))) == len(IDS)


def test_a_stalled_follower_costs_training_nothing(trainer, source, follow, connect):
    table = counter(trainer, dim=64)
    ones = np.ones((len(IDS), 64), np.float32)
    table.push(IDS, ones)
    alone = usage(trainer, table)["bytes"]
    follower = follow(source)
    copy = connect(follower)
    table.push(IDS, ones)
    catches_up(copy, table)
    assert alone < usage(trainer, table)["bytes"] <= alone + 32 * len(IDS)
    with stopped(follower.pid):
        for _ in range(100):
            table.push(IDS, ones)
        assert usage(trainer, table)["bytes"] == alone
    assert (catches_up(copy, table).pull(IDS) == -102).all()


def test_clients_outlive_a_follower(trainer, source, split, follow):
    table = random_table(trainer)
    parts = split(source, 2)
    with sw.connect(parts[0].address) as copy:
        served = copy.sparse_table("t")
        for part in parts:
            part.kill()
            assert not copy.status()["ready"]
            part.restart()
            assert (served.pull(IDS) == table.pull(IDS)).all()

    twins = [follow(source) for _ in range(2)]
    with sw.connect(",".join(it.address for it in twins), timeout=3) as copy:
        served = copy.sparse_table("t")
        twins[0].kill()
        assert (served.pull(IDS) == table.pull(IDS)).all()
        twins[1].kill()
        with pytest.raises(sw.UnavailableError):
            served.pull(IDS)


def test_it_takes_nothing_from_a_follower_that_is_further_behind(
    trainer, source, follow, connect, exits
):
    table = counter(trainer)
    table.push(IDS, np.ones((len(IDS), 1)))
    tunnel = exits.enter_context(Proxy(source.address))
    fresh, stale = follow(source), follow(tunnel)
    connect(stale)
    balancer = exits.enter_context(Proxy(fresh.address))
    last = follow(balancer)
    copy = connect(last)
    with tunnel.holding:
        table.push(IDS, np.ones((len(IDS), 1)))
        served = catches_up(copy, table)
        balancer.target = stale.address
        fresh.kill()
        wait_for(lambda: "further behind" in problems(last))
        assert (served.pull(IDS) == -2).all()
    table.push(IDS, np.ones((len(IDS), 1)))
    catches_up(copy, table)

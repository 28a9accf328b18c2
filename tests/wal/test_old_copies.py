"""A server that comes back with old or damaged data never serves it as current."""

import re
import shutil

import numpy as np
import pytest
from durable import connect, everything, flip_a_bit, kill_all
from fleet import IDS, settled
from support import PATIENCE, counter, fill, shardwell, stopped, wait_for

import shardwell as sw

ONES = np.ones((len(IDS), 1))


def rows_sent(node):
    return [int(it) for it in re.findall(r"has caught up on \d+ slots, with (\d+) rows", node.log)]


@pytest.mark.parametrize("absence", ["killed", "paused"])
def test_a_server_that_was_away_is_sent_only_what_changed(nodes, absence):
    first, second = nodes(2, replicas=2)
    with connect([first]) as cluster:
        table = cluster.sparse_table("t", 4, optimizer=sw.Adam())
        waiting = cluster.sparse_table("waiting", 1, optimizer=sw.SGD(), admit_after=2)
        fill(table, 50_000)
        fill(waiting, 10)

        def change():
            fill(table, 200, 49_900)
            table.remove(range(100))
            fill(waiting, 10, 5)
            wait_for(lambda: len(cluster.status()["servers"]) == 1)

        if absence == "paused":
            with stopped(second.process.pid):
                change()
        else:
            second.kill()
            change()
            second.start()
        settled(cluster, 2)
        # A paused server finds the first write in its socket.
        assert sum(rows_sent(first)) in (110, 310)
        expected = everything(cluster)
        assert shardwell("drain", "--address", first.address, "0").returncode == 0
        second.restart()
        assert everything(cluster) == expected
        fill(waiting, 15)
        assert len(waiting) == 15


def test_two_servers_that_come_back_together_both_catch_up(nodes):
    first, *others = nodes(3, replicas=3)
    with connect([first]) as cluster:
        table = cluster.sparse_table("t", 4, optimizer=sw.Adam())
        fill(table, 50_000)
        kill_all(others)
        fill(table, 10, 50_000)
        wait_for(lambda: len(cluster.status()["servers"]) == 1)
        with stopped(first.process.pid):
            for node in others:
                node.start()
        settled(cluster, 3)
        assert sum(sum(rows_sent(it)) for it in (first, *others)) == 20


def test_the_last_survivor_is_waited_for(nodes):
    first, second, third = nodes(3, replicas=2)
    assert shardwell("drain", "--address", first.address, "0").returncode == 0
    with connect([first]) as cluster, connect([first], timeout=2) as hasty:
        table = counter(cluster)
        table.push(IDS, ONES)
        second.kill()
        table.push(IDS, ONES)
        third.kill()
        second.start()
        with pytest.raises(sw.UnavailableError):
            hasty.sparse_table("counter").pull(IDS)
        third.start()
        assert (table.pull(IDS) == -2).all()
        settled(cluster, 2)


@pytest.mark.parametrize("harm", ["a flipped bit", "a cut", "no log", "an old copy"])
@pytest.mark.parametrize("replicas", [1, 2])
def test_harm_is_named_and_mended_from_a_replica(nodes, harm, replicas):
    first, second = servers = nodes(2, replicas)
    with connect([first]) as cluster:
        table = counter(cluster)
        table.push(IDS, ONES)
        second.kill()
        copy = second.copy_data()
        second.start()
        settled(cluster, 2)
        for _ in range(9):
            table.push(IDS, ONES)
        assert shardwell("stop", "--address", first.address).returncode == 0
        assert [it.process.wait(PATIENCE) for it in servers] == [0, 0]
        if harm == "a flipped bit":
            flip_a_bit(damaged := second.segments[-1])
            named = f'{damaged}" is damaged at byte'
        elif harm == "a cut":
            (cut := second.segments[-1]).write_bytes(cut.read_bytes()[:1000])
            named = f'{cut}" is damaged at byte'
        elif harm == "no log":
            shutil.rmtree(second.data / "log")
            named = "is missing"
        else:
            second.put_back(copy)
            named = "is an old copy"
        second.start(), first.start()
        if replicas == 1:
            assert named in second.failure()
            assert "no other server has a sound copy of 512" in second.log
            return
        settled(cluster, 2)
        assert named in second.log or harm == "an old copy"
        assert shardwell("drain", "--address", first.address, "0").returncode == 0
        second.restart()
        assert (table.pull(IDS) == -10).all()


def test_damage_changes_no_file_and_the_sound_one_starts(node):
    server = node()
    with connect([server]) as cluster:
        table = counter(cluster)
        for _ in range(10):
            table.push(IDS, ONES)
        server.kill()
        sound = (segment := server.segments[0]).read_bytes()
        flip_a_bit(segment)
        assert "is damaged at byte" in server.start().failure()
        assert (server.segments, segment.stat().st_size) == ([segment], len(sound))
        segment.write_bytes(sound)
        server.start()
        assert (table.pull(IDS) == -10).all()


def test_a_torn_tail_is_dropped_with_whole_pushes(node):
    server = node()
    with connect([server]) as cluster:
        table = counter(cluster)
        for _ in range(10):
            table.push(IDS, ONES)
        server.kill()
        # As if the power had failed before the last sync.
        (server.data / "log/horizon").unlink(missing_ok=True)
        segment = server.segments[-1]
        segment.write_bytes(segment.read_bytes()[: -6 * len(IDS)])
        server.start()
        assert (table.pull(IDS) == -9).all()
        wait_for(lambda: "torn tail" in server.log)


def test_a_folder_serves_only_its_own_cluster(nodes, node):
    (first, second), other = nodes(2), node()
    kill_all([first, second])
    flags = "serve", "--listen", "127.0.0.1:0", "--data", second.data
    done = shardwell(*flags, "--join", other.address)
    assert (done.returncode, "another cluster" in done.stderr) == (1, True)
    done = shardwell(*flags)
    assert (done.returncode, "--join or --etcd that it had" in done.stderr) == (1, True)

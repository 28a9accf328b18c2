"""Without etcd, the cluster's state outlives the first server's disk, and is never an old one."""

import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from durable import connect, flip_a_bit, kill_all
from fleet import IDS, settled
from support import ROOT, counter, shardwell, wait_for

import shardwell as sw

ONES = np.ones((len(IDS), 1))


def with_old_copy(servers):
    """Returns a copy of the first server's folder that lacks a push and a table."""
    with connect(servers[:1]) as cluster:
        table = counter(cluster)
        servers[0].kill()
        old = servers[0].copy_data()
        servers[0].start()
        settled(cluster, len(servers))
        table.push(IDS, ONES)
        counter(cluster, "later").push(IDS, ONES)
    return old


def assert_current(cluster):
    assert cluster.tables() == ["counter", "later"]
    assert all((cluster.sparse_table(name).pull(IDS) == -1).all() for name in cluster.tables())


@pytest.mark.parametrize("harm", ["a flipped bit", "no file", "an old file"])
@pytest.mark.parametrize("size", [1, 2])
def test_the_state_file_is_mended_even_without_replicas(nodes, harm, size):
    first, *_ = servers = nodes(size)
    old = with_old_copy(servers)
    first.kill()
    if harm == "a flipped bit":
        flip_a_bit(first.data / "state")
    elif harm == "no file":
        (first.data / "state").unlink()
    else:
        shutil.copy(old / "state", first.data)
    with connect([first.start()]) as cluster:
        assert_current(cluster)
        assert "the coordinator's state was lost or old" in first.log
        assert ('state" is damaged at byte' in first.log) == (harm == "a flipped bit")
        first.restart()
        assert_current(cluster)
        assert "lost or old" not in first.log


@pytest.mark.parametrize("others", ["running", "killed"])
def test_replicas_outlive_the_first_servers_disk(nodes, others):
    first, *rest = servers = nodes(3, replicas=2)
    with connect([first]) as cluster:
        table = counter(cluster)
        table.push(IDS, ONES)
        cluster.federation("f", {"w": [3.0]}, rounds=1, clients_per_round=1)
        kill_all(servers if others == "killed" else [first])
        shutil.rmtree(first.data)
        first.start()
        if others == "killed":
            rest[0].start(), rest[1].start()
        table.push(IDS, ONES)
        settled(cluster, 3)
        kill_all(servers)
        for node in servers:
            node.start()
        assert (table.pull(IDS) == -2).all()
        assert wait_for(lambda: cluster.status()["federations"])[0]["name"] == "f"


@pytest.mark.parametrize("replicas", [1, 2])
def test_an_old_copy_of_the_coordinator_serves_nothing(nodes, replicas):
    first, second = servers = nodes(2, replicas)
    old = with_old_copy(servers)
    kill_all(servers)
    newer = first.data.rename(first.data.with_name("newer"))
    old.rename(first.data)
    with connect([first.start()], timeout=1) as hasty:
        for call in hasty.tables, lambda: hasty.sparse_table("counter"):
            with pytest.raises(
                sw.UnavailableError, match=f"hears from server 1 at {second.address}"
            ):
                call()
    second.start()
    if replicas == 1:
        assert "is an old copy of this server's folder" in first.failure()
        first.put_back(newer)
        first.start()
    with connect([first]) as cluster:
        assert_current(cluster)
        settled(cluster, 2)


@pytest.mark.parametrize("way", ["drain --force", "an empty folder"])
def test_the_coordinator_can_do_without_a_server_that_is_gone(nodes, way):
    first, second = servers = nodes(2, replicas=2)
    with connect([first]) as cluster, ThreadPoolExecutor(1) as pool:
        table = counter(cluster)
        table.push(IDS, ONES)
        kill_all(servers)
        shutil.rmtree(second.data)
        first.start()
        pulling = pool.submit(table.pull, IDS)
        wait_for(lambda: "shardwell drain --force" in first.log)
        if way == "drain --force":
            done = shardwell("drain", "--force", "--address", first.address, "1")
            assert done.returncode == 0, done.stderr
        else:
            second.start()
        assert (pulling.result() == -1).all()


def test_a_launched_cluster_outlives_its_coordinators_folder(tmp_path):
    for pushes in 1, 2:
        with sw.local_cluster(2, data=tmp_path) as local, local.connect() as cluster:
            counter(cluster).push(IDS, ONES)
            assert (counter(cluster).pull(IDS) == -pushes).all()
        shutil.rmtree(tmp_path / "coordinator")


def test_the_golden_copies_of_a_state_and_a_federation_open(tmp_path):
    folder = shutil.copytree(ROOT / "tests/golden/data-replicated-1", tmp_path / "data")
    with sw.local_cluster(2, replicas=2, data=folder) as local, local.connect() as cluster:
        assert counter(cluster).pull([7]) == 3
        federation = cluster.federation("f", {"w": [0.0]}, rounds=1, clients_per_round=1)
        assert federation.model()["w"] == 2


def test_a_clone_of_a_running_servers_folder_takes_nothing_from_it(nodes, node):
    first, second = nodes(2)
    with connect([first]) as cluster:
        table = counter(cluster)
        table.push(IDS, ONES)
        shutil.copytree(second.data, second.data.with_name("data-2"))
        table.push(IDS, ONES)
        clone = node("--join", first.address)
        wait_for(lambda: f"is running at {second.address}" in clone.log)
        with connect([first]) as later:
            assert (counter(later).pull(IDS) == -2).all()

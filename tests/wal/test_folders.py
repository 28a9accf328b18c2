"""Where data is kept, who may use it, and how much room it takes."""

import shutil
import sys
from pathlib import Path

import numpy as np
import psutil
import pytest
from durable import connect, everything
from fleet import IDS
from support import (
    ROOT,
    counter,
    edges_of,
    fill,
    free_address,
    kill,
    own_disk,
    run,
    script,
    shardwell,
    wait_for,
)

import shardwell as sw


def test_the_default_folder_is_named_after_the_port_private_and_locked(serve, tmp_path):
    env = {"XDG_STATE_HOME": str(tmp_path / "state")}
    server = serve(env={**env, "SHARDWELL_TOKEN": "t"})
    folder = tmp_path / "state/shardwell" / server.address.split(":")[1]
    assert server.process.stdout.readline() == f'keeping its data in "{folder}"\n'
    with sw.connect(server.address, token="t") as cluster:
        counter(cluster).assign([1], [[7]])
        assert not any(it.stat().st_mode & 0o077 for it in [folder, *folder.rglob("*")])
        done = shardwell("serve", "--listen", "127.0.0.1:0", "--data", folder)
        assert (done.returncode, "another server is using it" in done.stderr) == (1, True)
        server.kill()
        serve(listen=server.address, env={**env, "SHARDWELL_TOKEN": "t"})
        assert counter(cluster).pull([1]) == 7


def test_in_memory_keeps_nothing_and_takes_no_folder(serve, tmp_path):
    serve("--in-memory", env={"XDG_STATE_HOME": str(tmp_path / "state"), "SHARDWELL_TOKEN": "t"})
    assert not (tmp_path / "state").exists()
    for flags in ("--data", tmp_path), ("--sync", "always"):
        assert shardwell("serve", "--in-memory", *flags).returncode == 2


def test_sync_always_outlives_a_kill(node):
    server = node("--sync", "always")
    with connect([server]) as cluster:
        counter(cluster).assign([1], [[7]])
        server.restart()
        assert counter(cluster).pull([1]) == 7


def test_the_log_stays_about_twice_the_data_and_shrinks_with_it(node):
    server = node()
    rows, row_bytes = 100_000, 8 + 2 * 64 * 4
    with connect([server]) as cluster:
        table = cluster.sparse_table("t", 64, optimizer=sw.Adagrad())
        gradients = np.ones((10_000, 64), np.float32)
        for number in range(80):
            table.push(np.arange(10_000) + number % 10 * 10_000, gradients)
        wait_for(lambda: server.size() < 2.3 * rows * row_bytes)
        counter(cluster).assign([1], [[7]])
        cluster.drop("t")
        wait_for(lambda: server.size() < 4 << 20)
        server.restart()
        assert counter(cluster).pull([1]) == 7


def test_a_budget_that_is_too_small_is_refused_and_loses_nothing(node):
    server = node()
    with connect([server]) as cluster:
        table = cluster.sparse_table("t", 64, optimizer=sw.Adam(), resident=True)
        fill(table, 30_000)
        server.kill()
        assert "larger --max-memory" in server.start("--max-memory", "8MiB").failure()
        server.start()
        assert len(table) == 30_000


def test_a_full_disk_refuses_writes_and_reads_go_on(serve, tmp_path):
    (disk := tmp_path / "disk").mkdir()
    server = serve("--data", disk / "data", under=own_disk(disk, "48m"))
    inside = Path(f"/proc/{server.pid}/root{disk}")
    with sw.connect(server.address) as cluster:
        table, ones = counter(cluster), np.ones((len(IDS), 1))
        table.push(IDS, ones)
        with pytest.raises(OSError, match="No space"):
            (inside / "other").write_bytes(bytes(48 << 20))
        with pytest.raises(sw.MemoryFullError, match=r"disk of .* is full"):
            table.push(IDS, ones)
        assert (table.pull(IDS) == -1).all()
        (inside / "other").unlink()
        table.push(IDS, ones)

        large = cluster.sparse_table("large", 256, optimizer=sw.SGD())
        with pytest.raises(sw.MemoryFullError, match=r"disk of .* is full"):  # noqa: PT012
            for start in range(0, 100_000, 500):
                fill(large, 500, start)
        assert len(large) == start
        cluster.drop("large")
        wait_for(lambda: shutil.disk_usage(inside).used < 8 << 20)
        table.push(IDS, ones)
        assert (table.pull(IDS) == -3).all()


def test_a_server_starts_on_a_full_disk(serve, tmp_path):
    (disk := tmp_path / "disk").mkdir()
    # The shell keeps the disk, and starts the server again when that has been killed.
    twice = [*own_disk(disk, "48m"), "sh", "-c", '"$@"; exec "$@"', "sh"]
    server = serve("--data", disk / "data", under=twice, listen=free_address())
    try:
        with sw.connect(server.address) as cluster:
            counter(cluster).assign([1], [[7]])
            with pytest.raises(OSError, match="No space"):
                Path(f"/proc/{server.pid}/root{disk}/other").write_bytes(bytes(48 << 20))
    finally:
        kill(psutil.Process(server.pid).children()[0].pid)
    with sw.connect(server.address) as cluster:
        assert cluster.sparse_table("counter").pull([1]) == 7
        cluster.drop("counter")


def test_a_private_server_has_its_data_in_the_next_script(tmp_path):
    for pushes in 1, 2:
        with sw.connect(data=tmp_path / "data") as cluster:
            counter(cluster).push([1], [[1]])
            assert counter(cluster).pull([1]) == -pushes
            with pytest.raises(sw.UnavailableError, match="another server is using it"):
                sw.connect(data=tmp_path / "data")
    with pytest.raises(sw.InvalidInputError, match="of a single server"):
        sw.local_cluster(data=tmp_path / "data")
    with pytest.raises(sw.InvalidInputError, match="for a private server"):
        sw.connect("127.0.0.1:1", data=tmp_path / "data")
    for bad in "", 3, "s3://bucket/data":
        with pytest.raises(sw.InvalidInputError, match="path of a folder"):
            sw.connect(data=bad)


def test_a_script_does_not_wait_for_the_ranks_of_the_last(tmp_path):
    path = script(
        tmp_path,
        """
        import os
        import shardwell as sw
        cluster = sw.connect(data="data")
        table = cluster.sparse_table("t", 1, optimizer=sw.SGD(lr=1), init=sw.Constant(0))
        with cluster.job(heartbeat_timeout=600).step() as step:
            step.push(table, [7], [[1]])
        print(table.pull([7]).item(), flush=True)
        os.kill(os.getpid(), 9)
        """,
    )
    assert [run(sys.executable, path, cwd=tmp_path).stdout for _ in range(2)] == [
        "-1.0\n",
        "-2.0\n",
    ]


def test_a_local_cluster_has_its_data_and_its_size_again(tmp_path):
    ones = np.ones((len(IDS), 1))
    changes = [sw.LocalCluster.add_server, lambda local: local.drain_server(0), lambda _: None]
    for pushes, (servers, change) in enumerate(zip([2, 3, 2], changes, strict=True), 1):
        with sw.local_cluster(2, replicas=2, data=tmp_path) as local, local.connect() as cluster:
            assert len(local.pids) == servers
            counter(cluster).push(IDS, ones)
            change(local)
            assert (counter(cluster).pull(IDS) == -pushes).all()
    with pytest.raises(sw.InvalidInputError, match="has 2 replicas, not 1"):
        sw.local_cluster(2, data=tmp_path)


def test_a_run_has_the_data_of_the_last(tmp_path):
    path = script(
        tmp_path,
        """
        import shardwell as sw
        cluster = sw.connect()
        table = cluster.sparse_table("t", 1, optimizer=sw.SGD(lr=1), init=sw.Constant(0))
        with cluster.job() as job, job.step() as step:
            step.push(table, range(100), [[1]] * 100)
        print(table.pull(range(100)).sum())
        """,
    )
    for expected in "[0] -100.0\n", "[0] -200.0\n":
        done = shardwell("run", "--servers", 2, "--data", tmp_path / "data", path)
        assert (done.returncode, done.stdout) == (0, expected), done.stderr
    assert run(sys.executable, path).stdout == "-100.0\n"


def make_golden(cluster):
    settings = {"dtype": "float16", "admit_after": 2, "max_rows": 9, "track_scores": True}
    rich = cluster.sparse_table("rich", 3, optimizer=sw.Adam(0.5), init=sw.Constant(1), **settings)
    rich.push([1, 1, 2], [[0.5] * 3] * 3)
    dense = cluster.dense_table("dense", np.arange(3, dtype=np.float32), optimizer=sw.SGD(lr=1))
    with cluster.job() as job, job.step() as step:
        step.push(dense, np.ones(3, np.float32))
    graph = cluster.graph("g", in_edges=True)
    graph.add_edges([1, 1], [-7, 8], [0.5, 2])
    graph.set_features("x", [1], np.ones((1, 2), np.float32))
    cluster.federation("f", {"w": [2.0]}, rounds=1, clients_per_round=1)
    plain = cluster.sparse_table("plain", 2, optimizer=sw.Adagrad(lr=0.1), init=sw.Constant(1))
    plain.push([7, 8, -(2**63)], [[3, 3]] * 3)
    plain.remove([8])
    plain.push([7], [[4, 4]])


def test_the_golden_folder_opens(tmp_path):
    folder = shutil.copytree(ROOT / "tests/golden/data-1", tmp_path / "data")
    with sw.connect(data=folder) as cluster, sw.connect() as twin:
        make_golden(twin)
        assert everything(cluster) == everything(twin)
        assert cluster.sparse_table("plain").pull([7]) == pytest.approx(0.82)
        assert edges_of(cluster.graph("g", in_edges=True)) == [(1, -7, 0.5), (1, 8, 2)]
        assert wait_for(lambda: cluster.status()["federations"])[0]["name"] == "f"
        for it in cluster, twin:
            it.sparse_table("rich").push([1, 2], [[1] * 3] * 2)
        assert everything(cluster) == everything(twin)

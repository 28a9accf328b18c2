"""Cold rows through restarts, failovers, moves and damage."""

import os
import re
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from durable import connect, everything, kill_all
from fleet import settled
from spilling import BUDGET, ROWS, bits, damage, load, make, total, train, twin, until_cold
from support import ROOT, counter, own_disk, shardwell, wait_for

import shardwell as sw

ALL_COLD = {"SHARDWELL_SPILL_ALL": "1"}


@pytest.fixture
def small(node):
    def small(servers=1, replicas=1, **options):
        flags = "--max-memory", BUDGET
        first = node(*flags, "--servers", servers, "--replicas", replicas, **options)
        return [
            first,
            *(node(*flags, "--join", first.address, **options) for _ in range(servers - 1)),
        ]

    return small


@pytest.mark.parametrize("settings", [{}, {"max_rows": 10**6, "track_scores": True}])
def test_restarts_change_no_bit(small, settings):
    def work(cluster, fault=lambda: None):
        table = load(make(cluster, **settings))
        for seed in range(3):
            fault()
            train(table, 12, seed)
        return table.shrink(min_score=0.15) if settings else 0, bits(table)

    (server,) = small()
    with connect([server]) as cluster:
        assert work(cluster, server.restart) == twin(work)


def test_kills_while_rows_are_being_spilled_and_moved_lose_nothing(small):
    (server,) = small()
    ending, counts = threading.Event(), np.zeros(30_000)
    with connect([server]) as cluster, ThreadPoolExecutor() as pool:
        table = counter(cluster, dim=128)

        def work():
            random = np.random.default_rng(0)
            while not ending.is_set():
                ids = random.choice(30_000, 1000, replace=False)
                table.push(ids, np.ones((1000, 128)))
                counts[ids] += 1

        working = pool.submit(work)
        try:
            for pushes in 50, 52, 80, 81, 120, 150:
                wait_for(lambda: counts.sum() >= pushes * 1000 or working.done())  # noqa: B023
                server.restart()
        finally:
            ending.set()
        working.result()
        assert (table.pull(np.arange(30_000)) == -counts[:, None]).all()


def test_a_server_restarts_with_less_memory_and_on_other_cores(node):
    server = node()
    with connect([server]) as cluster:
        before = bits(table := load(make(cluster)))
        server.kill()
        server.start("--max-memory", BUDGET)
        assert bits(table) == before
        assert total(cluster, "cold_rows") > ROWS // 2
        expected = bits(train(table, 10))
        server.kill()
        server.options = {"under": ["taskset", "-c", str(min(os.sched_getaffinity(0)))]}
        server.start()
        assert bits(table) == expected


def test_cold_rows_fail_over_catch_up_and_drain(small):
    def work(cluster, faults=(lambda: None,) * 3):
        table = load(make(cluster))
        for seed, fault in enumerate(faults):
            fault()
            train(table, 5, seed)
        return bits(table)

    servers = small(3, 2)
    with connect(servers) as cluster:

        def come_back():
            servers[1].start()
            settled(cluster, 3)

        def drain():
            done = shardwell("drain", servers[2].address, "--address", servers[0].address)
            assert done.returncode == 0, done.stderr

        assert work(cluster, [servers[1].kill, come_back, drain]) == twin(work)
        wait_for(lambda: not (servers[2].data / "cold").exists())


def test_a_bad_block_is_named_and_never_reads_as_a_new_row(small, tmp_path):
    (server,) = small(env=ALL_COLD)
    with connect([server]) as cluster:
        table = counter(cluster, dim=32)
        table.push([5, 6], np.ones((2, 32)))
        until_cold(cluster, 2)
        damage(server.data / "cold")
        for call in (
            lambda: table.pull([5]),
            lambda: table.pull([6]),
            lambda: table.push([5, 7], np.ones((2, 32))),
            lambda: list(table.items()),
            lambda: cluster.save(tmp_path / "saves"),
        ):
            with pytest.raises(sw.ShardwellError, match=r'cold" is damaged at byte.*"counter"'):
                call()
        assert table.contains([5, 6, 7]).tolist() == [True, True, False]
        assert "is damaged at byte" in server.log
        assert total(cluster, "damaged_rows") == 2
        table.remove([5])
        assert not table.pull([5]).any()


def test_bad_blocks_are_mended_from_a_replica(small):
    servers = small(2, 2, env=ALL_COLD)
    with connect(servers) as cluster:
        table = load(make(cluster), 6000)
        until_cold(cluster, 12_000)
        damage(servers[1].data / "cold")
        assert bits(train(table, 2, rows=6000)) == twin(
            lambda plain: bits(train(load(make(plain), 6000), 2, rows=6000))
        )
        assert total(cluster, "mended_rows") > 2000


def test_a_bad_row_is_mended_from_a_server_that_has_come_back(small):
    servers = small(2, 2, env=ALL_COLD)
    with connect(servers) as cluster:
        table = load(make(cluster), 6000)
        before, rows = bits(table), table.pull(np.arange(0, 6000, 500) * 7919 - 10**6)
        until_cold(cluster, 12_000)
        stored = (path := servers[1].data / "cold").read_bytes()
        with path.open("r+b") as file:
            for row in rows:
                for found in re.finditer(re.escape(row.tobytes()), stored):
                    file.seek(found.start())
                    file.write(bytes(4))
        servers[0].restart()
        wait_for(lambda: total(cluster, "mended_rows") >= len(rows))
        settled(cluster, 2)
        assert bits(table) == before


def test_a_missing_file_is_named_at_the_start(small):
    (server,) = small()
    with connect([server]) as cluster:
        train(load(make(cluster)), 10)
    kill_all([server])
    path = server.data / "cold"
    path.rename(aside := server.data / "aside")
    assert 'cold" is missing or cut short' in server.start().failure()
    aside.rename(path)
    with connect([server.start()]) as cluster:
        assert len(make(cluster)) == len(twin(lambda it: bits(train(load(make(it)), 10)))[0]) // 8


def test_a_tenth_of_the_disk_stays_free_and_reads_go_on(serve, tmp_path):
    (folder := tmp_path / "disk").mkdir()
    server = serve("--data", folder / "data", "--max-memory", BUDGET, under=own_disk(folder, "90m"))
    with sw.connect(server.address) as cluster:
        table = counter(cluster, dim=128)
        with pytest.raises(sw.MemoryFullError, match="a tenth of its disk"):  # noqa: PT012
            for start in range(0, 200_000, 2000):
                table.push(np.arange(start, start + 2000), np.ones((2000, 128)))
        disk = os.statvfs(f"/proc/{server.pid}/root{folder}")
        assert disk.f_bavail >= disk.f_blocks / 10
        assert start > 40_000
        assert (table.pull(np.arange(start)) == -1).all()


def make_golden(cluster):
    settings = {"dtype": "float16", "max_rows": 99, "track_scores": True}
    table = cluster.sparse_table("t", 3, optimizer=sw.Adam(0.5), init=sw.Constant(1), **settings)
    table.push(np.arange(-20, 20), np.arange(120).reshape(40, 3), clicks=np.arange(40) % 2)
    cluster.graph("g", in_edges=True).set_features("x", [1, -7], np.arange(18.0).reshape(2, 9))


def test_the_golden_folder_opens(tmp_path):
    shutil.unpack_archive(ROOT / "tests/golden/data-1-cold.tar.gz", tmp_path, filter="data")
    with sw.connect(data=tmp_path / "data") as cluster, sw.connect() as plain:
        assert total(cluster, "cold_rows") == 42
        make_golden(plain)
        for it in cluster, plain:
            assert it.sparse_table("t").shrink(min_score=0.5) == 20
            it.sparse_table("t").push([1, 2, 3], [[1] * 3] * 3)
        assert everything(cluster) == everything(plain)

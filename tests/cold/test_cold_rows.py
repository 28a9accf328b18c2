"""A table that outgrows its server's memory gives the bits of one that does not."""

import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from spilling import BUDGET, DIM, ROWS, bits, disks, load, make, total, train, twin
from support import as_ranks, counter, fetch, run, script, shardwell, usage, wait_for

import shardwell as sw


@pytest.fixture
def small(tmp_path):
    with sw.local_cluster(max_memory=BUDGET, data=tmp_path / "data") as local:
        yield local


@pytest.fixture
def tight(small):
    with small.connect() as cluster:
        yield cluster


@pytest.mark.parametrize(
    "settings",
    [{}, {"dtype": "bfloat16", "admit_after": 2}, {"max_rows": 50_000, "track_scores": True}],
    ids=["plain", "narrow and admitted", "evicted and shrunk"],
)
def test_training_gives_the_same_bits(tight, settings):
    def work(cluster):
        table = train(load(load(make(cluster, **settings))), 15)
        table.remove(np.arange(0, ROWS, 3) * 7919 - 10**6)
        shrunk = table.shrink(decay=0.5, min_score=0.06) if "track_scores" in settings else 0
        return shrunk, bits(train(table, 15, seed=1)), len(table)

    assert work(tight) == twin(work)
    (server,) = tight.status()["servers"]
    assert server["disk"]["cold_rows"] > 10_000
    assert server["disk"]["misses"] > 10_000
    assert server["bytes"] < server["max_memory"]


def test_threads_that_share_cold_rows_lose_no_update(tight):
    table = counter(tight, dim=128)

    def work(seed):
        ids = np.random.default_rng(seed).integers(0, 40_000, (25, 1500))
        for batch in ids:
            table.pull(batch)
            table.push(batch, np.ones((len(batch), 128)))
        return np.bincount(ids.ravel(), minlength=40_000)

    with ThreadPoolExecutor(6) as pool:
        counts = sum(pool.map(work, range(6)))
    assert (table.pull(np.arange(40_000)) == -counts[:, None]).all()


def test_a_sync_job_steps_cold_rows(small):
    def rank(cluster, job):
        table = make(cluster)
        random = np.random.default_rng(job.rank)
        for _ in range(8):
            ids = random.integers(0, ROWS, 1500) * 7919 - 10**6
            with job.step() as step:
                step.push(table, ids, table.pull(ids) + 1)

    def work(local):
        with local.connect() as cluster:
            table = load(make(cluster))
            as_ranks(local, 2, rank)
            return bits(table)

    with sw.local_cluster() as plain:
        assert work(small) == work(plain)


def test_saves_and_scans_leave_the_hot_rows_where_they_are(tight, tmp_path):
    table = load(make(tight))
    hot = np.arange(2000) * 7919 - 10**6
    for _ in range(10):
        table.pull(hot)
    misses = total(tight, "misses")
    tight.save(tmp_path / "saves")
    assert sum(len(ids) for ids, _ in table.items()) == ROWS
    table.pull(hot)
    assert total(tight, "misses") == misses


def test_checkpoints_hold_cold_rows_and_restore_beyond_memory(tight, tmp_path):
    table = train(load(make(tight)), 5)
    tight.save(tmp_path / "saves")
    train(table, 3, seed=1).remove([-(10**6)])
    assert tight.save(tmp_path / "saves", incremental=True).rows < ROWS // 5
    expected = bits(train(table, 5, seed=2))

    def work(cluster):
        cluster.restore(tmp_path / "saves")
        return bits(train(cluster.sparse_table("t"), 5, seed=2))

    assert work(tight) == expected
    assert twin(work) == expected


def test_cold_rows_expire_and_give_their_disk_back(tight, tmp_path):
    table = load(make(tight))
    (path,) = tmp_path.glob("data/*/cold")
    assert path.stat().st_blocks * 512 > 15e6
    make(tight, ttl=0.01)
    wait_for(lambda: len(table) == 0)
    wait_for(lambda: path.stat().st_blocks * 512 < 5e6)


def test_rewriting_does_not_grow_the_file_for_ever(tight, tmp_path):
    table = load(make(tight))
    (path,) = tmp_path.glob("data/*/cold")
    random = np.random.default_rng(0)
    for _ in range(100):
        table.add(random.integers(0, ROWS, 3000) * 7919 - 10**6, np.ones((3000, DIM)))
    wait_for(lambda: path.stat().st_blocks * 512 < 2 * ROWS * (8 + 12 * DIM))


def test_a_resident_table_stays_in_memory_and_can_become_one(tight):
    kept = load(make(tight, "kept", resident=True), 3000)
    later = load(make(tight, "later"), 3000)
    load(make(tight))
    assert (usage(tight, kept)["cold_rows"], usage(tight, later)["cold_rows"]) == (0, 3000)
    make(tight, "later", resident=True)
    wait_for(lambda: usage(tight, later)["cold_rows"] == 0)
    assert bits(later)[0] == bits(kept)[0]
    with pytest.raises(sw.MemoryFullError, match="resident and dense tables"):
        load(kept)
    train(make(tight), 1, rows=ROWS // 2)


def test_a_table_that_would_not_fit_cannot_become_resident(tight):
    table = load(make(tight))
    with pytest.raises(sw.MemoryFullError, match="the new settings of table"):
        make(tight, resident=True)
    assert not table.settings["resident"]


def test_a_table_that_is_no_longer_resident_makes_room(tight):
    table = make(tight, resident=True)
    with pytest.raises(sw.MemoryFullError):
        load(table)
    assert len(load(make(tight, resident=False))) == ROWS


def test_removed_cold_rows_give_back_the_memory_of_their_times_and_scores(tight):
    table = tight.sparse_table("t", 64, optimizer=sw.SGD(), ttl=999, track_scores=True)
    for ids in np.arange(60_000).reshape(-1, 2000):
        table.push(ids, np.ones((2000, 64)), clicks=ids % 2)
    before = usage(tight, table)
    table.remove(np.arange(48_000))
    wait_for(lambda: usage(tight, table)["bytes"] < before["bytes"] - 48_000 * 30)
    assert (table.shrink(min_score=0.5), len(table)) == (6000, 6000)
    assert table.contains(np.arange(48_001, 60_000, 2)).all()


@pytest.mark.parametrize("writers", [1, 3])
def test_a_used_up_disk_refuses_only_new_rows(tmp_path, writers):
    with (
        sw.local_cluster(max_memory=BUDGET, data=tmp_path, max_disk="80MiB") as local,
        local.connect() as cluster,
    ):
        table = counter(cluster, dim=128)
        ones = np.ones((2000, 128))
        with pytest.raises(sw.MemoryFullError, match="--max-disk of 83886080") as raised:  # noqa: PT012
            for start in range(0, 200_000, 2000):
                table.push(np.arange(start, start + 2000), ones)
        assert len(table) == start + 2000 - len(raised.value.ids) > 40_000

        def update(ids):
            table.push(ids, ones)
            return disks(cluster)[0]["bytes"]

        twice = np.random.default_rng(0).permutation(np.arange(start).repeat(2))
        with ThreadPoolExecutor(writers) as pool:
            assert max(pool.map(update, twice.reshape(-1, 2000))) <= 80 << 20
        assert (table.pull(np.arange(start)) == -3).all()
        table.remove(np.arange(start // 2))
        table.push(-np.arange(2000), ones)


def test_a_graph_takes_memory_from_hot_rows(tight):
    before = bits(load(make(tight)))
    graph = tight.graph("g")
    for start in range(0, 100_000, 5000):
        graph.add_edges(np.arange(5000), np.arange(5000) % 97 + start // 5000)
    assert usage(tight, graph)["edges"] == 100_000
    assert bits(make(tight)) == before


def test_the_private_server_spills_too(tmp_path):
    code = """
        import numpy as np, shardwell as sw
        with sw.connect(data="data") as cluster:
            table = cluster.sparse_table("t", 128)
            for ids in np.arange(40_000).reshape(-1, 2000):
                table.assign(ids, np.ones((2000, 128)) * ids[:, None])
            assert (table.pull(np.arange(40_000))[:, 5] == np.arange(40_000)).all()
            print(cluster.status()["tables"][0]["cold_rows"])
    """
    path = script(tmp_path, code)
    done = run(sys.executable, path, cwd=tmp_path, env={"SHARDWELL_MAX_MEMORY": BUDGET})
    assert int(done.stdout or 0) > 10_000, done.stderr


def test_status_and_metrics_show_the_disk(serve):
    server = serve("--max-memory", BUDGET, "--http", "127.0.0.1:0")
    with sw.connect(server.address) as cluster:
        train(load(make(cluster)), 3)
        (disk,) = disks(cluster)
    assert disk["bytes"] > 15e6
    assert min(disk["hits"], disk["misses"], disk["reads"], disk["waited_seconds"]) > 0
    rate = disk["hits"] / (disk["hits"] + disk["misses"])
    assert f"{rate:.1%}" in shardwell("status", "--address", server.address).stdout
    lines = fetch(f"{server.page.rstrip('/')}/metrics")[1].splitlines()
    (misses,) = (it for it in lines if it.startswith("shardwell_row_misses_total"))
    assert float(misses.split()[-1]) == disk["misses"]


def test_a_limit_on_the_disk_needs_a_folder_and_some_room(tmp_path):
    with pytest.raises(sw.InvalidInputError, match="needs data="):
        sw.local_cluster(max_disk="1GiB")
    with pytest.raises(sw.InvalidInputError, match="at least 64MiB"):
        sw.local_cluster(max_disk=1000, data=tmp_path)
    assert "--max-disk" in shardwell("serve", "--in-memory", "--max-disk", "1GiB").stderr


def test_searches_exports_and_followers_see_cold_rows(serve, tmp_path):
    def work(cluster):
        table = train(load(make(cluster)), 3)
        found = table.search(np.random.default_rng(0).standard_normal((3, DIM)), 50)
        table.export(tmp_path / "t.safetensors")
        exported = sw.open_export(tmp_path / "t.safetensors").pull(np.arange(ROWS) * 7919 - 10**6)
        return [it.tobytes() for it in (*found, exported)]

    source = serve("--max-memory", BUDGET)
    with sw.connect(source.address) as cluster:
        assert work(cluster) == twin(work)
        misses = total(cluster, "misses")
        with sw.connect(serve("--follow", source.address).address) as follower:
            assert bits(follower.sparse_table("t")) == bits(make(cluster))
        assert total(cluster, "misses") == misses

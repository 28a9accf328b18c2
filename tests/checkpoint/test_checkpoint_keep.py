"""What `keep` and the cleaning up of leftovers may delete, and what they must."""

import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support import contents, counter, fill, own_disk, stopped, wait_for

import shardwell as sw


def numbers(folder):
    return [it.number for it in sw.checkpoints(folder)]


def flip_a_bit(folder, number):
    """Leaves the file's size and its time of modification as they were."""
    path = next(folder.glob(f"checkpoint-{number:08}-*/*.rows"))
    before, data = path.stat(), bytearray(path.read_bytes())
    data[len(data) // 4] ^= 1
    path.write_bytes(data)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


@pytest.mark.parametrize("rows", [None, 0, 10], ids=["no table", "empty table", "small table"])
def test_restarts_without_a_restore_leave_the_real_checkpoint(tmp_path, rows):
    with sw.connect() as cluster:
        fill(table := counter(cluster), 100)
        cluster.save(tmp_path, keep=2)
        fill(table, 100, start=100)
        cluster.save(tmp_path, keep=2, incremental=True)
        real = contents(table)
    for _ in range(4):
        with sw.connect() as cluster:
            if rows is not None:
                fill(counter(cluster), rows)
            for _ in range(2):
                cluster.save(tmp_path, keep=1, incremental=True)
    assert len(numbers(tmp_path)) <= 6
    with sw.connect() as cluster:
        cluster.restore(tmp_path, number=2)
        assert contents(cluster.sparse_table("counter")) == real


def test_runs_from_scratch_do_not_pile_up(tmp_path):
    for _ in range(5):
        with sw.connect() as cluster:
            fill(counter(cluster), 100)
            cluster.graph("graph").add_edges([1, 2], [2, 3])
            for _ in range(2):
                cluster.save(tmp_path, keep=1)
    assert numbers(tmp_path) == [8, 10]


def test_resumed_runs_keep_no_more_than_asked(tmp_path):
    for _ in range(3):
        with sw.connect() as cluster:
            cluster.restore(tmp_path, missing_ok=True)
            fill(table := counter(cluster), 100)
            cluster.save(tmp_path, keep=1)
            table.clear()
            cluster.save(tmp_path, keep=1)
    assert numbers(tmp_path) == [6]


def test_each_table_keeps_its_newest_sound_checkpoint(tmp_path):
    with sw.connect() as cluster:
        for name in "ab":
            fill(counter(cluster, name), 100)
        cluster.save(tmp_path)
        cluster.save(tmp_path, tables=["a"])
        flip_a_bit(tmp_path, 2)
        for _ in range(3):
            cluster.save(tmp_path, tables=["b"], keep=1)
        assert numbers(tmp_path) == [1, 2, 5]
        cluster.save(tmp_path, tables=["a"], keep=1)
        assert numbers(tmp_path) == [5, 6]


def test_savers_that_share_a_folder_keep_one_each(tmp_path):
    with sw.local_cluster() as one, sw.local_cluster() as two, sw.local_cluster() as three:
        clusters = [local.connect() for local in (one, two, three)]
        for cluster in clusters:
            fill(counter(cluster), 10)
        for cluster in clusters * 2:
            cluster.save(tmp_path, keep=1, incremental=True)
        for cluster in clusters:
            cluster.close()
    assert numbers(tmp_path) == [4, 5, 6]


@pytest.mark.parametrize("restart", ["never", "before the drop", "after the next save"])
def test_a_dropped_table_holds_no_checkpoint_back(tmp_path, restart):
    def restart_if(now, cluster):
        if restart != now:
            return cluster
        cluster.close()
        cluster = sw.connect()
        cluster.restore(tmp_path)
        return cluster

    cluster = sw.connect()
    for name in ("stays", "goes", "returns"):
        fill(counter(cluster, name), 10)
    cluster.save(tmp_path, keep=2)
    cluster = restart_if("before the drop", cluster)
    cluster.drop("goes")
    cluster.drop("returns")
    counter(cluster, "returns")
    cluster.save(tmp_path, keep=2)
    with restart_if("after the next save", cluster) as cluster:
        cluster.save(tmp_path, keep=2)
    assert numbers(tmp_path) == [2, 3]


def test_a_table_that_is_restored_after_its_drop_counts_again(tmp_path):
    with sw.connect() as cluster:
        fill(counter(cluster), 10)
        cluster.save(tmp_path)
        cluster.drop("counter")
        cluster.save(tmp_path)
        cluster.restore(tmp_path, number=1)
        cluster.save(tmp_path, keep=1)
    with sw.connect() as cluster:
        cluster.save(tmp_path, keep=1)
    assert numbers(tmp_path) == [3, 4]


@pytest.mark.parametrize("rows", [100, 40_000], ids=["small", "too large to be read each time"])
@pytest.mark.parametrize("damaged", [2, 3])
def test_nothing_is_built_on_a_flipped_bit(tmp_path, rows, damaged):
    with sw.connect() as cluster:
        fill(table := counter(cluster, dim=64), rows)
        cluster.save(tmp_path, keep=2)
        cluster.save(tmp_path, keep=2)
        table.push(range(10), np.ones((10, 64)))
        assert cluster.save(tmp_path, incremental=True).parent == 2
        flip_a_bit(tmp_path, damaged)
        saves = [cluster.save(tmp_path, incremental=True, keep=2) for _ in range(2)]
        assert [it.parent for it in saves] == [None, 4]
        assert numbers(tmp_path) == [4, 5]
        cluster.restore(tmp_path)
        assert len(table) == rows


def test_a_crashed_saves_leftovers_make_room_for_the_next(serve, tmp_path):
    (disk := tmp_path / "disk").mkdir()
    server = serve("--storage", disk, under=own_disk(disk, "2m"))
    inside = f"/proc/{server.pid}/root{disk}"
    with sw.connect(server.address) as cluster:
        fill(counter(cluster, dim=64), 2000)
        cluster.save(disk, keep=1)
        os.mkdir(leftover := f"{inside}/checkpoint-00000002-00000000000000aa")
        for name, size in [("manifest.draft", 0), ("00000000000000bb.rows", 1_300_000)]:
            with open(f"{leftover}/{name}", "wb") as file:
                file.write(bytes(size))
        assert cluster.save(disk, keep=1).number == 2
    assert len(os.listdir(inside)) == 2


def test_a_save_under_way_is_no_leftover(tmp_path):
    with (
        sw.local_cluster(2) as local,
        local.connect() as cluster,
        sw.local_cluster() as other_local,
        other_local.connect() as other,
        ThreadPoolExecutor() as pool,
    ):
        fill(table := counter(cluster), 100)
        with stopped(local.pids[1]):
            saving = pool.submit(cluster.save, tmp_path)
            [written] = wait_for(lambda: list(tmp_path.glob("*/*.rows")))
            # The other save cleans up, and is then called off.
            with (
                stopped(other_local.pids[0]),
                other_local.connect(timeout=0.5) as hasty,
                pytest.raises(sw.UnavailableError, match="without progress"),
            ):
                hasty.save(tmp_path)
            assert written.exists()
        assert saving.result().number == 1
        other.restore(tmp_path)
        assert contents(other.sparse_table("counter")) == contents(table)

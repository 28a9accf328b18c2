"""Damaged files, full disks, dead processes, and places that a server must not touch."""

import json
import os
import shutil
import signal
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import xxhash
from proxy import Proxy
from support import (
    background,
    contents,
    counter,
    fill,
    kill,
    own_disk,
    script,
    shardwell,
    stopped,
    wait_for,
)

import shardwell as sw


@pytest.fixture
def chain(cluster, make, tmp_path):
    """Two checkpoints, and live tables that have moved on since."""
    tables = [make(4), make(4, admit_after=2)]
    for start in (0, 100, 200):
        for table in tables:
            fill(table, 60, start)
            fill(table, 30, start)
            table.remove([start - 100])
        if start < 200:
            cluster.save(tmp_path, incremental=True, extra=b"extra")
    live = [contents(table) for table in tables]
    yield [it for it in sorted(tmp_path.rglob("*")) if it.is_file() and it.name != "extra"] + [
        sorted(tmp_path.glob("*/extra"))[-1]
    ]
    assert [contents(table) for table in tables] == live
    assert sum(it["rows"] for it in cluster.status()["servers"]) == sum(map(len, live))


def flipped(data, at):
    return data[:at] + bytes([data[at] ^ 0x10]) + data[at + 1 :]


def test_a_manifest_that_lists_a_file_twice_is_refused(single, tmp_path):
    fill(counter(single), 10)
    single.save(tmp_path)
    [path] = tmp_path.glob("*.json")
    checkpoint = json.loads(path.read_text())["checkpoint"]
    checkpoint["tables"].append({**checkpoint["tables"][0], "name": "other"})
    text = json.dumps(checkpoint)
    checksum = xxhash.xxh3_64_hexdigest(text.encode())
    path.write_text(f'{{"format":1,"checksum":"{checksum}","checkpoint":{text}}}')
    with pytest.raises(sw.CorruptCheckpointError, match="twice"):
        single.restore(tmp_path)


def test_any_damage_is_named(cluster, chain, tmp_path):
    random = np.random.default_rng(0)
    for path in chain:
        whole = path.read_bytes()
        places = [0, len(whole) - 1, *random.integers(len(whole), size=6)]
        for damaged in [*(flipped(whole, at) for at in places), whole[:-1], b"", whole + b"x"]:
            path.write_bytes(damaged)
            with pytest.raises(sw.CorruptCheckpointError, match=path.name):
                cluster.restore(tmp_path, missing_ok=True)
        path.write_bytes(whole)


def test_a_missing_file_or_folder_is_named(cluster, chain, tmp_path):
    folders = [it for it in tmp_path.iterdir() if it.is_dir()]
    for path in [*folders, *chain]:
        if path.name == "checkpoint-00000002.json":
            continue
        path.rename(tmp_path / "away")
        with pytest.raises(sw.CorruptCheckpointError, match=f"{path.name}.*missing"):
            cluster.restore(tmp_path)
        (tmp_path / "away").rename(path)
    with pytest.raises(sw.NotFoundError, match="nowhere does not exist"):
        cluster.restore(tmp_path / "nowhere")
    with pytest.raises(sw.NotFoundError, match="no checkpoint 3; its latest is 2"):
        cluster.restore(tmp_path, number=3)


def test_a_newer_format_is_named_and_never_pruned(cluster, chain, tmp_path):
    path = tmp_path / "checkpoint-00000002.json"
    path.write_text(json.dumps({"format": 99, "anything": "else"}))
    with pytest.raises(sw.CorruptCheckpointError, match=f"{path.name}: it has format version 99"):
        cluster.restore(tmp_path)
    assert cluster.save(tmp_path, incremental=True, keep=1).parent is None
    assert all(it.exists() for it in chain)


def test_nothing_is_built_on_a_broken_chain(cluster, chain, tmp_path):
    next(it for it in chain if it.suffix == ".rows").unlink()
    assert cluster.save(tmp_path, incremental=True).parent is None
    assert cluster.restore(tmp_path).number == 3


SAVER = """
    import sys, numpy as np, shardwell as sw
    with sw.local_cluster(2) as local, local.connect() as cluster:
        table = cluster.sparse_table("t", 64, init=sw.Constant(0))
        print(*local.pids, flush=True)
        for number in range(1, 1000):
            table.assign(range(20_000), np.full((20_000, 64), number, np.float32))
            cluster.save(sys.argv[1], keep=1, incremental=number % 3 == 2)
            print(number, flush=True)
"""


@pytest.mark.parametrize("victim", ["coordinator", "server"])
@pytest.mark.parametrize("files", [0, 1, 2, "manifest"])
def test_a_kill_at_each_stage_of_a_save(tmp_path, victim, files):
    folder = tmp_path / "saves"
    with background(sys.executable, script(tmp_path, SAVER), folder) as saver:
        servers = [int(pid) for pid in saver.stdout.readline().split()]
        assert [saver.stdout.readline() for _ in "12"] == ["1\n", "2\n"]

        def reached():
            if files == "manifest":
                return any(it.stem > "checkpoint-00000002" for it in folder.glob("*.json"))
            drafts = [
                it for it in folder.glob("*-*-*") if not (folder / f"{it.name[:19]}.json").exists()
            ]
            return any(len(list(draft.glob("*"))) >= files for draft in drafts)

        wait_for(reached, pause=0)
        kill(saver.pid if victim == "coordinator" else servers[1])
        saver.wait()
        acknowledged = int(f"2 {saver.stdout.read()}".split()[-1])
    with sw.connect() as cluster:
        number = cluster.restore(folder).number
        assert number in (acknowledged, acknowledged + 1)
        assert (cluster.sparse_table("t").pull(range(20_000), missing="error") == number).all()
        assert shardwell("checkpoint", "verify", folder).returncode == 0
        cluster.save(folder, keep=1)
    assert len(list(folder.iterdir())) == 2


def test_a_full_disk(serve, tmp_path):
    (disk := tmp_path / "disk").mkdir()
    server = serve("--storage", disk, under=own_disk(disk, "2m"))
    with sw.connect(server.address) as cluster:
        table = counter(cluster, dim=64)
        fill(table, 2000)
        cluster.save(disk, keep=1)
        saved = contents(table)
        fill(table, 10_000)
        with pytest.raises(sw.UnavailableError, match=r"server 0 .*\.rows: No space left"):
            cluster.save(disk, keep=1)
        assert (cluster.restore(disk).number, contents(table)) == (1, saved)
        assert cluster.save(disk).number == 2


def test_a_folder_that_not_all_see(serve, tmp_path, monkeypatch):
    (disk := tmp_path / "disk").mkdir()
    monkeypatch.chdir(tmp_path)
    first = serve("--storage", disk, "--servers", 2)
    serve("--storage", disk, "--join", first.address, under=own_disk(disk, "1m"))
    with sw.connect(first.address) as cluster:
        with pytest.raises(sw.InvalidInputError, match=r"server 1 .* is not the coordinator's"):
            cluster.save("disk")
        assert list(disk.iterdir()) == []
    with sw.connect(serve("--storage", disk, under=own_disk(disk, "1m")).address) as cluster:
        with pytest.raises(sw.InvalidInputError, match="is not this machine's"):
            cluster.save("disk")
        assert cluster.save(disk).number == 1


def test_a_standing_server_stays_under_its_storage(serve, tmp_path):
    root, outside = tmp_path / "root", tmp_path / "root-2"
    with sw.connect() as private:
        fill(counter(private), 10)
        private.save(outside)
    before = sorted(outside.rglob("*"))
    root.mkdir()
    (root / "link").symlink_to(outside)
    (root / "dangling").symlink_to(tmp_path / "new")
    shutil.copytree(outside, root / "linked", copy_function=os.symlink)
    with sw.connect(serve("--storage", root).address) as cluster:
        for place in [
            outside,
            f"{root}/../root-2",
            f"{root}/a/../../root-2",
            root / "link",
            root / "dangling/x",
        ]:
            for call in (cluster.save, cluster.restore):
                with pytest.raises(sw.UnauthorizedError, match="not under its --storage"):
                    call(place)
        with pytest.raises(sw.UnauthorizedError, match="not under its --storage"):
            cluster.restore(root / "linked")
        assert cluster.save(root / "run/7").number == 1
    with (
        sw.connect(serve().address) as cluster,
        pytest.raises(sw.UnauthorizedError, match="without --storage"),
    ):
        cluster.save(root)
    assert (sorted(outside.rglob("*")), (tmp_path / "new").exists()) == (before, False)


def test_a_stuck_server_fails_a_save_and_a_restore_and_changes_nothing(tmp_path):
    with (
        sw.local_cluster(2) as local,
        local.connect(timeout=1) as hasty,
        local.connect() as cluster,
    ):
        table = counter(cluster)
        cluster.save(tmp_path)
        fill(table, 100)
        with stopped(local.pids[1]):
            for call in (hasty.save, hasty.restore):
                with pytest.raises(sw.UnavailableError, match="without progress"):
                    call(tmp_path)
        assert (cluster.save(tmp_path, incremental=True).number, len(table)) == (2, 100)
        assert cluster.restore(tmp_path).rows == len(table) == 100


def test_ctrl_c_calls_a_save_off(tmp_path):
    def interrupt():
        wait_for(lambda: list(tmp_path.iterdir()))
        os.kill(os.getpid(), signal.SIGINT)

    with sw.local_cluster() as local, local.connect() as cluster:
        threading.Thread(target=interrupt).start()
        with stopped(local.pids[0]), pytest.raises(KeyboardInterrupt):
            cluster.save(tmp_path)
        assert cluster.save(tmp_path).number == 1


def test_a_write_from_before_a_restore_is_not_applied_after_it(serve, tmp_path):
    server = serve("--storage", tmp_path)
    with (
        Proxy(server.address) as proxy,
        sw.connect(proxy.address) as slow,
        sw.connect(server.address) as cluster,
    ):
        table = counter(slow)
        cluster.save(tmp_path)
        with proxy.holding:
            table.push([1], [[1]], wait=False)
            # A write within a round trip of a restore may count as after it.
            made = time.monotonic()
            wait_for(lambda: time.monotonic() > made + 1)
            cluster.restore(tmp_path)
        with pytest.raises(sw.InvalidInputError, match="restored or made again after this write"):
            slow.flush()
        assert len(table) == 0


def test_each_save_happens_once_over_broken_connections_and_from_many_threads(serve, tmp_path):
    server = serve("--storage", tmp_path)
    with Proxy(server.address, cuts=0.1) as proxy, sw.connect(proxy.address) as cluster:
        fill(counter(cluster), 100)
        with ThreadPoolExecutor(4) as pool:
            saves = list(
                pool.map(lambda n: cluster.save(tmp_path / "s", extra=b"%d" % n), range(20))
            )
        assert sorted(it.number for it in saves) == [
            it.number for it in sw.checkpoints(tmp_path / "s")
        ]
        assert all(
            cluster.restore(tmp_path / "s", number=it.number).extra == it.extra for it in saves
        )
        assert proxy.cut_replies > 0

"""A follower of the checkpoints in one place."""

import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from following import HTTP, IDS, catches_up, metric, problems, random_table, status
from support import ROOT, contents, wait_for

import shardwell as sw


def checkpoint_of(copy):
    return {it["checkpoint"] for it in copy.status()["servers"]}


def test_it_serves_the_latest(single, follow, connect, tmp_path):
    url = tmp_path / "saved"
    follower = follow(url, *HTTP)
    wait_for(lambda: "does not exist" in problems(follower))
    assert not status(follower)["ready"]
    table = random_table(single, dtype="bfloat16", optimizer=sw.Adam())
    single.dense_table("w", np.arange(40_000.0))
    single.graph("g").add_edges([1], [2])
    single.save(url)
    copy = connect(follower)
    assert (copy.tables(), contents(copy.sparse_table("t"))) == (["t", "w"], contents(table))
    assert (copy.dense_table("w").pull() == np.arange(40_000)).all()
    assert (copy.sparse_table("t").pull([-1]) == table.pull([-1])).all()
    second = connect(follow(follower, "--tables", "t"))

    table.remove(IDS[::2])
    table.push(IDS[:50], np.ones((50, 8)))
    single.drop("w")
    single.save(url, incremental=True)
    catches_up(copy, table)
    catches_up(second, table)
    assert (copy.tables(), metric(follower, "follower_checkpoint")) == (["t"], 2)

    shutil.rmtree(url)
    table.clear()
    single.save(url)
    assert (len(catches_up(copy, table)), checkpoint_of(copy)) == (0, {1})


def test_a_bad_checkpoint_leaves_the_last_good_one(single, follow, connect, tmp_path):
    url, draft = tmp_path / "saved", tmp_path / "draft"
    table = random_table(single)
    random_table(single, "other")
    single.save(url)
    follower = follow(url, "--tables", "t")
    copy = connect(follower)
    first = contents(table)
    table.add(IDS, np.ones((len(IDS), 8)))

    single.save(url, tables=["other"])
    wait_for(lambda: checkpoint_of(copy) == {2})
    shutil.copytree(url, draft)
    single.save(draft, tables=["t"])
    [manifest] = [it for it in draft.glob("*.json") if not (url / it.name).exists()]
    [folder] = [it for it in draft.iterdir() if it.is_dir() and not (url / it.name).exists()]
    for path in shutil.copytree(folder, url / folder.name).iterdir():
        path.write_bytes(path.read_bytes()[::-1])
    manifest.rename(url / manifest.name)
    wait_for(lambda: "checkpoint 3: " in problems(follower))
    for it in (copy, connect(follow(url))):
        assert (contents(it.sparse_table("t")), checkpoint_of(it)) == (first, {2})

    single.save(url)
    catches_up(copy, table)
    wait_for(lambda: not problems(follower))
    single.drop("t")
    single.save(url)
    wait_for(lambda: 'dense table "t"' in problems(follower))
    assert checkpoint_of(copy) == {4}


def test_a_save_of_some_tables_leaves_the_others(single, follow, connect, tmp_path):
    url, ones = tmp_path / "saved", np.ones((len(IDS), 8))
    tables = [random_table(single, name) for name in "abcd"]
    single.save(url)
    running = connect(follow(url))
    single.drop(tables.pop().name)
    for table in tables[:2]:
        table.add(IDS, ones)
        single.save(url, tables=[table.name])
    for copy in (running, connect(follow(url))):
        wait_for(lambda copy=copy: checkpoint_of(copy) == {3})
        assert copy.tables() == ["a", "b", "c"]
        assert all(contents(copy.sparse_table(it.name)) == contents(it) for it in tables)


@pytest.mark.parametrize("parts", [1, 3])
def test_no_pull_mixes_two_checkpoints(single, split, connect, tmp_path, parts):
    # A pull of all of these takes several requests, even to one follower.
    tables = [single.sparse_table(name, 256) for name in "ab"]

    def save(number):
        for table in tables:
            table.assign(IDS, np.full((len(IDS), 256), number, np.float32))
        single.save(tmp_path / "saved", keep=2)

    save(1)
    copy = connect(split(tmp_path / "saved", parts)[0])
    served = {copy.sparse_table(name): IDS for name in "ab"}
    seen = [0]

    def read():
        while seen[-1] < 4:
            rows = [it[:, 0] for it in copy.pull(served).values()]
            [number] = np.unique(rows)
            assert number >= seen[-1]
            seen.append(number)

    with ThreadPoolExecutor(1) as pool:
        reading = pool.submit(read)
        for number in (2, 3, 4):
            wait_for(lambda: seen[-1] == number - 1 or reading.done())  # noqa: B023
            save(number)
        reading.result()


def test_the_oldest_checkpoints_can_be_followed(single, follow, connect):
    url = ROOT / "tests/golden/checkpoint-1"
    single.restore(url)
    copy = connect(follow(url))
    sparse = [it["name"] for it in single.status()["tables"] if it["dim"]]
    assert sparse
    for name in sparse:
        assert contents(copy.sparse_table(name)) == contents(single.sparse_table(name))

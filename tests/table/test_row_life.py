"""Narrow weights, admission, expiry, eviction, scores and the memory budget."""

import pickle
import time
from datetime import timedelta

import numpy as np
import psutil
import pytest
import torch
from proxy import Proxy
from support import contents, counter, fill, usage, wait_for

import shardwell as sw


def touch(table, ids, **options):
    table.push(ids, np.ones((*np.shape(ids), table.dim)), **options)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_narrow_weights_round_as_pytorch_does_and_small_steps_add_up(make, dtype):
    table = make(5, optimizer=sw.SGD(lr=1e-4), dtype=dtype)
    rows = torch.randn(300, 5, generator=torch.Generator().manual_seed(0)).logit(0.01) * 1e-3
    table.assign(range(300), rows)
    assert (table.pull(range(300)) == rows.to(getattr(torch, dtype)).float().numpy()).all()
    for _ in range(100):
        touch(table, range(1000, 2000))
    assert table.pull(range(1000, 2000)).mean() == pytest.approx(0.99, abs=5e-4)


def test_what_float16_cannot_hold_is_refused_whole(cluster, make):
    table = make(dtype="float16")
    with pytest.raises(sw.InvalidInputError, match="id 99 hold 70000"):
        table.assign(range(100), [[1]] * 99 + [[70_000]])
    assert len(table) == 0
    with pytest.raises(sw.InvalidInputError, match="dtype float16, not bfloat16"):
        cluster.sparse_table(table.name, dtype="bfloat16")


def test_admission_counts_repeats_and_drops_earlier_gradients(cluster, make):
    table = make(optimizer=sw.SGD(lr=1), admit_after=3)
    table.push([1, 1, 2, 3, 3, 3], [[10], [10], [10], [1], [1], [1]])
    assert table.pull([1, 2, 3, 4]).ravel().tolist() == [0, 0, -2, 0]
    assert (len(table), usage(cluster, table)["waiting"]) == (1, 2)
    table.push([1, 2], [[5], [5]])
    table.assign([4], [[9]])
    assert table.pull([1, 2, 4]).ravel().tolist() == [-4, 0, 9]


def test_a_new_limit_reaches_handles_that_are_already_open(local, make):
    table = make()
    with local.connect() as other:
        other.sparse_table(table.name, admit_after=2, track_scores=True)
        touch(table, [1, 1, 2])
    assert table.contains([1, 2]).tolist() == [True, False]
    touch(table, [1], clicks=[1])
    assert (table.shrink(min_score=1.19), table.shrink(min_score=1.21)) == (0, 1)


def test_waiting_ids_are_bounded_and_a_frequent_one_still_gets_in(cluster, make):
    table = make(admit_after=20, max_waiting=50_000)
    for start in range(0, 400_000, 10_000):
        touch(table, [-1, -1, *range(start, start + 10_000)])
    assert usage(cluster, table)["waiting"] <= 51_200
    assert list(contents(table)) == [-1]


def test_rows_expire_unless_they_are_written(cluster, make):
    table = make(ttl=timedelta(seconds=2))
    start = time.monotonic()
    touch(table, range(100))

    def only_the_written_one_is_left():
        touch(table, [0])
        table.pull([1])
        return len(table) == 1

    wait_for(only_the_written_one_is_left)
    assert time.monotonic() - start >= 2
    assert (list(contents(table)), usage(cluster, table)["expired"]) == ([0], 99)


def test_time_in_a_checkpoint_does_not_count_towards_ttl(single, tmp_path):
    table = single.sparse_table("t", 1, optimizer=sw.SGD(), ttl=3)
    touch(table, [1])
    single.save(tmp_path)
    wait_for(lambda: len(table) == 0)
    start = time.monotonic()
    single.restore(tmp_path)
    wait_for(lambda: len(table) == 0)
    assert time.monotonic() - start > 1


def test_max_rows_evicts_the_least_recently_written(single, tmp_path):
    table = single.sparse_table("t", 1, optimizer=sw.SGD(), max_rows=5)
    for id in [1, 2, 3, 4, 5, 1, 6]:
        touch(table, [id])
    table.pull([3])
    single.save(tmp_path)
    single.restore(tmp_path)
    touch(table, [7])
    assert sorted(contents(table)) == [1, 4, 5, 6, 7]
    single.sparse_table("t", max_rows=2)
    assert (sorted(contents(table)), usage(single, table)["evicted"]) == ([6, 7], 4)


def test_max_rows_is_for_all_servers_together(make):
    table = make(max_rows=1000)
    for start in range(0, 5000, 250):
        touch(table, range(start, start + 250))
    assert len(table) == 1000
    assert table.contains(range(4500, 5000)).all()


def test_shrink(cluster, make):
    table = make(track_scores=True)
    touch(table, [1] * 10 + [2] * 9 + [3], clicks=[0] * 19 + [1])
    touch(table, [[4, 4], [5, 5]], clicks=[True, False])
    assert (table.shrink(), table.shrink(min_score=1)) == (0, 2)
    assert sorted(contents(table)) == [1, 3, 4]
    reopened = cluster.sparse_table(table.name, 1, optimizer=sw.Adagrad(), init=sw.Constant(1))
    assert (reopened.shrink(decay=0.5, min_score=0.6), list(contents(table))) == (2, [4])


@pytest.mark.parametrize(
    ("call", "why"),
    [
        (lambda make: make().shrink(), "track_scores"),
        (lambda make: touch(make(), [1], clicks=[1]), "track_scores"),
        (lambda make: touch(make(track_scores=True), [1], clicks=[-1]), "not negative"),
        (lambda make: touch(make(track_scores=True), [1], clicks=[1, 1]), r"shape \(1,\)"),
        (lambda make: make(track_scores=True).shrink(decay=1.5), "decay must be from 0 to 1"),
        (lambda make: make(ttl=0), "ttl"),
        (lambda make: make(max_rows=0), "max_rows"),
        (lambda make: make(admit_after=0), "admit_after"),
        (lambda make: make(dtype="int8"), "dtype"),
        (lambda make: make(on_full="wait"), "on_full"),
        (lambda make: sw.local_cluster(max_memory="lots"), "8GiB"),
    ],
)
def test_wrong_settings(make, call, why):
    with pytest.raises(sw.InvalidInputError, match=why):
        call(make)


@pytest.fixture
def small():
    with sw.local_cluster(2, max_memory="16MiB") as local, local.connect() as cluster:
        yield cluster


@pytest.mark.in_memory
def test_a_full_server_refuses_new_rows_and_does_all_else(small, tmp_path):
    table, ids = counter(small, dim=64), np.arange(150_000)
    touch(table, ids[:1000])
    with pytest.raises(sw.MemoryFullError, match=r'server \d at .* table "counter"') as caught:
        touch(table, ids)
    refused = np.isin(ids, pickle.loads(pickle.dumps(caught.value)).ids)
    assert 0 < refused.sum() == len(caught.value.tables["counter"]) == len(ids) - len(table)
    assert (table.pull(ids)[:, 0] == np.where(refused, 0, np.where(ids < 1000, -2, -1))).all()
    assert all(it["bytes"] < it["max_memory"] == 16 << 20 for it in small.status()["servers"])

    rows = small.save(tmp_path).rows
    with pytest.raises(sw.MemoryFullError, match="drop them first"):
        small.restore(tmp_path)
    assert len(table) == rows
    small.drop("counter")
    assert small.restore(tmp_path).rows == len(table) == rows


@pytest.mark.in_memory
def test_freed_memory_serves_other_tables(small):
    first = small.sparse_table("a", 64, optimizer=sw.SGD(), on_full="drop")
    touch(first, range(1000))
    touch(first, range(150_000))
    assert usage(small, first)["dropped"] == 150_000 - len(first) > 0
    first.remove(range(1000, 150_000))
    fill(second := counter(small, dim=32), 80_000)
    assert (len(first), len(second)) == (1000, 80_000)


def test_a_resend_gets_the_same_answer(serve):
    server = serve("--max-memory", "1MB")
    with Proxy(server.address, cuts=0.2) as proxy, sw.connect(proxy.address) as cluster:
        table = cluster.sparse_table("t", 16, optimizer=sw.SGD(), track_scores=True)
        refused = 0
        for start in range(0, 20_000, 200):
            try:
                touch(table, range(start, start + 200))
            except sw.MemoryFullError as error:
                refused += len(error.ids)
        assert 0 < refused == 20_000 - len(table)
        for _ in range(20):
            rows = len(table)
            assert table.shrink(min_score=1) == rows
            touch(table, range(50))


def test_the_default_budget_is_below_the_machines_memory(cluster):
    limits = [server["max_memory"] for server in cluster.status()["servers"]]
    assert 0 < sum(limits) <= 0.9 * psutil.virtual_memory().total

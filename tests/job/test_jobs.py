"""Steps in each mode, barriers and published values, among ranks that all behave."""

import multiprocessing
import pickle
import threading

import numpy as np
import pytest
from proxy import Proxy
from support import as_ranks, contents, counter, wait_for

import shardwell as sw

MODES = ["sync", "async", sw.Bounded(1), sw.Geo(2)]


def dense_counter(cluster, size=3):
    return cluster.dense_table("dense", np.zeros(size), optimizer=sw.SGD(lr=1))


def staged(cluster):
    return sum(server["staged_steps"] for server in cluster.status()["servers"])


def test_a_sync_step_is_one_update_with_the_mean(local, cluster):
    def work(cluster, job):
        table = cluster.sparse_table("t", 1, optimizer=sw.Adagrad(0.1), init=sw.Constant(1))
        rows, dense = counter(cluster), dense_counter(cluster, 100_000)
        gradient = np.full(100_000, job.rank + 1, np.float32)
        with job.step() as step:
            step.push(table, [7], [[job.rank + 1]])
            step.push(rows, [job.rank, 9], [[3], [3]])
            step.push(rows, ids=[9], grads=[[6]])
            step.push(dense, gradient)
            gradient[:] = np.nan
        pulled = rows.pull([0, 1, 2, 9]).ravel().tolist()
        return job.steps, table.pull([7]).item(), pulled, np.unique(dense.pull()).tolist()

    assert as_ranks(local, 3, work) == [(1, pytest.approx(0.9), [-1, -1, -1, -9], [-2])] * 3


def test_uneven_and_empty_steps_hold_nobody_up(local, cluster):
    def work(cluster, job):
        table = counter(cluster)
        for _ in range([3, 2, 1][job.rank]):
            with job.step() as step:
                if job.rank < 2:
                    step.push(table, [job.rank], [[6]])
        job.finish()
        job.barrier()
        return job.steps, job.workers(), table.pull([0, 1]).ravel().tolist()

    finished = dict.fromkeys(range(3), "finished")
    assert as_ranks(local, 3, work) == [(steps, finished, [-11, -5]) for steps in (3, 2, 1)]


@pytest.mark.parametrize("mode", MODES, ids=str)
def test_the_servers_end_with_every_ranks_changes(local, cluster, mode):
    def work(cluster, job):
        rows, dense = counter(cluster, dim=2), dense_counter(cluster, 70_000)
        for _ in range(7):
            with job.step() as step:
                step.push(rows, [job.rank, 99], np.full((2, 2), 4))
                step.push(dense, np.full(70_000, 2), lr=2)
        return job.steps

    assert as_ranks(local, 4, work, mode=mode) == [7] * 4
    share = 7 if mode == "sync" or isinstance(mode, sw.Geo) else 28
    assert counter(cluster, dim=2).pull([0, 3, 99]).tolist() == [[-share] * 2] * 2 + [
        [-4 * share] * 2
    ]
    assert (cluster.dense_table("dense").pull() == -4 * share).all()


@pytest.mark.parametrize("mode", MODES, ids=str)
def test_an_error_discards_the_whole_step(cluster, mode):
    rows, dense, ones = counter(cluster), dense_counter(cluster, 500_000), np.ones(500_000)
    with cluster.job(mode=mode) as job:

        def step_with(last):
            with job.step() as step:
                step.push(dense, ones)
                step.push(rows, range(50), np.ones((50, 1)))
                last(step)

        for last, error, why in [
            (lambda step: 1 / 0, ZeroDivisionError, "zero"),
            (
                lambda step: step.push(dense, np.append(ones[1:], np.inf)),
                sw.InvalidInputError,
                "infinity",
            ),
            (lambda step: step.push(rows, [1], [[1]], lr=2), sw.InvalidInputError, "two rates"),
            (
                lambda step: step.push(cluster.sparse_table("t", 1), [1], [[1]]),
                sw.InvalidInputError,
                "no optimizer",
            ),
        ]:
            with pytest.raises(error, match=why):
                step_with(last)
        assert (job.steps, len(rows), dense.pull().any(), staged(cluster)) == (0, 0, False, 0)
        step_with(lambda step: None)
    assert (rows.pull([1]), dense.pull().max()) == (-1, -1)
    with pytest.raises(sw.InvalidInputError, match="has finished"):
        step_with(lambda step: None)


@pytest.mark.parametrize("mode", ["sync", "async"])
@pytest.mark.in_memory
def test_a_step_that_finds_no_memory_is_discarded_whole(mode):
    with sw.local_cluster(2, max_memory="16MiB") as local, local.connect() as cluster:
        table, job, ones = counter(cluster, dim=64), cluster.job(mode=mode), np.ones((2001, 64))

        def grow():
            for start in range(1, 10**6, 2000):
                with job.step() as step:
                    step.push(table, [0, *range(start, start + 2000)], ones)

        with pytest.raises(sw.MemoryFullError, match="discarded"):
            grow()
        assert (len(table), table.pull([0])[0, 0]) == (2000 * job.steps + 1, -job.steps)
        assert len(table) > 50_000
        with job.step() as step:
            step.push(table, range(2001), ones)
        assert (table.pull([0])[0, 0], staged(cluster)) == (-job.steps, 0)


@pytest.mark.parametrize("mode", ["sync", sw.Geo(1)], ids=str)
def test_occurrences_and_clicks_of_all_ranks_count(local, cluster, mode):
    def work(cluster, job):
        table = cluster.sparse_table("t", 1, optimizer=sw.SGD(), admit_after=2, track_scores=True)
        with job.step() as step:
            step.push(table, [job.rank, 8, 8, 9, 9], np.ones((5, 1)), clicks=[0, 0, 0, 1, 0])

    as_ranks(local, 2, work, mode=mode)
    table = cluster.sparse_table("t")
    assert sorted(contents(table)) == [8, 9]
    assert [table.shrink(min_score=least) for least in (0.39, 0.41, 2.19, 2.21)] == [0, 1, 0, 1]


def test_bounded_ranks_stay_within_k(local, cluster):
    done, leads = [0, 0, 0], []

    def work(cluster, job):
        table = counter(cluster)
        for _ in range(30):
            if job.rank == 0:
                # The others get as far as they may: a step applies, and then waits.
                ahead = min(job.steps + 3, 30)
                wait_for(lambda: (table.pull([1, 2]) == -ahead).all(), 0.001)  # noqa: B023
            with job.step() as step:
                step.push(table, [job.rank], [[1]])
            leads.append(job.steps + table.pull([0]).item())
            done[job.rank] = job.steps

    as_ranks(local, 3, work, mode=sw.Bounded(2))
    assert (max(leads), done) == (2, [30] * 3)


def test_geo_trains_locally_and_exchanges_every_k_steps(local, cluster):
    rows, dense = counter(cluster), dense_counter(cluster, 1)
    with local.connect() as mine, mine.job(rank=0, size=2, mode=sw.Geo(3)) as job:
        my_rows, my_dense, seen = counter(mine), mine.dense_table("dense"), []
        for _ in range(4):
            with job.step() as step:
                step.push(my_rows, [1], [[2]])
                step.push(my_dense, [2])
            rows.add([1, 2], [[100], [100]])
            seen.append([*my_rows.pull([1, 2]).ravel(), *my_dense.pull(), *dense.pull()])
        cluster.job(rank=1, size=2, mode=sw.Geo(3)).finish()
    assert seen == [[-2, 100, -2, 0], [-4, 200, -4, 0], [297, 300, -3, -3], [295, 400, -5, -3]]
    assert (rows.pull([1]), dense.pull()) == (396, -4)


def test_geo_follows_a_new_rate(cluster):
    with cluster.job(mode=sw.Geo(5)) as job:
        for lr in (1, 10):
            table = cluster.sparse_table("t", 1, optimizer=sw.SGD(lr), init=sw.Constant(0))
            with job.step() as step:
                step.push(table, [7], [[1]])
    assert table.pull([7]) == -11


def test_geo_keeps_the_optimizers_state_between_exchanges(make, cluster):
    table = make()
    with cluster.job(mode=sw.Geo(1)) as job:
        for gradient in (3, 4):
            with job.step() as step:
                step.push(table, [7], [[gradient]])
    assert table.pull([7]) == pytest.approx(0.82)


@pytest.mark.parametrize("mode", MODES, ids=str)
def test_a_barrier_shows_everybodys_writes(local, cluster, mode):
    def work(cluster, job):
        table, seen = counter(cluster), []
        for _ in range(10):
            table.push([0], [[1]], wait=False)
            job.barrier()
            seen.append(table.pull([0]).item())
            job.barrier()
        return seen

    assert as_ranks(local, 3, work, mode=mode) == [list(range(-3, -33, -3))] * 3


def test_ranks_that_disagree_are_all_told_and_can_go_on(local, cluster):
    def work(cluster, job):
        table = counter(cluster)

        def step(lr):
            with job.step() as step:
                step.push(table, [1], [[1]], lr=lr)

        with pytest.raises(sw.InvalidInputError, match="rate 1 on rank 0 and 2 on rank 1"):
            step([None, 2][job.rank])
        with pytest.raises(
            sw.InvalidInputError, match=r"0 waits in a step, while rank 1 waits in a barrier.*empty"
        ):
            job.barrier() if job.rank else step(1)
        with pytest.raises(sw.InvalidInputError, match='waits to fetch "x" from rank 1'):
            job.fetch(1 - job.rank, "x")
        step([None, 1][job.rank])
        return job.steps, table.pull([1]).item()

    assert as_ranks(local, 2, work) == [(1, -1)] * 2
    assert staged(cluster) == 0


def test_published_values_form_queues(local):
    big = np.random.default_rng(0).integers(9, size=(5_000_000,))

    def work(cluster, job):
        if job.rank == 0:
            for value in (np.float16([1, 2]), sw.SparseRows([2**64 - 1], [[1.5]]), big):
                job.publish("queue", value)
            return
        first, (ids, rows), third = (job.fetch(0, "queue") for _ in range(3))
        assert (first.dtype, ids.tolist(), rows.tolist()) == (np.float16, [-1], [[1.5]])
        assert (third == big).all()
        with pytest.raises(sw.NotFoundError, match="rank 0 finished without publishing"):
            job.fetch(0, "queue")
        return [job.gather("sum", job.rank * turn) for turn in (1, 2)]

    assert as_ranks(local, 3, work) == [None] + [[{1: 1, 2: 2}, {1: 2, 2: 4}]] * 2


def test_publish_can_wait_for_every_fetch(local):
    fetching = []

    def work(cluster, job):
        if job.rank == 0:
            job.publish("x", [1], wait=True)
            return sorted(fetching)
        wait_for(lambda: len(fetching) == job.rank - 1)
        fetching.append(job.rank)
        return job.fetch(0, "x").tolist()

    assert as_ranks(local, 3, work) == [[1, 2], [1], [1]]


@pytest.mark.parametrize("mode", MODES, ids=str)
def test_a_save_is_made_once_and_a_restore_brings_the_steps_back(local, cluster, tmp_path, mode):
    def work(cluster, job):
        table = counter(cluster)

        def train(steps):
            for _ in range(steps):
                with job.step() as step:
                    step.push(table, [job.rank], [[2]])

        assert job.restore(tmp_path, missing_ok=True) is None
        with pytest.raises(sw.NotFoundError, match='no table "t"'):
            job.save(tmp_path, tables=["t"])
        train(3)
        saved, rows = job.save(tmp_path, extra=b"x"), table.pull([0, 1]).tolist()
        job.barrier()
        train(2)
        restored = job.restore(tmp_path)
        assert (restored, restored.extra, restored.exact, job.steps) == (saved, b"x", True, 3)
        assert table.pull([0, 1]).tolist() == rows
        job.barrier()
        train(1 + 2 * job.rank)
        job.finish()
        return job.save(tmp_path).number

    assert as_ranks(local, 2, work, mode=mode) == [2, 2]
    final = contents(counter(cluster))
    cluster.restore(tmp_path)
    assert (len(sw.checkpoints(tmp_path)), contents(counter(cluster))) == (2, final)


def test_a_name_can_be_used_again_at_once(local):
    def work(rank):
        with local.connect() as cluster:
            for _ in range(20):
                with cluster.job("again", rank=rank, size=2) as job:
                    with job.step():
                        pass
                    steps.append(job.steps)

    steps, threads = [], [threading.Thread(target=work, args=(rank,)) for rank in (0, 1)]
    [thread.start() for thread in threads]
    [thread.join() for thread in threads]
    assert steps == [1] * 40


def step_and_finish(job, table):
    with job.step() as step:
        step.push(table, [1], [[1]])
    job.finish()


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_a_copy_can_step_but_does_not_finish_the_job(cluster, method):
    table = counter(cluster)
    with cluster.job() as job:
        child = multiprocessing.get_context(method).Process(
            target=step_and_finish, args=(job, table)
        )
        child.start()
        child.join()
        assert (child.exitcode, pickle.loads(pickle.dumps(job)).workers()) == (0, {0: "running"})
        step_and_finish(job, table)
    assert (job.steps, table.pull([1])) == (2, -2)


@pytest.mark.parametrize("mode", ["sync", "async"])
def test_steps_apply_once_over_broken_connections(serve, mode):
    def work(cluster, job):
        table = counter(cluster)
        for _ in range(200):
            with job.step() as step:
                step.push(table, [1], [[2]])
        job.finish()
        job.barrier()
        return table.pull([1]).item()

    with Proxy(serve().address, cuts=0.05) as proxy:
        proxy.connect = lambda: sw.connect(proxy.address)
        assert as_ranks(proxy, 2, work, mode=mode) == [-400 if mode == "sync" else -800] * 2


@pytest.mark.parametrize(
    ("options", "why"),
    [
        ({"rank": 2, "size": 2}, "rank must be below the size"),
        ({"size": 0}, "size"),
        ({"mode": "geo"}, r"Geo\(k\)"),
        ({"on_lost": "ignore"}, "on_lost"),
        ({"heartbeat_timeout": 0}, "above zero"),
        ({"name": ""}, "a job's name"),
    ],
)
def test_wrong_settings(cluster, options, why):
    with pytest.raises(sw.InvalidInputError, match=why):
        cluster.job(**options)

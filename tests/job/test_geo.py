"""A geo job's local rows and optimizer state follow what becomes of the table on the servers."""

import numpy as np
import pytest
from support import counter, wait_for

import shardwell as sw


@pytest.fixture
def job(cluster):
    with cluster.job(mode=sw.Geo(1_000_000)) as job:
        yield job


@pytest.fixture(params=["the same connection", "another connection"])
def actor(request, local, cluster):
    """The connection that changes the table."""
    with local.connect() as other:
        yield cluster if request.param == "the same connection" else other


def step(job, table, gradient=1, ids=(1,)):
    with job.step() as step:
        step.push(table, ids, [[gradient]] * len(ids))


def adagrad(cluster, **settings):
    """The first step of a row moves it by 1, and later ones by less."""
    return cluster.sparse_table("t", 1, optimizer=sw.Adagrad(1), init=sw.Constant(0), **settings)


def remake(cluster, _):
    cluster.drop("t")
    adagrad(cluster)


ENDINGS = {
    "restore": lambda cluster, folder: cluster.restore(folder),
    "drop and make anew": remake,
    "replace": lambda cluster, _: adagrad(cluster, replace=True),
}


@pytest.mark.parametrize("ending", ENDINGS)
@pytest.mark.parametrize("goes_on", [False, True])
def test_the_copy_ends_with_its_table(cluster, job, actor, tmp_path, ending, goes_on):
    table, other = adagrad(cluster), counter(cluster)
    cluster.save(tmp_path, tables=["t"])
    for _ in range(3):
        step(job, table)
        step(job, other)
    ENDINGS[ending](actor, tmp_path)
    if goes_on:
        wait_for(lambda: table.pull([1]) == 0)
        step(job, table)
    job.finish()
    assert table.pull([1]).item() == pytest.approx(-1 if goes_on else 0)
    assert other.pull([1]) == -3


def test_a_dropped_table_takes_its_changes_with_it(cluster, job, actor):
    table, other = adagrad(cluster), counter(cluster)
    step(job, table)
    step(job, other)
    actor.drop("t")
    job.barrier()
    with pytest.raises(sw.NotFoundError):
        step(job, table)
    assert (cluster.tables(), other.pull([1])) == (["counter"], -1)


def test_a_table_made_anew_has_its_own_optimizer_and_shape(cluster, job):
    table = adagrad(cluster)
    step(job, table)
    cluster.drop("t")
    counter(cluster, "t")
    step(job, table, 5)
    assert table.pull([1]) == -5
    cluster.drop("t")
    counter(cluster, "t", dim=2)
    with pytest.raises(sw.InvalidInputError, match="open it again"):
        step(job, table)


def test_a_dense_copy_follows_a_restore_and_an_assignment(cluster, job, actor, tmp_path):
    dense = cluster.dense_table("dense", np.full(5000, 50), optimizer=sw.SGD(lr=1))
    cluster.save(tmp_path)
    for change, wanted in [
        (lambda: actor.restore(tmp_path), 50),
        (lambda: dense.assign(np.full(5000, 7)), 7),
    ]:
        with job.step() as step:
            step.push(dense, np.ones(5000))
        change()
        job.barrier()
        assert (dense.pull() == wanted).all()


@pytest.mark.parametrize(
    ("write", "wanted"),
    [
        (lambda table: table.assign([1], [[7]]), 7),
        (lambda table: table.add([1], [[7]]), 56),
        (lambda table: table.push([1], [[7]]), 42),
        (lambda table: table.push([1], [[7]], wait=False), 42),
        (lambda table: table.remove([1]), 0),
        (lambda table: table.clear(), 0),
        (lambda table: table.shrink(min_score=1), 0),
        (lambda table: table.shrink(min_score=0.05), 49),
    ],
)
def test_the_connections_own_writes_come_after_its_steps(cluster, job, write, wanted):
    table = cluster.sparse_table(
        "t", 1, optimizer=sw.SGD(1), init=sw.Constant(0), track_scores=True
    )
    table.assign([1], [[50]])
    step(job, table)
    write(table)
    assert table.pull([1]) == wanted
    step(job, table)
    job.finish()
    assert table.pull([1]) == wanted - 1


@pytest.mark.parametrize("is_exchanged", [False, True])
@pytest.mark.parametrize("removal", ["remove", "clear", "shrink"])
def test_a_removed_row_loses_its_changes_and_its_state(cluster, job, actor, removal, is_exchanged):
    table = adagrad(cluster, track_scores=True)
    table.assign([1], [[50]])
    step(job, table)
    if is_exchanged:
        job.barrier()
    theirs = actor.sparse_table("t")
    {
        "remove": lambda: theirs.remove([1]),
        "clear": theirs.clear,
        "shrink": lambda: theirs.shrink(min_score=9),
    }[removal]()
    job.barrier()
    assert len(table) == 0
    step(job, table)
    assert table.pull([1]).item() == pytest.approx(-1)


def test_ttl_counts_from_a_rows_last_local_step(cluster, job):
    table = cluster.sparse_table("t", 1, optimizer=sw.SGD(1), init=sw.Constant(0), ttl=1)
    table.assign([1, 2], [[50], [50]])
    step(job, table, ids=[1, 2, 3])
    table.assign([4], [[50]])

    def train_until_the_others_expire():
        step(job, table)
        return not table.contains([4]) and (table.pull([2, 3]) == 0).all()

    wait_for(train_until_the_others_expire)
    job.finish()
    assert table.contains([1, 2, 3]).tolist() == [True, False, False]
    assert table.pull([1]) == 50 - job.steps


def test_a_row_in_training_is_not_the_one_that_is_evicted(single):
    table = single.sparse_table("t", 1, optimizer=sw.SGD(1), init=sw.Constant(0), max_rows=3)
    table.assign([1], [[50]])
    with single.job(mode=sw.Geo(100)) as job:
        for id in range(2, 12):
            step(job, table)
            table.assign([id], [[1]])
    assert table.pull([1]) == 40


def test_changed_settings_reach_an_old_handle(cluster, job):
    table = counter(cluster, "t")
    step(job, table)
    cluster.sparse_table("t", 1, optimizer=sw.SGD(10), init=sw.Constant(0), track_scores=True)
    with job.step() as open_step:
        open_step.push(table, [1], [[1]], clicks=[1])
    assert (table.pull([1]), table.shrink(min_score=1)) == (-11, 0)

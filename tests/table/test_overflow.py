"""Finite input never leaves an infinity or a NaN in a table."""

import numpy as np
import pytest
from support import as_ranks, counter

import shardwell as sw

LARGEST = float(np.finfo(np.float32).max)


def test_pushes_and_additions_saturate(cluster):
    table = counter(cluster)
    dense = cluster.dense_table("d", np.zeros(3), optimizer=sw.SGD(lr=1))
    for _ in range(2):
        table.push([1], [[3e38]])
        table.add([2], [[3e38]])
        dense.push(np.full(3, 3e38))
    assert table.pull([1, 2]).tolist() == [[-LARGEST], [LARGEST]]
    assert dense.pull().tolist() == [-LARGEST] * 3


def test_a_repeated_id_whose_sum_overflows_is_refused(cluster):
    table = counter(cluster)
    with pytest.raises(sw.InvalidInputError):
        table.push([1, 1], [[3e38], [3e38]])
    assert len(table) == 0


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
@pytest.mark.parametrize(
    "optimizer",
    [sw.SGD(lr=9, momentum=0.9), sw.Adagrad(), sw.RowwiseAdagrad(), sw.Adam(), sw.Ftrl(lr=9)],
    ids=lambda optimizer: type(optimizer).__name__,
)
def test_every_optimizer_stays_finite(make, optimizer, dtype):
    table = make(optimizer=optimizer, dtype=dtype)
    for gradient in [3e38, 3e38, -3e38, -3e38, 1]:
        table.push([1], [[gradient]])
        assert np.isfinite(table.pull([1])).all()


def test_a_steps_mean_is_right_when_its_sum_overflows(local, cluster):
    def work(cluster, job):
        table = counter(cluster)
        with job.step() as step:
            step.push(table, [1], [[3e38]])

    as_ranks(local, 2, work)
    assert counter(cluster).pull([1]) == np.float32(-3e38)

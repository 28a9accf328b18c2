"""Rows and gradients in 16 bits."""

import pickle

import numpy as np
import pytest
import torch
from proxy import Proxy
from support import counter

import shardwell as sw
from shardwell.torch import convert

pytestmark = pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
IDS = np.arange(3001)
VALUES = np.random.default_rng(0).standard_normal((len(IDS), 7), np.float32)


def rounded(values, dtype):
    return torch.tensor(values).to(getattr(torch, dtype)).float().numpy()


def test_gradients_and_pulls_are_rounded_to_the_nearest_and_nothing_else_is(local, cluster, dtype):
    with local.connect(wire_dtype=dtype) as narrow:
        table = narrow.sparse_table(
            "t", 7, optimizer=sw.SGD(lr=1), init=sw.Constant(0), track_scores=True
        )
        exact = cluster.sparse_table("t")
        table.push(IDS, VALUES, clicks=np.ones(len(IDS)))
        assert (exact.pull(IDS) == -rounded(VALUES, dtype)).all()
        assert table.shrink(min_score=1) == 0
        table.assign(IDS, VALUES)
        table.add(IDS, VALUES)
        assert (exact.pull(IDS) == 2 * VALUES).all()
        for handle in table, pickle.loads(pickle.dumps(table)):
            assert (handle.pull(IDS) == rounded(2 * VALUES, dtype)).all()
        assert all((rows == 2 * VALUES[ids]).all() for ids, rows in table.items())

        dense = narrow.dense_table("d", VALUES, optimizer=sw.SGD(lr=1))
        with narrow.job("j" + dtype) as job, job.step() as step:
            step.push(dense, VALUES)
        assert (dense.pull() == VALUES - rounded(VALUES, dtype)).all()


@pytest.mark.parametrize("size", [1e-30, 1e-9, 1e5, 3.4e38])
def test_no_gradient_vanishes_or_overflows(local, cluster, dtype, size):
    with local.connect(wire_dtype=dtype) as narrow:
        table = counter(narrow, dim=2)
        table.push([1], [[size, -size / 3]])
        assert counter(cluster, dim=2).pull([1])[0] == pytest.approx(
            [-size, size / 3], rel=2**-7, abs=0
        )
        with pytest.raises(sw.InvalidInputError, match="id 2"):
            table.push([2], [[np.inf, 0]])


def test_a_row_that_is_too_large_comes_whole_and_leaves_the_others_as_they_read(
    local, cluster, dtype
):
    with local.connect(wire_dtype=dtype) as narrow:
        table, largest = counter(narrow, dim=7), np.finfo(np.float32).max
        table.assign(IDS, VALUES)
        table.assign([-1], [[largest] * 7])
        rows = table.pull([*IDS, -1])
        assert (rows[-1] == largest).all()
        assert (rows[:-1] == rounded(VALUES, dtype)).all()


def test_a_models_state_keeps_all_its_bits(dtype):
    model = convert(
        torch.nn.Embedding.from_pretrained(torch.tensor(VALUES)), sw.connect(wire_dtype=dtype)
    )
    assert (model(torch.tensor(IDS)).numpy() == rounded(VALUES, dtype)).all()
    model.weight[3, 0] = VALUES[3, 0].item() + 1
    assert (model.state_dict()["weight"].numpy()[:, 1:] == VALUES[:, 1:]).all()


def test_it_halves_the_traffic(serve, dtype):
    with Proxy(serve().address) as proxy, sw.connect(proxy.address, wire_dtype=dtype) as cluster:
        table, gradients = counter(cluster, dim=128), np.ones((len(IDS), 128), np.float32)
        table.push(IDS, gradients)
        assert (table.pull(IDS) == -1).all()
        assert max(len(proxy.sent), proxy.received_bytes) < 0.55 * gradients.nbytes
    with pytest.raises(sw.InvalidInputError, match="wire_dtype"):
        sw.connect(wire_dtype="int8")

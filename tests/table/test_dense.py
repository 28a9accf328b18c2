"""Dense tables."""

import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import safetensors.numpy
import torch
from proxy import Proxy
from support import ROOT, counter, shardwell

import shardwell as sw


def noise(shape, seed=0):
    return np.asarray(np.random.default_rng(seed).standard_normal(shape), np.float32)


@pytest.mark.parametrize(
    "shape", [(), (0,), (3, 0), (1,), (16_384,), (16_385,), (7, 3, 5), (2100, 2101)]
)
def test_any_shape_comes_back_as_it_went(cluster, shape):
    first, second = noise(shape), noise(shape, 1)
    table = cluster.dense_table("w", first, optimizer=sw.SGD(lr=1))
    assert (table.shape, table.pull().tobytes()) == (shape, first.tobytes())
    table.push(second)
    table.push(second, lr=0.5, wait=False)
    table.add(first)
    assert (cluster.dense_table("w").pull() == first - second - second / 2 + first).all()
    pickle.loads(pickle.dumps(table)).assign(second)
    out = torch.empty(shape)
    assert table.pull(out) is out
    assert (out.numpy() == second).all()


@pytest.mark.parametrize(
    ("kind", "settings"),
    [("SGD", {"momentum": 0.9}), ("Adagrad", {}), ("Adam", {"amsgrad": True}), ("AdamW", {})],
)
def test_optimizers_agree_with_pytorch(cluster, kind, settings):
    weights = torch.tensor(noise((200, 201)), requires_grad=True)
    table = cluster.dense_table("w", weights, optimizer=getattr(sw, kind)(lr=0.1, **settings))
    oracle = getattr(torch.optim, kind)([weights], lr=0.1, **settings)
    for step in range(20):
        weights.grad = torch.tensor(noise(weights.shape, step))
        table.push(weights.grad)
        oracle.step()
    np.testing.assert_allclose(table.pull(), weights.detach(), atol=1e-5)


@pytest.mark.parametrize("optimizer", [sw.RowwiseAdagrad(0.1), sw.Ftrl(0.1, l1=0.1)])
def test_the_others_agree_with_a_sparse_table(cluster, make, optimizer):
    dense, sparse = (
        cluster.dense_table("w", noise((50, 7)), optimizer=optimizer),
        make(7, optimizer=optimizer),
    )
    sparse.assign(range(50), noise((50, 7)))
    for step in range(5):
        dense.push(noise((50, 7), step))
        sparse.push(range(50), noise((50, 7), step))
    assert (dense.pull() == sparse.pull(range(50))).all()


def test_one_creators_values_win_whole(local, cluster):
    def create(value):
        with local.connect() as mine:
            return np.unique(mine.dense_table("w", np.full(3_000_000, value)).pull()).tolist()

    with ThreadPoolExecutor(6) as pool:
        seen = list(pool.map(create, range(1, 7)))
    assert len(seen[0]) == 1
    assert seen == [seen[0]] * 6


def test_blocks_spread_over_the_servers(cluster):
    cluster.dense_table("w", np.zeros(1 << 21))
    status = cluster.status()
    assert (status["tables"][0]["shape"], status["tables"][0]["dim"]) == ([1 << 21], None)
    assert all(it["rows"] > 64 / len(status["servers"]) for it in status["servers"])


def test_what_is_wrong_is_named_and_changes_nothing(cluster):
    table, bad = cluster.dense_table("w", np.ones(100_000), optimizer=sw.SGD()), np.ones(100_000)
    counter(cluster)
    bad[-1] = np.nan
    for call, why in [
        (lambda: table.push(bad), "a NaN"),
        (lambda: table.assign([1]), r"shape \(100000,\)"),
        (lambda: table.pull(np.zeros(100_000)), "float32"),
        (lambda: table.pull(np.zeros(200_000, np.float32)[::2]), "contiguous"),
        (lambda: cluster.dense_table("w", np.ones((10, 10_000)), optimizer=sw.SGD()), "with shape"),
        (lambda: cluster.dense_table("w", optimizer=sw.Adam()), "optimizer SGD, not Adam"),
        (lambda: cluster.dense_table("new", bad), "a NaN"),
        (lambda: cluster.dense_table("counter"), "as a sparse table"),
        (lambda: cluster.dense_table("counter", [1]), "as a sparse table"),
        (lambda: cluster.sparse_table("w"), "as a dense table"),
        (lambda: cluster.sparse_table("w", 1), "as a dense table"),
    ]:
        with pytest.raises(sw.InvalidInputError, match=why):
            call()
    assert (cluster.tables(), (table.pull() == 1).all()) == (["counter", "w"], True)
    cluster.drop("w")
    with pytest.raises(sw.NotFoundError):
        cluster.dense_table("w")


def test_a_table_that_does_not_fit_is_not_made():
    with sw.local_cluster(max_memory="8MiB") as local, local.connect() as cluster:
        with pytest.raises(sw.MemoryFullError):
            cluster.dense_table("w", np.ones(4 << 20))
        assert cluster.dense_table("w", [1]).pull() == 1


def test_pushes_apply_once_over_broken_connections(serve):
    with Proxy(serve().address, cuts=0.1) as proxy, sw.connect(proxy.address) as cluster:
        table = cluster.dense_table("w", np.zeros(20_000), optimizer=sw.SGD(lr=1))
        for _ in range(100):
            table.push(np.ones(20_000))
        assert (table.pull() == -100).all()


def test_checkpoints_hold_weights_and_state(cluster, tmp_path):
    table = cluster.dense_table("w", np.ones((300, 301)), optimizer=sw.Adagrad(lr=0.1))
    cluster.save(tmp_path)
    table.push(np.full(table.shape, 3))
    table.add(ramp := np.arange(300 * 301).reshape(table.shape) / 2**16)
    cluster.save(tmp_path, incremental=True)
    out = tmp_path / "w.safetensors"
    assert shardwell("checkpoint", "export", tmp_path, "--table", "w", "--out", out).returncode == 0
    assert (safetensors.numpy.load_file(out)["weights"] == table.pull()).all()
    with sw.local_cluster(2) as local, local.connect() as other:
        other.restore(tmp_path)
        other.dense_table("w").push(np.full(table.shape, 4))
        np.testing.assert_allclose(other.dense_table("w").pull(), 0.82 + ramp, atol=1e-6)


def test_the_golden_checkpoint_of_a_job(cluster):
    with cluster.job() as job:
        assert job.restore(ROOT / "tests/golden/job-1").exact
        table = cluster.dense_table("weights")
        assert (job.steps, table.pull().tolist()) == (1, [[-1, 0, 1], [2, 3, 4], [5, 6, 7]])

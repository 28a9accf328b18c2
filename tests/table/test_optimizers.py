"""Each optimizer, over 100 random steps, against PyTorch or a float64 reference."""

import inspect

import numpy as np
import pytest
import torch

import shardwell as sw

ROWS = 12


def steps(dim):
    """Yields ids with repeats, their gradients, and each distinct id's sum."""
    random = np.random.default_rng(dim)
    for _ in range(100):
        ids = random.integers(ROWS, size=8)
        gradients = random.standard_normal((8, dim), np.float32)
        yield ids, gradients, {id: gradients[ids == id].sum(0, np.float64) for id in set(ids)}


@pytest.mark.parametrize("dim", [16, 11])
@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("SGD", {}),
        ("SGD", {"lr": 0.1, "weight_decay": 0.1, "maximize": True}),
        ("SGD", {"lr": 0.05, "momentum": 0.9, "nesterov": True}),
        ("SGD", {"lr": 0.05, "momentum": 0.9, "dampening": 0.3, "weight_decay": 0.01}),
        ("Adagrad", {}),
        ("Adagrad", {"lr": 0.1, "lr_decay": 0.05, "weight_decay": 0.1, "eps": 0.01}),
        ("Adagrad", {"lr": 0.1, "initial_accumulator_value": 0.5, "maximize": True}),
        ("Adam", {}),
        ("Adam", {"lr": 0.05, "betas": (0.5, 0.8), "eps": 0.01, "weight_decay": 0.1}),
        ("Adam", {"lr": 0.05, "betas": (0.0, 0.5), "amsgrad": True, "maximize": True}),
        ("AdamW", {}),
        ("AdamW", {"lr": 0.05, "betas": (0.9, 0.5), "weight_decay": 0.3, "amsgrad": True}),
    ],
)
def test_against_pytorch(make, kind, options, dim):
    table = make(dim, optimizer=getattr(sw, kind)(**options))
    # With a parameter for each row, PyTorch too moves only pushed rows and counts steps per row.
    rows = [torch.ones(dim, requires_grad=True) for _ in range(ROWS)]
    oracle = getattr(torch.optim, kind)(rows, **options)
    for ids, gradients, sums in steps(dim):
        table.push(ids, gradients)
        oracle.zero_grad()
        for id, gradient in sums.items():
            rows[id].grad = torch.from_numpy(gradient).float()
        oracle.step()
    expected = torch.stack(rows).detach()
    np.testing.assert_allclose(table.pull(range(ROWS)), expected, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("kind", ["SGD", "Adagrad", "Adam", "AdamW"])
def test_names_order_and_defaults_are_pytorchs(kind):
    ours = inspect.signature(getattr(sw, kind)).parameters
    theirs = inspect.signature(getattr(torch.optim, kind)).parameters
    assert [(name, it.default) for name, it in ours.items()] == [
        (name, it.default) for name, it in theirs.items() if name in ours
    ]


@pytest.mark.parametrize("dim", [16, 11])
@pytest.mark.parametrize(("decay", "penalty", "start"), [(0, 0, 0), (0.05, 0.1, 0.5)])
def test_rowwise_adagrad(make, dim, decay, penalty, start):
    table = make(dim, optimizer=sw.RowwiseAdagrad(0.1, decay, penalty, start, eps=1e-3))
    weights, squares, counts = np.ones((ROWS, dim)), np.full(ROWS, float(start)), np.zeros(ROWS)
    for ids, gradients, sums in steps(dim):
        table.push(ids, gradients)
        for id, raw in sums.items():
            gradient = raw + penalty * weights[id]
            squares[id] += np.mean(gradient**2)
            weights[id] -= 0.1 / (1 + counts[id] * decay) * gradient / (squares[id] ** 0.5 + 1e-3)
            counts[id] += 1
    np.testing.assert_allclose(table.pull(range(ROWS)), weights, atol=1e-5)


@pytest.mark.parametrize("dim", [16, 11])
@pytest.mark.parametrize(("l1", "l2", "beta", "start"), [(0, 0, 0, 0), (4, 0.3, 1, 0.1)])
def test_ftrl_follows_the_paper(make, dim, l1, l2, beta, start):
    alpha = 0.2
    table = make(dim, optimizer=sw.Ftrl(alpha, l1, l2, beta, start))
    w, z, n = np.ones((ROWS, dim)), np.zeros((ROWS, dim)), np.full((ROWS, dim), float(start))
    for ids, gradients, sums in steps(dim):
        table.push(ids, gradients)
        for id, g in sums.items():
            z[id] += g - (np.sqrt(n[id] + g**2) - np.sqrt(n[id])) / alpha * w[id]
            n[id] += g**2
            shrunk = np.where(np.abs(z[id]) <= l1, 0, z[id] - np.sign(z[id]) * l1)
            w[id] = -shrunk / ((beta + np.sqrt(n[id])) / alpha + l2)
    pulled = table.pull(range(ROWS))
    np.testing.assert_allclose(pulled, w, atol=1e-5)
    assert (pulled == 0).any() == (l1 > 0)


def test_ftrl_goes_on_from_assigned_weights(make):
    table = make(3, optimizer=sw.Ftrl(lr=0.1, l1=1, l2=1, beta=1))
    table.push([1], [[1, 2, 3]])
    table.assign([1], [[5, 0, -5]])
    table.push([1], [[0, 0, 0]])
    assert table.pull(1) == pytest.approx([5, 0, -5])


@pytest.mark.parametrize(
    "optimizer", [sw.Adagrad(eps=0), sw.RowwiseAdagrad(eps=0), sw.Adam(eps=0), sw.Ftrl()]
)
def test_extreme_gradients_make_no_nan(make, optimizer):
    table = make(optimizer=optimizer)
    for _ in range(2):
        table.push([0, 1, 2], [[0], [1e30], [1e-30]])
    assert table.pull(0) == 1
    assert np.isfinite(table.pull([1, 2])).all()

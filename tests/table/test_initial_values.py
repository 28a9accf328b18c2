import math

import numpy as np
import pytest

import shardwell as sw


def distance(samples, cdf):
    """Kolmogorov and Smirnov's statistic, scaled so that chance exceeds 2 once in 1,500 times."""
    expected = np.array([cdf(sample) for sample in np.sort(samples)])
    return np.abs(expected - np.linspace(0, 1, len(samples))).max() * math.sqrt(len(samples))


@pytest.mark.parametrize(
    ("init", "cdf"),
    [
        (sw.Normal(std=2), lambda x: (1 + math.erf(x / 2 / math.sqrt(2))) / 2),
        (sw.Uniform(-1, 3), lambda x: (x + 1) / 4),
    ],
)
def test_columns_and_neighbours_are_independent_draws(init, cdf):
    with sw.connect() as cluster:
        rows = cluster.sparse_table("t", 9, init=init).pull(np.arange(40_000)).astype(float)
    assert max(distance(column, cdf) for column in rows.T) < 2
    pairs = np.hstack([rows[1:], rows[:-1]])
    for values in (pairs, pairs**2):
        assert np.abs(np.corrcoef(values.T) - np.eye(18)).max() < 0.025


@pytest.mark.parametrize("dim", [1, 5, 16, 100])
def test_a_row_starts_from_what_a_pull_gave_on_any_cluster(cluster, dim):
    ids = np.arange(-500, 500)
    with sw.connect() as other:
        expected = other.sparse_table("t", dim).pull(ids)
    table = cluster.sparse_table("t", dim, optimizer=sw.SGD())
    assert np.array_equal(table.pull(ids[::-1]), expected[::-1])
    table.push(ids, np.zeros_like(expected))
    assert np.array_equal(table.pull(ids, missing="error"), expected)

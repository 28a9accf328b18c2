"""`table.search`, against NumPy in float64 and against FAISS."""

import threading
from concurrent.futures import ThreadPoolExecutor

import faiss
import numpy as np
import pandas as pd
import pytest
import torch
from support import kill

import shardwell as sw

METRICS = ["dot", "cosine", "l2"]


def filled(make, count, dim, **settings):
    """A table, and its ids and rows."""
    generator = np.random.default_rng(count + dim)
    ids = generator.integers(-(2**63), 2**63, count)
    table = make(dim, **settings)
    table.assign(ids, generator.standard_normal((count, dim), np.float32))
    return table, ids, table.pull(ids)


def brute_force(ids, rows, queries, k, metric):
    rows, queries = rows.astype(float), queries.astype(float)
    if metric == "l2":
        scores = np.stack([np.square(rows - query).sum(1) for query in queries])
    else:
        scores = queries @ rows.T
    if metric == "cosine":
        scores /= np.linalg.norm(queries, axis=1)[:, None] * np.linalg.norm(rows, axis=1)
    scores = scores.astype(np.float32)
    keys = np.broadcast_to(ids, scores.shape), scores if metric == "l2" else -scores
    order = np.lexsort(keys)[:, :k]
    return ids[order], np.take_along_axis(scores, order, 1)


@pytest.mark.parametrize("metric", METRICS)
@pytest.mark.parametrize(
    ("count", "dim", "queries", "k", "dtype"),
    [
        (6000, 16, 1, 10, "float32"),
        (3000, 64, 37, 100, "float32"),
        (500, 7, 3, 500, "float16"),
        (40, 1, 1100, 5, "bfloat16"),
        (300, 3000, 5, 4, "float32"),
    ],
)
def test_it_is_exact(make, metric, count, dim, queries, k, dtype):
    table, ids, rows = filled(make, count, dim, dtype=dtype)
    queries = np.random.default_rng(0).standard_normal((queries, dim), np.float32)
    found, scores = table.search(queries, k, metric)
    assert (found.dtype, scores.dtype) == (np.int64, np.float32)
    np.testing.assert_array_equal((found, scores), brute_force(ids, rows, queries, k, metric))


@pytest.mark.parametrize("metric", ["dot", "l2"])
def test_faiss_agrees(make, metric):
    table, ids, rows = filled(make, 2000, 24)
    index = faiss.IndexFlatIP(24) if metric == "dot" else faiss.IndexFlatL2(24)
    index.add(rows)
    scores, positions = index.search(rows[:9], 5)
    found = table.search(rows[:9], 5, metric)
    assert (found[0] == ids[positions]).all()
    np.testing.assert_allclose(found[1], scores, atol=1e-4)


@pytest.mark.parametrize("metric", METRICS)
def test_ties_go_to_the_smaller_id(make, metric):
    table, ids = make(2), np.arange(1000, -1000, -1)
    table.assign(ids, np.tile([0.1, 0.7], (len(ids), 1)))
    for queries in ([[0.3, 0.2]], [[0.3, 0.2]] * 9, [[0, 0]], [[0, 0]] * 9):
        assert (table.search(queries, 3, metric)[0] == [-999, -998, -997]).all()


def test_distances_far_from_the_origin_keep_their_digits(make):
    table = make(2)
    table.assign([1, 2, 3], [[4096, 4096.5], [4096.25, 4096], [4096, 4096]])
    ids, scores = table.search([4096, 4096], 3, "l2")
    assert (ids.tolist(), scores.tolist()) == ([3, 2, 1], [0, 0.0625, 0.25])


def test_zeros_and_huge_numbers_have_finite_scores(make):
    table = make(2)
    table.assign([1, 2, 3], [[0, 0], [3e38, 3e38], [-1e-40, 0]])
    ids, scores = table.search([3e38, 0], 3, "cosine")
    assert (ids.tolist(), scores.tolist()) == ([2, 1, 3], [np.float32(0.5**0.5), 0, -1])
    assert table.search([3e38, 0], 1)[1] == np.finfo(np.float32).max


@pytest.fixture
def line(make):
    """The row of each id from 0 to 9 is that number."""
    table = make()
    table.assign(range(10), np.arange(10)[:, None])
    return table


@pytest.mark.parametrize(
    "exclude",
    [[9, 7, 1234], (9, 7), {9, 7}, np.array([7, 9], np.uint64), torch.tensor([9, 7, 9])],
    ids=lambda it: type(it).__name__,
)
def test_one_list_is_excluded_for_all_queries(line, exclude):
    assert line.search([[1], [2]], 2, exclude=exclude)[0].tolist() == [[8, 6], [8, 6]]


@pytest.mark.parametrize(
    "exclude",
    [
        [[9], [7, 8]],
        [{9}, range(7, 9)],
        (torch.tensor([9]), np.array([8, 7])),
        np.array([[9, 9], [8, 7]]),
        pd.Series([[9], [7, 8]], index=[5, 3]),
    ],
)
def test_each_query_may_exclude_its_own(line, exclude):
    assert line.search([[1], [2]], 2, exclude=exclude)[0].tolist() == [[8, 7], [9, 6]]


def test_many_queries_keep_their_own_lists(line):
    best = np.arange(2500) % 10
    ids, _ = line.search(np.ones((2500, 1)), 1, exclude=[range(it + 1, 10) for it in best])
    assert (ids[:, 0] == best).all()


def test_too_few_rows(line, make):
    assert line.search([[1]], 50)[0].tolist() == [list(range(9, -1, -1))]
    assert make().search([[1], [2]], 5)[0].shape == (2, 0)
    ids, scores = line.search([[1], [1]], 3, exclude=[range(8), range(9)])
    assert (ids.tolist(), scores.tolist()) == ([[9, 8], [9, -1]], [[9, 8], [9, -np.inf]])
    assert line.search([[1], [1]], 1, "l2", [[], range(10)])[1].tolist() == [[0], [np.inf]]


def test_results_have_the_shape_of_the_queries(line):
    assert line.search([1], 2)[0].tolist() == [9, 8]
    assert line.search(torch.ones(2, 3, 1, requires_grad=True), 4)[1].shape == (2, 3, 4)
    assert len(line.search(np.empty((0, 1)), 4)[0]) == 0


def test_only_rows_that_exist_are_found(make):
    table = make(admit_after=2)
    table.assign([1, 2, 3], [[1], [2], [3]])
    table.remove([3])
    table.push([4], [[-50]])
    table.push([1], [[-1]], wait=False)
    ids, scores = table.search([1], 9)
    assert (ids.tolist(), scores.tolist()) == ([2, 1], [2, np.float32(1.1)])


@pytest.mark.parametrize(
    ("arguments", "why"),
    [
        (([[1, 2]], 1), r"must have shape \(1, 1\), not \(1, 2\)"),
        ((1, 1), "must have shape"),
        (([[1], [np.nan]], 1), "query 1 holds a NaN"),
        (([1e39], 1), "query 0 holds an infinity"),
        ((["a"], 1), "real numbers"),
        (([1], 0), "k must be"),
        (([1], 65537), "k must be"),
        (([1], 1, "cos"), "metric must be"),
        (([1], 1, "dot", [0.5]), "excluded ids must be"),
        (([[1], [2]], 1, "dot", [[1], [2], [3]]), "3 lists of ids for 2 queries"),
        (([[1], [2]], 1, "dot", np.ones((3, 2), int)), r"not the shape \(3, 2\)"),
        (([1], 1, "dot", np.zeros(2**22 + 1, int)), "can exclude 4194304 ids"),
    ],
)
def test_bad_input(line, arguments, why):
    with pytest.raises(sw.InvalidInputError, match=why):
        line.search(*arguments)


def test_a_dropped_table(line, cluster):
    cluster.drop(line.name)
    with pytest.raises(sw.NotFoundError, match=line.name):
        line.search([1], 1)


def test_rows_that_stay_are_found_once_while_others_come_and_go(make):
    table, staying = make(8), np.arange(300)
    table.assign(staying, np.ones((300, 8)))
    done = threading.Event()

    def churn():
        others = np.arange(1000, 21000)
        while not done.is_set():
            table.assign(others, -np.ones((len(others), 8)))
            table.remove(others)
            others += len(others)

    with ThreadPoolExecutor() as pool:
        churning = pool.submit(churn)
        try:
            for _ in range(30):
                ids, scores = table.search(np.ones(8), 400)
                assert ids[:300].tolist() == staying.tolist()
                assert (scores[300:] == -8).all()
        finally:
            done.set()
        churning.result()


def test_a_long_search_goes_on_in_turns_and_through_a_failover():
    # Every row ties, so each is scored for each query, which takes a server several turns.
    with sw.local_cluster(3, replicas=2) as local, local.connect() as cluster:
        table, ids = cluster.sparse_table("t", 1), np.arange(150_000)
        table.assign(ids, np.ones((len(ids), 1)))
        timer = threading.Timer(0.4, kill, [local.pids[-1]])
        timer.start()
        found, _ = table.search(np.ones((512, 1)), 200)
        timer.join()
        assert (found == ids[:200]).all()

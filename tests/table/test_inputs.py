"""What is accepted as ids, values and settings, and how the rest is refused."""

import math
import pickle
import sys

import numpy as np
import pytest
import torch
import xxhash
from support import counter, run

import shardwell as sw


@pytest.fixture(scope="module")
def cluster():
    with sw.connect() as cluster:
        yield cluster


@pytest.fixture(scope="module")
def table(cluster):
    table = counter(cluster, dim=2)
    table.assign([1, 2, 3, -1], [[1, 1], [2, 2], [3, 3], [9, 9]])
    return table


@pytest.mark.parametrize(
    ("ids", "expected"),
    [
        (2, 2),
        (range(1, 3), [1, 2]),
        ([[1], [3]], [[1], [3]]),
        ([-1, 2**64 - 1, 1], [9, 9, 1]),
        (np.array([2**64 - 1], np.uint64), [9]),
        (np.array([2**64 - 1], ">u8"), [9]),
        (np.array([-1, 3], np.int8), [9, 3]),
        (np.array([1, 2], object), [1, 2]),
        (np.arange(4)[::-2], [3, 1]),
        (np.array([[1, 2], [3, 1]]).T, [[1, 3], [2, 1]]),
        (np.frombuffer(b"\0" + np.int64(3).tobytes(), np.int64, offset=1), [3]),
        (torch.tensor([3, 2], dtype=torch.int32), [3, 2]),
        ([], []),
        (np.zeros((3, 0), int), [[], [], []]),
    ],
)
def test_ids_of_any_integer_kind(table, ids, expected):
    rows = table.pull(ids)
    assert (rows.dtype, rows.shape) == (np.float32, (*np.shape(expected), 2))
    assert rows[..., 0].tolist() == expected
    assert table.contains(ids).shape == np.shape(expected)


@pytest.mark.parametrize(
    "ids",
    [[1.0], np.ones(1), torch.ones(1), [True], [2**64], [-(2**63) - 1], [None], [[1], [1, 2]], {1}],
)
def test_other_ids_are_refused(table, ids):
    with pytest.raises(sw.InvalidInputError, match="ids"):
        table.pull(ids)


def test_names_are_pointed_to_hash_ids(table):
    for names in (["a"], np.array(["a"])):
        with pytest.raises(sw.InvalidInputError, match="hash_ids"):
            table.pull(names)


def test_values_of_any_real_kind(cluster):
    table = counter(cluster, "values", dim=2)
    tensor = torch.ones(1, 2, dtype=torch.bfloat16, requires_grad=True)
    for values in ([[1, 1]], np.ones((1, 2), np.float16), np.ones((1, 4))[:, ::2], tensor):
        table.push([0], values)
    table.push(0, [1, 1])
    table.push([], [])
    assert table.pull(0).tolist() == [-5, -5]


@pytest.mark.parametrize("values", [[1, 1], [[1]], [[1, 1]] * 2, [["1", "1"]], [[1j, 1]], None, []])
def test_other_values_are_refused(table, values):
    for write in (table.push, table.assign, table.add):
        with pytest.raises(sw.InvalidInputError, match="counter"):
            write([1], values)
    assert table.pull(1).tolist() == [1, 1]


@pytest.mark.parametrize(
    ("call", "named"),
    [
        (lambda c, t: c.sparse_table("", 1), "name"),
        (lambda c, t: c.sparse_table("x" * 256, 1), "name"),
        (lambda c, t: c.sparse_table("a\nb", 1), "control"),
        (lambda c, t: c.sparse_table("\udc80", 1), "name"),
        (lambda c, t: c.sparse_table(5, 1), "name"),
        (lambda c, t: c.sparse_table("t", 0), "dim"),
        (lambda c, t: c.sparse_table("t", 2**40), "dim"),
        (lambda c, t: c.sparse_table("t", 1.5), "dim"),
        (lambda c, t: c.sparse_table("t", 1, optimizer=sw.SGD), "optimizer"),
        (lambda c, t: c.sparse_table("t", 1, init=0), "init"),
        (lambda c, t: c.pull({"counter": [1]}), "tables"),
        (lambda c, t: c.push({t: [1]}), "pair"),
        (lambda c, t: t.pull([1], missing="skip"), "missing"),
        (lambda c, t: t.push([1], [[1, 1]], lr=-1), "lr"),
        (lambda c, t: t.push([1], [[1, 1]], lr=math.nan), "lr"),
        (lambda c, t: t.items(0), "batch"),
        (lambda c, t: sw.connect().pull({t: [1]}), "another cluster"),
        (lambda c, t: sw.connect("no-port"), "HOST:PORT"),
        (lambda c, t: sw.connect(timeout=0), "timeout"),
        (lambda c, t: sw.local_cluster(0), "servers"),
        (lambda c, t: sw.SGD(lr=-1), "lr"),
        (lambda c, t: sw.SGD(lr="fast"), "lr"),
        (lambda c, t: sw.SGD(nesterov=True), "nesterov"),
        (lambda c, t: sw.Adam(betas=(0.9, 1)), "betas"),
        (lambda c, t: sw.Adam(betas=0.9), "betas"),
        (lambda c, t: sw.Adagrad(eps=math.inf), "eps"),
        (lambda c, t: sw.Normal(std=-1), "std"),
        (lambda c, t: sw.Normal(seed=0.5), "seed"),
        (lambda c, t: sw.Uniform(2, 1), "high"),
        (lambda c, t: sw.Constant(1e39), "value"),
        (lambda c, t: sw.hash_ids(["a", None]), "item 1"),
    ],
)
def test_a_bad_argument_is_named(cluster, table, call, named):
    with pytest.raises(sw.InvalidInputError, match=named):
        call(cluster, table)


def test_errors_are_also_pythons_own_and_can_be_pickled():
    assert issubclass(sw.InvalidInputError, ValueError)
    assert issubclass(sw.NotFoundError, LookupError)
    error = pickle.loads(pickle.dumps(sw.UnavailableError("why")))
    assert (type(error), str(error)) == (sw.UnavailableError, "why")


def test_hash_ids_is_xxh3_of_utf8():
    names = ["", "a", "größe", "😀" * 100, "nul\0"]
    expected = [xxhash.xxh3_64_intdigest(name.encode()) for name in names]
    for given in (names, iter(names), np.array(names, object)):
        ids = sw.hash_ids(given)
        assert (ids.dtype, ids.view(np.uint64).tolist()) == (np.int64, expected)
    assert sw.hash_ids(np.array([["a"], ["a"]])).tolist() == [[int(sw.hash_ids("a"))]] * 2
    assert sw.hash_ids([]).shape == (0,)


def test_importing_needs_no_torch():
    assert (
        run(sys.executable, "-c", "import shardwell, sys; exit('torch' in sys.modules)").returncode
        == 0
    )

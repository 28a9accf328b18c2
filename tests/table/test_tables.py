"""Creating, reading and writing sparse tables."""

import math

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from support import counter

import shardwell as sw

EXTREMES = [0, -1, -2, -(2**63), 2**63 - 1]


def test_repeated_ids_are_summed_before_one_update(make):
    table = make()
    table.push([7, 7], [[1], [2]])
    assert table.pull([7]) == pytest.approx(0.9)


def test_no_id_is_reserved(make):
    table = make()
    table.assign(EXTREMES, [[10], [20], [30], [40], [50]])
    assert len(table) == 5
    assert table.pull(EXTREMES).ravel().tolist() == [10, 20, 30, 40, 50]


@pytest.mark.parametrize("bad", [math.nan, math.inf, -math.inf, 1e300])
def test_a_push_with_a_bad_number_is_refused_whole(make, bad):
    table, ids = make(), np.arange(100)
    gradients = np.ones((100, 1))
    gradients[63] = bad
    with pytest.raises(sw.InvalidInputError, match=f"{table.name}.*id 63"):
        table.push(ids, gradients)
    assert len(table) == 0
    table.push(ids, np.ones((100, 1)))
    assert table.pull(ids) == pytest.approx(0.9)


def test_bad_numbers_cannot_hide_among_repeats(make):
    table = make()
    with pytest.raises(sw.InvalidInputError, match="infinity"):
        table.push([1, 1], [[3e38], [3e38]])
    with pytest.raises(sw.InvalidInputError, match="NaN"):
        table.assign([1, 1], [[math.nan], [2]])
    assert len(table) == 0


def test_a_pull_changes_nothing(make):
    table = make(2)
    table.assign([1], [[5, 6]])
    assert table.pull([2, 1]).tolist() == [[1, 1], [5, 6]]
    assert table.pull([2, 1], missing="zeros").tolist() == [[0, 0], [5, 6]]
    assert table.pull([1], missing="error").tolist() == [[5, 6]]
    with pytest.raises(sw.NotFoundError, match=f"{table.name}.*id -2"):
        table.pull([1, -2], missing="error")
    assert len(table) == 1


def test_a_rate_applies_to_one_push(make):
    table = make(optimizer=sw.SGD(lr=0.5))
    table.push([1], [[1]], lr=0.25)
    table.push([1], [[1]], lr=0)
    table.push([1], [[1]])
    assert table.pull([1]) == 0.25


def test_assign_keeps_the_optimizers_state_and_remove_does_not(make):
    table = make()
    table.push([1, 2], [[3], [3]])
    table.assign([1], [[1]])
    table.remove([2])
    table.push([1, 2], [[4], [4]])
    assert table.pull([1, 2]).ravel() == pytest.approx([0.92, 0.9])


def test_a_table_without_an_optimizer_takes_no_push(make):
    table = make(optimizer=None)
    with pytest.raises(sw.InvalidInputError, match="no optimizer"):
        table.push([1], [[1]])
    table.add([1, 1], [[2], [3]])
    assert table.pull([1]) == 6


IDS = st.lists(st.integers(-8, 8) | st.sampled_from(EXTREMES), max_size=12)
ACTIONS = st.sampled_from(["push", "later", "assign", "add", "remove", "clear"])


@settings(max_examples=40, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
@given(st.lists(st.tuples(ACTIONS, IDS), max_size=10))
def test_a_table_behaves_as_a_dict(make, steps):
    table, model = make(optimizer=sw.SGD(lr=1)), {}
    for action, ids in steps:
        values = np.arange(len(ids)).reshape(-1, 1)
        if action == "clear":
            table.clear()
            model.clear()
        elif action == "remove":
            table.remove(ids)
            model = {id: row for id, row in model.items() if id not in ids}
        elif action == "assign":
            table.assign(ids, values)
            model.update(zip(ids, range(len(ids)), strict=True))
        else:
            if action == "add":
                table.add(ids, -values)
            else:
                table.push(ids, values, wait=action == "push")
            for value, id in enumerate(ids):
                model[id] = model.get(id, 1) - value
        assert table.contains(ids).tolist() == [id in model for id in ids]
    assert len(table) == len(model)
    found = [pair for ids, rows in table.items(3) for pair in zip(ids, rows[:, 0], strict=True)]
    assert sorted(found) == sorted(model.items())


def test_items_yields_each_row_once_while_the_table_grows(make):
    table, ids = make(3), np.arange(20_000)
    table.assign(ids, np.repeat(ids, 3).reshape(-1, 3))
    seen = []
    for number, (batch, rows) in enumerate(table.items(batch=3000), 1):
        assert batch.dtype == np.int64
        assert 0 < len(batch) <= 3000
        assert (rows == batch[:, None]).all()
        seen += batch.tolist()
        fresh = -np.arange(number * 2000, (number + 1) * 2000)
        table.assign(fresh, np.repeat(fresh, 3).reshape(-1, 3))
    assert len(seen) == len(set(seen))
    assert set(seen) >= set(ids)


def test_calls_larger_than_any_frame(cluster):
    wide, narrow = counter(cluster, "wide", 4096), counter(cluster, "narrow")
    ids = np.arange(5000)
    gradients = np.broadcast_to(ids[:, None], (5000, 4096))
    cluster.push({wide: (ids, gradients), narrow: (ids, ids[:, None])})
    pulled = cluster.pull({narrow: ids, wide: ids})
    assert (pulled[wide] == -gradients).all()
    assert (pulled[narrow] == -ids[:, None]).all()
    assert [len(ids) for ids, _ in wide.items()] == [5000]


def test_one_bad_table_refuses_a_push_to_several(cluster, make):
    good, without_optimizer, dropped = make(), make(optimizer=None), make()
    cluster.drop(dropped.name)
    many = (np.arange(100), np.ones((100, 1)))
    for bad, value, error in [
        (without_optimizer, 1, sw.InvalidInputError),
        (dropped, 1, sw.NotFoundError),
        (make(), math.nan, sw.InvalidInputError),
    ]:
        with pytest.raises(error, match=bad.name):
            cluster.push({good: many, bad: ([1], [[value]])})
    assert len(good) == 0


def test_creating_is_idempotent_and_a_new_rate_takes_effect(local, cluster):
    table = cluster.sparse_table("t", 1, optimizer=sw.SGD(lr=1), init=sw.Constant(0))
    table.push([1], [[1]])
    with local.connect() as other:
        assert other.sparse_table("t", 1, optimizer=sw.SGD(lr=10), init=sw.Constant(0)) == table
        table.push([1], [[1]])
        other.sparse_table("t", optimizer=sw.SGD(lr=100))
        table.push([1], [[1]])
        assert other.sparse_table("t").pull([1]) == -111
    assert cluster.tables() == ["t"]


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"dim": 3}, "dim 2, not 3"),
        ({"init": sw.Normal(seed=1)}, "init"),
        ({"optimizer": sw.Adam()}, "optimizer SGD, not Adam"),
        ({"optimizer": None}, "optimizer SGD, not none"),
        ({"optimizer": sw.SGD(momentum=0.9)}, "momentum"),
        ({"dim": None, "init": sw.Constant(0)}, "init"),
    ],
)
def test_a_conflicting_setting_is_named(cluster, change, named):
    cluster.sparse_table("t", 2, optimizer=sw.SGD())
    with pytest.raises(sw.InvalidInputError, match=named):
        cluster.sparse_table("t", **{"dim": 2, "optimizer": sw.SGD(), **change})


def test_a_dropped_table_is_gone(cluster):
    table = counter(cluster, "t")
    table.push([1], [[1]])
    cluster.drop("t")
    calls = [len, lambda t: t.pull([1]), lambda t: t.push([1], [[1]]), lambda t: list(t.items())]
    for call in [*calls, lambda _: cluster.drop("t"), lambda _: cluster.sparse_table("t")]:
        with pytest.raises(sw.NotFoundError, match='"t"'):
            call(table)
    assert len(counter(cluster, "t", dim=2)) == 0
    with pytest.raises(sw.InvalidInputError, match="dim 2, not 1"):
        table.pull([1])


def test_names_are_only_text(cluster):
    names = sorted(["../x", "<b>", "a b;$(c)", "größe", '"', "x" * 255])
    for name in names:
        cluster.sparse_table(name, 1)
    assert cluster.tables() == names


def test_an_error_of_a_push_that_did_not_wait_comes_once(cluster, make):
    table, refusing = make(), make(optimizer=None)
    table.push([1], [[math.nan]], wait=False)
    with pytest.raises(sw.InvalidInputError, match=r"earlier push.*NaN"):
        table.push([2], [[1]])
    refusing.push([1], [[1]], wait=False)
    with pytest.raises(sw.InvalidInputError, match="no optimizer"):
        cluster.flush()
    assert len(table) == 0


def test_a_push_that_does_not_wait_has_copied_its_arrays(cluster):
    table, ids, gradients = counter(cluster), np.zeros(1, np.int64), np.zeros((1, 1), np.float32)
    for step in range(200):
        ids[:], gradients[:] = step, step
        table.push(ids, gradients, wait=False)
    assert table.pull(np.arange(200)).ravel().tolist() == [-step for step in range(200)]


def test_opening_again_changes_only_the_settings_that_are_named(cluster):
    named = {"optimizer": sw.Adam(betas=(0.5, 0.6)), "init": sw.Uniform(), "dtype": "float16"}
    named |= {"admit_after": 3, "max_waiting": 9, "ttl": 5.0, "max_rows": 7000}
    named |= {"dim": 2, "track_scores": True, "on_full": "drop", "resident": True}
    table = cluster.sparse_table("t", **named)
    assert [cluster.sparse_table("t", dim).settings for dim in (2, None)] == [named] * 2
    cluster.sparse_table("t", max_rows=None, admit_after=1)
    assert table.settings == named | {"max_rows": None, "admit_after": 1}
    cluster.dense_table("w", [[1, 2]], optimizer=sw.RowwiseAdagrad(1))
    cluster.dense_table("w", [[0, 0]]).push([[1, 1]])
    assert cluster.dense_table("w").pull().tolist() == [[0, 1]]


def test_replacing_a_table_starts_afresh(cluster):
    cluster.sparse_table("t", 2, optimizer=sw.Adam(), ttl=5).assign([1], [[1, 2]])
    cluster.graph("g")
    for name, options in (("t", {}), ("t", {"dim": 2, "ttl": -1}), ("g", {"dim": 2})):
        with pytest.raises(sw.InvalidInputError):
            cluster.sparse_table(name, **options, replace=True)
    assert len(cluster.sparse_table("t")) == 1
    table = cluster.sparse_table("t", 3, replace=True)
    assert (len(table), table.settings) == (0, cluster.sparse_table("new", 3).settings)

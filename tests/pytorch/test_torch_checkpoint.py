"""`shardwell.torch.save` and `restore`, and clicks on their way through the modules."""

import copy
import io
import shutil

import habits
import numpy as np
import pytest
import torch
from support import ROOT, contents
from torch import nn, tensor
from torch.testing import assert_close

import shardwell as sw
from shardwell.torch import (
    Embedding,
    EmbeddingBag,
    EmbeddingCollection,
    Optimizer,
    convert,
    refresh,
    restore,
    save,
)


def build(cluster, outputs=1):
    table = cluster.sparse_table("t", 4, optimizer=sw.Adam(0.1))
    model = nn.Sequential(Embedding(table), nn.BatchNorm1d(4), nn.Linear(4, outputs))
    return model, Optimizer(model, dense=torch.optim.Adam(model.parameters(), 0.1))


def train(model, optimizer):
    for step in range(5):
        optimizer.zero_grad()
        model(torch.arange(step, step + 8)).square().sum().backward()
        optimizer.step()
    return contents(model[0].table), [it.tolist() for it in model.state_dict().values()]


def test_training_resumes_to_the_bit(cluster, tmp_path):
    model, optimizer = build(cluster)
    assert restore(cluster, tmp_path, model, optimizer, missing_ok=True) is None
    train(model, optimizer)
    optimizer.param_groups[0]["lr"] = 0.03
    assert save(cluster, tmp_path, model, optimizer, extra=b"5", keep=1).extra == b"5"
    expected = train(model, optimizer)
    with sw.connect() as other:
        model, optimizer = build(other)
        assert restore(other, tmp_path, model, optimizer).extra == b"5"
        assert train(model, optimizer) == expected


def test_a_failed_restore_changes_neither_model_nor_tables(cluster, tmp_path):
    train(*(first := build(cluster)))
    save(cluster, tmp_path, *first)
    save(cluster, tmp_path, first[0])
    cluster.save(tmp_path)
    next(tmp_path.glob("*-00000001-*/*.rows")).write_bytes(b"")
    for outputs, number, error, why in [
        (2, 1, sw.InvalidInputError, "size mismatch"),
        (1, 1, sw.CorruptCheckpointError, r"\.rows"),
        (1, 2, sw.InvalidInputError, "without an optimizer"),
        (1, 3, sw.InvalidInputError, "cluster.restore"),
    ]:
        model, optimizer = build(cluster, outputs)
        before = train(model, optimizer)
        with pytest.raises(error, match=why):
            restore(cluster, tmp_path, model, optimizer, number=number)
        assert (
            contents(model[0].table),
            [it.tolist() for it in model.state_dict().values()],
        ) == before


def test_the_golden_checkpoint_of_a_model(single, tmp_path):
    shutil.copytree(ROOT / "tests/golden/torch-1", tmp_path / "copy")
    model = nn.Linear(1, 1, bias=False)
    optimizer = Optimizer(model, dense=torch.optim.Adagrad(model.parameters()))
    assert restore(single, tmp_path / "copy", model, optimizer).extra == b"golden"
    model(tensor([4.0])).backward()
    optimizer.step()
    assert model.weight.item() == pytest.approx(0.82)


def test_occurrences_and_clicks_add_up_over_lookups(make):
    table = make(track_scores=True, admit_after=2)
    model = nn.ModuleList([Embedding(table, padding_idx=0), EmbeddingBag(table, "sum")])
    optimizer = Optimizer(model)
    model[0](tensor([[1, 0], [2, 2], [3, 0]]), clicks=tensor([1, 0, 0])).sum().backward()
    model[1](tensor([1, 4, 4, 2]), tensor([0, 3]), clicks=tensor([1, 0])).sum().backward()
    model[0](tensor([5, 5])).sum().backward()
    optimizer.step()
    left = [
        (table.shrink(min_score=least), sorted(contents(table))) for least in (0, 0.29, 0.31, 2)
    ]
    assert left == [(0, [1, 2, 4, 5]), (1, [1, 2, 4]), (1, [1, 4]), (0, [1, 4])]


@pytest.mark.parametrize("is_compiled", [False, True])
def test_the_golden_checkpoint_of_tables_and_served_weights(single, tmp_path, is_compiled):
    shutil.copytree(ROOT / "tests/golden/torch-tables-1", tmp_path / "copy")

    def build(names):
        a, b = (single.sparse_table(it, 1, optimizer=sw.Adagrad(1)) for it in names)
        members = EmbeddingCollection({"type": Embedding(a), "b": EmbeddingBag(b, "sum")})
        return nn.ModuleDict({"all": members, "out": nn.Linear(1, 1, bias=False)})

    with pytest.raises(sw.InvalidInputError, match="no table 'x'"):
        restore(single, tmp_path / "copy", build("xb"))
    model = build("ab")
    outer = torch.compile(model, backend="eager") if is_compiled else model
    optimizer = Optimizer(outer, dense=sw.Adagrad(1))
    assert restore(single, tmp_path / "copy", outer, optimizer).extra == b"golden"
    rows = model["all"]({"type": tensor([7]), "b": tensor([[8]])})
    (4 * (rows["type"] + rows["b"] + model["out"].weight)).sum().backward()
    optimizer.step()
    weights = [it.item() for name, it in model.state_dict().items() if name.endswith("weight")]
    assert weights == pytest.approx([0.82] * 3)


def test_the_golden_checkpoint_of_a_converted_model(single, tmp_path):
    shutil.copytree(ROOT / "tests/golden/torch-2", tmp_path / "copy")
    model = convert(nn.Sequential(nn.Embedding(10, 1, device="meta")), single)
    optimizer = torch.optim.Adagrad(model.parameters())
    assert restore(single, tmp_path / "copy", model, optimizer).extra == b"golden"
    (4 * model(tensor([7]))).backward()
    optimizer.step()
    assert model(tensor([7, 8])).flatten().tolist() == pytest.approx([0.82, -0.4553592])


def test_a_state_from_before_tables_were_parameters(make):
    model = nn.Sequential(Embedding(make()), nn.Linear(1, 1))
    old, new = torch.optim.Adam(model[1].parameters(), 0.5), torch.optim.Adam(model.parameters())
    model[1](torch.ones(1)).backward()
    old.step()
    new.load_state_dict(old.state_dict())
    assert_close(new.state[model[1].bias], old.state[model[1].bias])


@pytest.mark.parametrize("is_warm", [False, True], ids=["resumed", "warm"])
@pytest.mark.parametrize("kind", ["plain", "local", "served"])
def test_a_converted_model_is_matched_by_path(cluster, tmp_path, is_warm, kind):
    def habit(prepare):
        def build():
            model = prepare(habits.Net())
            optimizer = torch.optim.Adam(model.parameters(), np.float64(0.1))
            if kind != "plain" and isinstance(model.embedding, Embedding):
                served = {"dense": sw.Adam(0.1), "name": "same"}
                optimizer = Optimizer(model, **served if kind == "served" else {"dense": optimizer})
            return model, optimizer

        first = build()
        states = copy.deepcopy([habits.train(*first), first[1].state_dict()])
        is_ours = isinstance(first[0].embedding, Embedding)
        if is_ours:
            snapshot = copy.deepcopy(first[0])
            saved = save(cluster, tmp_path, torch.compile(first[0], backend="eager"), first[1])
            assert snapshot.embedding.table.name not in saved.tables
            for name in [it for it in cluster.tables() if it.startswith("same")]:
                cluster.drop(name)
        model, optimizer = build()
        habits.train(model, optimizer, 1)
        if is_ours:
            restore(cluster, tmp_path, model, None if is_warm else optimizer)
        else:
            model.load_state_dict(states[0])
            is_warm or optimizer.load_state_dict(states[1])
        return habits.train(model, optimizer)

    habits.compare(cluster, habit)


def test_unwritten_rows_and_later_saves_survive_another_name(cluster, tmp_path):
    first, second, third = (Embedding(cluster.sparse_table(name, 4)) for name in "abc")
    first.table.assign([1], torch.ones(1, 4))
    save(cluster, tmp_path, first)
    restore(cluster, tmp_path, second)
    cluster.sparse_table("b", 4).assign([2], torch.ones(1, 4))
    save(cluster, tmp_path, second, incremental=True)
    restore(cluster, tmp_path, third)
    assert_close(third(tensor([1, 2, 3])), first(tensor([1, 1, 3])))


def test_a_restore_keeps_the_scripts_limits_and_its_other_tables(cluster, tmp_path):
    model = Embedding(
        cluster.sparse_table("t", 1, optimizer=sw.SGD(), max_rows=9000, ttl=50, admit_after=2)
    )
    for name in ("live", "empty", "absent"):
        cluster.sparse_table(name, 1).assign([1], [[1]])
    save(cluster, tmp_path, model)
    with sw.connect() as other:
        table = other.sparse_table("t", 1, optimizer=sw.SGD(), max_rows=10**6, ttl=None)
        other.sparse_table("live", 1).assign([1], [[2]])
        other.sparse_table("empty", 1)
        restore(other, tmp_path, Embedding(table))
        assert [other.sparse_table(it).pull(1).item() for it in ("live", "empty", "absent")] == [
            2,
            1,
            1,
        ]
        for _ in range(2):
            assert [table.settings[it] for it in ("max_rows", "ttl", "admit_after")] == [
                10**6,
                None,
                2,
            ]
            other.restore(tmp_path)


def test_a_checkpoint_that_does_not_fit_the_tables_is_refused(cluster, tmp_path):
    save(cluster, tmp_path, *build(cluster))
    model = nn.Sequential(
        Embedding(cluster.sparse_table("u", 4, optimizer=sw.SGD())),
        nn.BatchNorm1d(4),
        nn.Linear(4, 1),
    )
    with pytest.raises(sw.InvalidInputError, match="optimizer Adam, not SGD"):
        restore(cluster, tmp_path, model, Optimizer(model, torch.optim.Adam(model.parameters())))
    with pytest.raises(sw.InvalidInputError, match=r"a table at 3\.weight"):
        restore(cluster, tmp_path, model.append(Embedding(model[0].table)))


def test_a_restore_by_name_does_not_pass_a_converted_model_by(cluster, tmp_path):
    model = convert(habits.Net(), cluster)
    before = model.state_dict()
    cluster.save(tmp_path)
    model.embedding.table.clear()
    cluster.restore(tmp_path)
    assert_close(model.state_dict(), before)
    with sw.connect() as other, pytest.raises(sw.InvalidInputError, match="by module path"):
        _ = convert(habits.Net(), other), other.restore(tmp_path)


def served(cluster):
    table = cluster.sparse_table("t", 4, optimizer=sw.SGD(0.1))
    model = nn.Sequential(Embedding(table), nn.BatchNorm1d(4), nn.Linear(4, 1))
    model.register_buffer("odd", tensor([True, False, True]))
    model.register_buffer("exact", tensor([-torch.inf, 1 + 2**-40], dtype=torch.float64))
    return model, Optimizer(model, dense=sw.SGD(0.1))


def test_a_reader_refreshes_weights_and_buffers(cluster, tmp_path):
    model, optimizer = served(cluster)
    reader = copy.deepcopy(model)
    with pytest.raises(sw.NotFoundError, match=r"other/1\.weight"):
        refresh(reader, name="other")
    train(model, optimizer)
    model.odd.logical_not_()
    model[2].bias.data.neg_()
    cluster.save(tmp_path)
    refresh(reader)
    reader[0] = model[0]
    assert_close(reader.state_dict(), model.state_dict(), atol=0, rtol=0)
    with pytest.raises(sw.InvalidInputError, match="another model's weights"):
        served(cluster)
    with pytest.raises(sw.InvalidInputError, match=r"token|same dense tables"):
        torch.save(optimizer, io.BytesIO())


def test_a_warm_start_wins_over_dense_tables_that_exist(local, cluster, tmp_path):
    model, optimizer = served(cluster)
    save(cluster, tmp_path, model, optimizer)
    before = copy.deepcopy(model.state_dict())
    train(model, optimizer)
    with local.connect() as other:
        twin = copy.deepcopy(model)
        twin[0] = Embedding(other.sparse_table("t"))
        restore(other, tmp_path, twin)
        Optimizer(twin, dense=sw.SGD(0.1))
        assert_close(twin.state_dict(), before)

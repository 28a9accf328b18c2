"""`shardwell.torch.save` and `restore`, and clicks on their way through the modules."""

import shutil
from pathlib import Path

import pytest
import torch
from support import contents
from torch import nn, tensor

import shardwell as sw
from shardwell.torch import Embedding, EmbeddingBag, Optimizer, restore, save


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
    shutil.copytree(Path(__file__).parent / "golden/torch-1", tmp_path / "copy")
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

"""Entries of a `state_dict`, and arrays, which share a parameter's memory in PyTorch."""

import copy
import gc

import pytest
import torch
from habits import DIM, IDS, ROWS, Net, compare, train
from torch import optim

import shardwell as sw
from shardwell.torch import Embedding, Optimizer, convert, restore, save

KEY = "embedding.weight"
WRITES = {
    "copy": lambda rows: rows.copy_(torch.eye(ROWS, DIM)),
    "data": lambda rows: rows.data.mul_(2),
    "a row": lambda rows: rows[1].zero_(),
    "numpy": lambda rows: rows.numpy().fill(3),
}
USES = {
    "lookup": lambda model: model(),
    "rows": lambda model: model.embedding.weight[IDS] + 0,
    "state": lambda model: model.state_dict(),
    "copy": lambda model: copy.deepcopy(model)(),
    "training": lambda model: train(model, optim.Adam(model.parameters(), 0.1)),
}


@pytest.fixture
def cluster(hub):
    with hub.connect() as cluster:
        yield cluster
        for name in cluster.tables():
            cluster.drop(name)


@pytest.mark.parametrize("is_held", [False, True])
@pytest.mark.parametrize("use", USES)
@pytest.mark.parametrize("write", WRITES)
def test_a_write_reaches_the_model(cluster, write, use, is_held):
    def habit(prepare):
        model = prepare(Net())
        state = model.state_dict()
        model()
        WRITES[write](state[KEY])
        if not is_held:
            state.clear()
        return USES[use](model), state

    compare(cluster, habit)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_an_average_over_state_dicts_that_were_taken_once(cluster, mode, dtype):
    def habit(prepare):
        model = prepare(Net()).to(dtype)
        average, optimizer = copy.deepcopy(model), optim.SGD(model.parameters(), 0.1)
        if isinstance(model.embedding, Embedding):
            optimizer = Optimizer(model, optimizer)
        with mode():
            pairs = [average.state_dict().values(), model.state_dict().values()]
        for _ in range(3):
            train(model, optimizer, 1)
            with mode():
                for ours, theirs in zip(*pairs, strict=True):
                    ours.lerp_(theirs, 0.5)
        return average(), average.state_dict()

    compare(cluster, habit)


def test_a_state_that_was_not_copied_follows_the_model(cluster):
    def habit(prepare):
        model, seen = prepare(Net()), []
        state, array = model.state_dict(), model.embedding.weight.detach().numpy()
        optimizer = optim.SGD(model.parameters(), 0.1)
        for change in (
            lambda: train(model, optimizer),
            lambda: model.load_state_dict(state),
            lambda: model.load_state_dict(Net().state_dict()),
            lambda: model.embedding.weight.data[2].zero_(),
            lambda: array[3].fill(1),
            lambda: (model().backward(), state[KEY].mul_(2), optimizer.step()),
        ):
            change()
            seen.append([model(), copy.deepcopy(state), array.copy()])
        return seen

    compare(cluster, habit)


def test_a_release_writes_once_the_last_view_goes_and_frees_the_rows(cluster):
    model = convert(Net(), cluster)
    table, row = model.embedding.table, model.state_dict()[KEY][1]
    row.fill_(7)
    del row
    assert table.pull(1).tolist() == [7] * DIM
    assert not model.embedding.weight._binding.aliases


def test_a_checkpoint_has_the_write_and_a_restore_reaches_the_state(cluster, tmp_path):
    model = convert(Net(), cluster)
    rows = model.state_dict()[KEY].fill_(7)
    save(cluster, tmp_path, model)
    train(model, optim.SGD(model.parameters(), 0.1))
    restore(cluster, tmp_path, model)
    assert rows.unique().tolist() == model.embedding(IDS).unique().tolist() == [7]


@pytest.mark.parametrize("is_held", [False, True])
def test_a_write_that_cannot_be_right_raises_once_and_is_undone(cluster, is_held):
    model = convert(Net(), cluster)
    for factor, why in ((2, "changed both"), (torch.nan, "NaN")):
        rows = model.state_dict()[KEY]
        model.embedding.table.assign([1], torch.ones(1, DIM))
        before = model()
        rows.mul_(factor)
        if not is_held:
            del rows
            gc.collect()
        with pytest.raises(sw.InvalidInputError, match=why):
            model()
        assert model() == before

"""Tables under `torch.optim`'s own optimizers, against `nn.Embedding` under the same."""

import copy
import io
import math

import numpy as np
import pytest
import torch
from habits import DIM, IDS, ROWS, Net, compare, train
from torch import nn, optim, tensor
from torch.optim import lr_scheduler
from torch.testing import assert_close

import shardwell as sw
from shardwell.torch import Embedding, Optimizer, convert

KINDS = {
    "SGD": lambda it: optim.SGD(it, 0.1),
    "momentum": lambda it: optim.SGD(it, 0.1, momentum=0.9, dampening=0.1, weight_decay=0.1),
    "Adagrad": lambda it: optim.Adagrad(it, 0.1, lr_decay=0.1, initial_accumulator_value=0.1),
    "Adam": lambda it: optim.Adam(it, 0.1, betas=(0.8, 0.9), amsgrad=True, weight_decay=0.1),
    "AdamW": lambda it: optim.AdamW(it, np.float64(0.1), foreach=True),
    "fused": lambda it: optim.Adam(
        it, tensor(0.1), fused=True, decoupled_weight_decay=True, weight_decay=0.1
    ),
}


def through_a_file(state):
    file = io.BytesIO()
    torch.save(state, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


@pytest.mark.parametrize("kind", KINDS)
def test_a_table_takes_on_the_optimizer(cluster, kind):
    def habit(prepare):
        model = prepare(Net())
        optimizer = KINDS[kind](model.parameters())
        return train(model, optimizer, 5, lr_scheduler.ExponentialLR(optimizer, 0.8))

    compare(cluster, habit)


@pytest.mark.parametrize("kind", ["momentum", "Adagrad", "Adam"])
@pytest.mark.parametrize("way", ["to tables", "from tables", "between tables"])
def test_training_resumes_from_state_dicts(cluster, kind, way):
    def habit(prepare):
        first = Net() if way == "to tables" else prepare(Net())
        optimizer = KINDS[kind](first.parameters())
        states = through_a_file([train(first, optimizer), optimizer.state_dict()])
        second = Net() if way == "from tables" else prepare(Net())
        optimizer = KINDS[kind](second.parameters())
        train(second, optimizer, 1)
        optimizer.load_state_dict(states[1])
        optimizer.load_state_dict(optimizer.state_dict())
        second.load_state_dict(states[0])
        return train(second, optimizer)

    compare(cluster, habit)


@pytest.mark.parametrize(
    "rule",
    [sw.Adam(0.1), sw.RowwiseAdagrad(0.1, 0.1), sw.Ftrl(0.1, 0.01), sw.SGD(0.1, 0.5)],
    ids=repr,
)
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize(
    "wrap", [lambda it: optim.Adam(it.parameters()), Optimizer], ids=["plain", "ours"]
)
def test_a_tables_own_state_resumes_row_by_row(cluster, rule, dtype, wrap):
    def build(name):
        model = Embedding(
            cluster.sparse_table(name, 3, optimizer=rule, dtype=dtype, init=sw.Constant(1))
        )
        return model, wrap(model)

    def run(model, optimizer):
        for count in (3, 1, 2):
            optimizer.zero_grad()
            model(tensor([2**62 + 1, -7, 5][:count])).square().sum().backward()
            optimizer.step()
        return model.state_dict(), optimizer.state_dict()

    first, second = build("a"), build("b")
    for part, state in zip(second, through_a_file(run(*first)), strict=True):
        part.load_state_dict(state)
    # The count of roundings, which draws the next one, is no part of the state.
    slack = 0 if dtype == "float32" else 0.03
    assert_close(run(*second)[0], run(*first)[0], atol=slack, rtol=0)


def test_each_new_optimizer_starts_afresh(cluster):
    def habit(prepare):
        model = prepare(Net())
        states = [
            train(model, KINDS[it](model.parameters())) for it in ("Adam", "Adam", "SGD", "Adagrad")
        ]
        twin = copy.deepcopy(model)
        optimizer = KINDS["Adagrad"](twin.parameters())
        states.append(train(twin, optimizer))
        pair = copy.deepcopy((twin, optimizer))
        pair[1].load_state_dict(pair[1].state_dict())
        return (
            states,
            train(*pair),
            train(*copy.deepcopy((twin, optimizer))),
            train(twin, optimizer),
        )

    compare(cluster, habit)


def test_an_optimizer_from_before_the_conversion_goes_on(cluster):
    def habit(prepare):
        model = Net()
        optimizer = optim.Adam(model.parameters(), 0.1)
        train(model, optimizer)
        kept = model()
        return train(prepare(model), optimizer), kept.detach()

    compare(cluster, habit)


def test_two_optimizers_cannot_share_the_rows_state(cluster):
    model = convert(Net(), cluster)
    first, second = (optim.Adam(model.parameters()) for _ in range(2))
    train(model, first, 1)
    train(model, second, 1)
    for wrong in (lambda: train(model, first), first.state_dict):
        with pytest.raises(sw.InvalidInputError, match="another optimizer has stepped"):
            wrong()


@pytest.mark.parametrize("given", [False, True], ids=["adopted", "given"])
@pytest.mark.parametrize("kind", ["SGD", "Adam"])
@pytest.mark.parametrize("dense", ["local", "several", "served"])
def test_one_cycle_with_shardwells_optimizer(cluster, kind, given, dense):
    rule = sw.SGD(0.1, 0.9) if kind == "SGD" else sw.Adam(0.1)
    make = (
        (lambda it: optim.SGD(it, 0.1, 0.9)) if kind == "SGD" else (lambda it: optim.Adam(it, 0.1))
    )

    def habit(prepare):
        model = prepare(Net())
        optimizer = make(model.parameters())
        if isinstance(model.embedding, Embedding):
            several = [make(model.embedding.parameters()), make(model.out.parameters())]
            optimizer = Optimizer(
                model, {"local": optimizer, "several": several, "served": rule}[dense]
            )
        scheduler = lr_scheduler.OneCycleLR(optimizer, np.float32(0.3), total_steps=9)
        train(model, optimizer, 4, scheduler)
        state = [copy.deepcopy(it.state_dict()) for it in (model, optimizer)]
        train(model, optimizer, 1)
        for part, saved in zip((model, optimizer), state, strict=True):
            part.load_state_dict(saved)
        return train(model, optimizer, 4, scheduler)

    compare(cluster, habit, optimizer=rule if given else None)


@pytest.mark.parametrize("kind", ["SGD", "Adam"])
def test_one_cycle_with_a_plain_optimizer(cluster, kind):
    def habit(prepare):
        model = prepare(Net())
        optimizer = getattr(optim, kind)(model.parameters(), 0.1)
        return train(model, optimizer, 8, lr_scheduler.OneCycleLR(optimizer, 0.3, total_steps=9))

    compare(cluster, habit)


def test_a_schedule_scales_a_tables_own_rate(cluster):
    model = convert(
        nn.Embedding.from_pretrained(torch.zeros(1, 1), False), cluster, optimizer=sw.SGD(8)
    )
    optimizer = optim.RMSprop(model.parameters(), 0.01)
    for factor in (0, 0.5, 2):
        optimizer.param_groups[0]["lr"] = 0.01 * factor
        optimizer.zero_grad()
        model(tensor([0])).sum().backward()
        optimizer.step()
    assert model.weight.item() == pytest.approx(-20)
    with pytest.raises(sw.InvalidInputError, match="LBFGS"):
        optim.LBFGS(model.parameters()).step(lambda: model(tensor([0])).sum().backward())


@pytest.mark.parametrize("kind", ["momentum", "fused"])
@pytest.mark.parametrize("clips", [False, True])
def test_a_scaler_skips_and_unscales(cluster, kind, clips):
    def habit(prepare):
        model, scaler = prepare(Net()), torch.amp.GradScaler("cpu", growth_interval=2)
        optimizer = KINDS[kind](model.parameters())
        for step in range(6):
            optimizer.zero_grad()
            overflow = model.embedding(IDS).sum() * (math.inf if step == 2 else 0)
            scaler.scale(model() + overflow).backward()
            if clips:
                scaler.unscale_(optimizer)
                nn.utils.clip_grad_norm_(model.parameters(), 0.1)
            scaler.step(optimizer)
            scaler.update()
        return scaler.get_scale(), model.state_dict()

    compare(cluster, habit)


def test_closures_groups_and_unfreezing(cluster):
    def habit(prepare):
        model = prepare(Net()).requires_grad_(False)
        optimizer = optim.Adam(model.out.requires_grad_().parameters(), 0.1)
        states = [train(model, optimizer)]
        optimizer.add_param_group({"params": model.embedding.weight.requires_grad_(), "lr": 0.03})
        for _ in range(3):
            optimizer.step(closure=lambda: (model.zero_grad(), model().backward()))
        return states, model.state_dict()

    compare(cluster, habit)


def test_sparse_adam(cluster):
    def habit(prepare):
        model = prepare(Net(sparse=True))
        return train(model, optim.SparseAdam(model.embedding.parameters(), 0.1))

    compare(cluster, habit)


@pytest.mark.parametrize("kind", [optim.RMSprop, optim.NAdam])
def test_an_optimizer_that_the_servers_lack_steps_small_tables_whole(cluster, kind):
    def habit(prepare):
        model = prepare(Net())
        return train(model, kind(model.parameters(), 0.01))

    with pytest.warns(UserWarning, match="whole tables"):
        compare(cluster, habit)
    model = Net()
    model.embedding = Embedding(cluster.sparse_table("t", DIM))
    with pytest.raises(sw.InvalidInputError, match=r"optimizer=shardwell\.Adagrad"):
        train(model, kind(model.parameters()))


def test_two_modules_of_one_table_are_clipped_and_stepped_as_one(cluster):
    def habit(prepare):
        left = prepare(nn.Embedding(ROWS, DIM))
        both = nn.ModuleList([left, Embedding(left.table) if isinstance(left, Embedding) else left])
        optimizer = optim.Adam(both.parameters(), 0.1)
        (both[0](IDS) * both[1](IDS.flip(0))).sum().backward()
        norm = nn.utils.clip_grad_norm_(both.parameters(), 1)
        optimizer.step()
        return norm, left.state_dict()

    compare(cluster, habit)


def test_a_refused_step_and_a_refused_state_change_nothing(cluster):
    model = convert(Net(), cluster)
    optimizer = optim.Adam(model.parameters(), 0.1)
    before = train(model, optimizer), copy.deepcopy(optimizer.state_dict())
    (model() * math.nan).backward()
    with pytest.raises(sw.InvalidInputError, match="NaN"):
        optimizer.step()
    broken = copy.deepcopy(before[1])
    broken["state"][0]["exp_avg"] = torch.ones(ROWS, DIM + 1)
    with pytest.raises(sw.InvalidInputError, match="does not fit table"):
        optimizer.load_state_dict(broken)
    assert_close(
        (model.state_dict(), optimizer.state_dict()["state"]), (before[0], before[1]["state"])
    )


def test_the_state_in_the_optimizer_says_where_the_rows_state_is(cluster):
    def habit(prepare):
        model = prepare(Net())
        optimizer = optim.Adam(model.parameters(), 0.1)
        train(model, optimizer)
        model, optimizer = copy.deepcopy((model, optimizer))
        train(model, optimizer)
        if isinstance(model.embedding, Embedding):
            state = optimizer.state[model.embedding.weight]
            for wrong in (lambda: state["exp_avg"], state["step"].item, state["step"].zero_):
                with pytest.raises(sw.InvalidInputError, match=r"optimizer\.state_dict\(\)"):
                    wrong()
        average = optimizer.state_dict()["state"][0]["exp_avg"].clone()
        optimizer.state.clear()
        return average, train(model, optimizer)

    compare(cluster, habit)


@pytest.mark.in_memory
def test_a_first_step_that_finds_no_memory_names_the_optimizers_state():
    def step(model):
        model(IDS).sum().backward()
        optim.Adam(model.parameters()).step()

    with sw.local_cluster(max_memory="64MiB") as local, local.connect() as cluster:
        model = convert(nn.Embedding(70_000, 64), cluster)
        with pytest.raises(sw.MemoryFullError, match=r"optimizer's state.*optimizer=shardwell"):
            step(model)
        cluster.drop(model.table.name)
        step(convert(nn.Embedding(70_000, 64), cluster, optimizer=sw.Adagrad()))

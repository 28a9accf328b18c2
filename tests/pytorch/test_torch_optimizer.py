"""`Optimizer` in the usual training loops, against the same loops on `torch.nn`."""

import copy
import math

import pytest
import torch
from support import counter, stopped
from torch import nn, tensor
from torch.testing import assert_close

import shardwell as sw
from shardwell.torch import Embedding, Optimizer

ROWS, DIM = 10, 4


class Model(nn.Module):
    """Looks one table up twice."""

    def __init__(self, left, right, linear):
        super().__init__()
        self.left, self.right, self.linear = left, right, linear

    def forward(self, ids):
        return self.linear(self.left(ids[:, 0]) * self.right(ids[:, 1])).square().mean()


def plain(model, optimizer, batches, clip):
    for batch in batches:
        model.zero_grad()
        model(batch).backward()
        optimizer.step()


def accumulated(model, optimizer, batches, clip):
    for group in batches.split(20):
        optimizer.zero_grad()
        for batch in group:
            (model(batch) / 20).backward()
        optimizer.step()


def with_closure(model, optimizer, batches, clip):
    def closure(batch):
        optimizer.zero_grad()
        (loss := model(batch)).backward()
        return loss

    return [optimizer.step(lambda batch=batch: closure(batch)).item() for batch in batches]


def scheduled(model, optimizer, batches, clip):
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: step % 5 / 4)
    for batch in batches:
        plain(model, optimizer, [batch], clip)
        scheduler.step()
    return scheduler.get_last_lr()


def clipped(model, optimizer, batches, clip):
    norms = []
    for batch in batches:
        optimizer.zero_grad()
        model(batch).backward()
        norms.append(clip(0.2).item())
        optimizer.step()
    assert max(norms) > 0.2
    return norms


def scaled(model, optimizer, batches, clip, clipping=False):
    scaler, scales = torch.amp.GradScaler("cpu", growth_interval=3), []
    for step, batch in enumerate(batches):
        model.zero_grad()
        scaler.scale(model(batch) * (math.inf if step % 7 == 3 else 1)).backward()
        if clipping:
            scaler.unscale_(optimizer)
            clip(0.2)
        scaler.step(optimizer)
        scaler.update()
        scales.append(scaler.get_scale())
    return scales


def scaled_and_clipped(*arguments):
    return scaled(*arguments, clipping=True)


@pytest.mark.parametrize("kind", ["SGD", "Adagrad"])
@pytest.mark.parametrize(
    "loop", [plain, accumulated, with_closure, scheduled, clipped, scaled, scaled_and_clipped]
)
def test_a_loop_gives_what_it_gives_with_torch_nn(cluster, make, kind, loop):
    torch.manual_seed(0)
    batches, rows, linear = (
        torch.randint(ROWS, (40, 8, 2)),
        nn.Embedding(ROWS, DIM),
        nn.Linear(DIM, 1),
    )
    table, torch_kind = make(DIM, optimizer=getattr(sw, kind)(lr=0.1)), getattr(torch.optim, kind)
    table.assign(range(ROWS), rows.weight)

    ours = Model(
        Embedding(table), Embedding(cluster.sparse_table(table.name)), copy.deepcopy(linear)
    )
    optimizer = Optimizer(ours, dense=torch_kind(ours.parameters(), lr=0.03))
    seen = loop(ours, optimizer, batches, optimizer.clip_grad_norm_)

    theirs = Model(rows, rows, linear)
    oracle = torch_kind(
        [{"params": rows.weight, "lr": 0.1}, {"params": linear.parameters()}], lr=0.03
    )
    expected = loop(
        theirs, oracle, batches, lambda most: nn.utils.clip_grad_norm_(theirs.parameters(), most)
    )

    assert seen == (expected and pytest.approx(expected, rel=1e-3))
    assert_close(tensor(table.pull(range(ROWS))), rows.weight.detach(), atol=1e-5, rtol=1e-4)
    assert_close(ours.linear.weight, linear.weight, atol=1e-5, rtol=1e-4)


def test_two_backward_passes_make_one_update(make):
    model = Embedding(make())
    optimizer = Optimizer(model)
    for gradient in (1, 2):
        (model(tensor([7])) * gradient).sum().backward()
    assert len(model.table) == 0
    optimizer.step()
    optimizer.step()
    assert model.table.pull([7]) == pytest.approx(0.9)


def test_only_gradients_since_zero_grad_count(cluster):
    model = Embedding(counter(cluster))
    optimizer = Optimizer(model)
    model(tensor([1])).sum().backward()
    loss = model(tensor([2])).sum()
    model(tensor([3]))
    loss.backward(retain_graph=True)
    optimizer.zero_grad()
    loss.backward(retain_graph=True)
    loss.backward()
    optimizer.step()
    assert (len(model.table), model.table.pull([2])) == (1, -2)


def test_a_nan_in_the_rows_moves_nothing(make):
    model = nn.Sequential(Embedding(make()), nn.Linear(1, 1))
    optimizer, before = Optimizer(model, torch.optim.SGD(model.parameters())), model[1].bias.item()
    (model(tensor([7])) * math.nan).sum().backward()
    with pytest.raises(sw.InvalidInputError, match="id 7"):
        optimizer.step()
    assert (len(model[0].table), model[1].bias.item()) == (0, before)


def test_a_step_that_reached_no_server_can_be_tried_again():
    with sw.local_cluster() as local, local.connect(timeout=1) as cluster:
        model = Embedding(counter(cluster))
        optimizer = Optimizer(model)
        model(tensor([7])).sum().backward()
        with stopped(local.pids[0]):
            for call in (lambda: model(tensor([7])), optimizer.step):
                with pytest.raises(sw.UnavailableError):
                    call()
        optimizer.step()
        assert model.table.pull([7]) == -1


def test_a_scaled_step_that_is_tried_again_is_unscaled_once():
    with sw.local_cluster() as local, local.connect(timeout=1) as cluster:
        model = Embedding(counter(cluster))
        optimizer, scaler = Optimizer(model), torch.amp.GradScaler("cpu")
        for expected in (-1, -2):
            scaler.scale(model(tensor([7])).sum()).backward()
            with stopped(local.pids[0]):
                for call in (lambda: model(tensor([7])), lambda: scaler.step(optimizer)):
                    with pytest.raises(sw.UnavailableError):
                        call()
            scaler.step(optimizer)
            scaler.update()
            assert model.table.pull([7]) == expected


def test_a_step_that_failed_in_its_dense_part_is_not_sent_twice(single):
    model = nn.Sequential(nn.Linear(1, 1, bias=False), Embedding(counter(single)))
    optimizer, start = Optimizer(model, sw.SGD(lr=1)), model[0].weight.item()
    model[0](tensor([1.0])).backward()

    def fail():
        del optimizer._served.pull
        raise sw.UnavailableError("the pull failed")

    optimizer._served.pull = fail
    with pytest.raises(sw.UnavailableError):
        optimizer.step()
    optimizer.step()
    assert model[0].weight.item() == pytest.approx(start - 1)


def test_a_step_that_reached_one_of_two_clusters_is_not_sent_there_again(single):
    with sw.local_cluster() as local, local.connect(timeout=1) as other:
        model = nn.ModuleList(
            [Embedding(counter(single)), Embedding(counter(other)), nn.Linear(1, 1)]
        )
        optimizer, start = Optimizer(model, sw.SGD(lr=1)), model[2].bias.item()
        (model[0](tensor([7])) + model[1](tensor([7])) + model[2].bias).sum().backward()
        with stopped(local.pids[0]):
            for call in (lambda: model[1](tensor([7])), optimizer.step):
                with pytest.raises(sw.UnavailableError):
                    call()
        optimizer.step()
        assert [*(it.table.pull([7]) for it in model[:2]), model[2].bias.item()] == [
            -1,
            -1,
            pytest.approx(start - 1),
        ]


def test_hooks_fire_and_the_dense_optimizer_can_load_by_itself(single):
    model, seen = nn.Sequential(Embedding(counter(single)), nn.Linear(1, 1)), []
    dense = torch.optim.SGD(model.parameters())
    optimizer = Optimizer(model, dense)
    dense.load_state_dict(dense.state_dict())
    assert optimizer.param_groups[1] is dense.param_groups[0]
    optimizer.register_state_dict_pre_hook(lambda _: seen.append("saving"))
    optimizer.register_state_dict_post_hook(lambda _, state: {"wrapped": state})
    optimizer.register_load_state_dict_pre_hook(lambda _, state: state["wrapped"])
    optimizer.register_load_state_dict_post_hook(lambda _: seen.append("loaded"))
    optimizer.load_state_dict(optimizer.state_dict())
    assert seen == ["saving", "loaded"]
    with pytest.raises(sw.InvalidInputError, match="LBFGS"):
        Optimizer(model, torch.optim.LBFGS(model.parameters()))


def test_the_state_carries_rates_to_a_new_optimizer(cluster):
    model = nn.Sequential(Embedding(counter(cluster)), nn.Linear(1, 1))
    first, second = (Optimizer(model, torch.optim.Adam(model.parameters())) for _ in range(2))
    model(tensor([1])).sum().backward()
    first.step()
    model(tensor([1])).sum().backward()
    first.param_groups[0]["lr"], first.param_groups[1]["lr"] = 0.5, 0.25
    second.load_state_dict(copy.deepcopy(first.state_dict()))
    second.add_param_group({"params": [torch.ones(1, requires_grad=True)]})
    assert [group["lr"] for group in second.param_groups] == [0.5, 0.25, 1e-3]
    assert second.state_dict()["dense"]["state"][0]["step"] == 1
    second.zero_grad()
    model[0](tensor([2])).sum().backward()
    second.step()
    assert model[0].table.pull([2]) == -0.5
    with pytest.raises(sw.InvalidInputError, match="dense"):
        Optimizer(model[0]).load_state_dict(first.state_dict())


def test_nothing_is_silently_left_untrained(make):
    model = nn.Sequential(Embedding(make()), nn.Linear(1, 1))
    with pytest.raises(sw.InvalidInputError, match=r"1\.weight, 1\.bias"):
        Optimizer(model)
    with pytest.raises(sw.InvalidInputError, match=r"train 1\.bias"):
        Optimizer(model, torch.optim.SGD([model[1].weight]))
    with pytest.raises(sw.InvalidInputError, match="model itself"):
        Optimizer(model.parameters())
    model[0] = Embedding(make(optimizer=None))
    with pytest.raises(sw.InvalidInputError, match="freeze=True"):
        Optimizer(model, torch.optim.SGD(model[1].parameters()))
    model[0].freeze = True
    assert len(Optimizer(model, torch.optim.SGD(model.parameters())).param_groups) == 1

"""`EmbeddingBagCollection`, and the plans that every module's call goes through."""

import copy
import gc
import pickle
import sys
import weakref

import numpy as np
import pytest
import torch
from support import counter, usage
from torch import nn, tensor
from torch.testing import assert_close

import shardwell as sw
from shardwell.torch import (
    Embedding,
    EmbeddingBag,
    EmbeddingBagCollection,
    EmbeddingCollection,
    Optimizer,
    convert,
    prefetch,
)

ROWS = 40


class Oracle(nn.Module):
    """Bags of `torch.nn`, called in FBGEMM's layout. The last shares the first one's weight."""

    def __init__(self, dims=(3, 16, 70, 1), modes=("sum", "mean", "sum", "mean"), padding=None):
        super().__init__()
        torch.manual_seed(0)
        pairs = [*zip(dims, modes, strict=True), (dims[0], modes[1])]
        self.bags = nn.ModuleList(
            nn.EmbeddingBag(ROWS, dim, mode=mode, padding_idx=padding) for dim, mode in pairs
        )
        self.bags[-1].weight = self.bags[0].weight

    def forward(self, values, offsets, weights=None):
        batch, outputs = (len(offsets) - 1) // len(self.bags), []
        for at, bag in enumerate(self.bags):
            own = offsets[at * batch : (at + 1) * batch + 1]
            part = slice(own[0], own[-1])
            factors = None if weights is None else weights[part]
            outputs.append(bag(values[part], own[:-1] - own[0], factors))
        return torch.cat(outputs, 1)

    def converted(self, cluster, **options):
        bags = convert(copy.deepcopy(self.bags), cluster, **options)
        return EmbeddingBagCollection({f"f.{at}": bag for at, bag in enumerate(bags)})


def draw(seed, features=5, batch=7, sizes=(0, 4)):
    random = torch.Generator().manual_seed(seed)
    lengths = torch.randint(*sizes, (features * batch,), generator=random)
    offsets = torch.cat([torch.zeros(1, dtype=torch.int64), lengths.cumsum(0)])
    return torch.randint(ROWS, (int(offsets[-1]),), generator=random), offsets


def assert_trains_alike(ours, theirs, batches, habit=lambda model, step: None):
    optimizers = [torch.optim.SGD(it.parameters(), lr=0.1) for it in (ours, theirs)]
    for step, batch in enumerate(batches):
        outputs = []
        for model, optimizer in zip((ours, theirs), optimizers, strict=True):
            optimizer.zero_grad()
            outputs.append(model(*batch))
            outputs[-1].sin().sum().backward()
            habit(model, step)
            optimizer.step()
        assert_close(*outputs, atol=1e-4, rtol=1e-4)
    for mine, its in zip(ours.parameters(), theirs.parameters(), strict=True):
        assert_close(mine.detach().clone(), its.detach(), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("sizes", [(0, 4), (1, 2), (3, 4), (0, 1)])
@pytest.mark.parametrize("padding", [None, 3])
def test_it_trains_as_pytorchs_bags_do(cluster, sizes, padding):
    theirs = Oracle(padding=padding)
    batches = [draw(seed, sizes=sizes) for seed in range(5)]
    assert_trains_alike(theirs.converted(cluster), theirs, batches)


def test_so_it_does_on_batches_that_all_cores_share(cluster):
    theirs = Oracle(dims=(128, 64, 300, 24))
    ours = theirs.converted(cluster)
    for batch in draw(0, batch=9000, sizes=(1, 2)), draw(1, batch=700, sizes=(0, 30)):
        outputs = [model(*batch) for model in (ours, theirs)]
        assert_close(*outputs)
        gradient = torch.randint(-2, 3, outputs[0].shape).float()
        torch.autograd.backward(outputs, [gradient] * 2)
    for mine, its in zip(ours.parameters(), theirs.parameters(), strict=True):
        assert_close(mine.grad.to_dense().clone(), its.grad, atol=1e-3, rtol=1e-4)


def test_and_on_one_large_lookup(single):
    theirs = nn.Embedding(5000, 40, padding_idx=0)
    ours, ids = convert(copy.deepcopy(theirs), single), torch.randint(5000, (300, 200))
    gradient = torch.randint(-9, 9, (300, 200, 40)).float()
    torch.autograd.backward([ours(ids), theirs(ids)], [gradient] * 2)
    assert torch.equal(ours.weight.grad.to_dense(), theirs.weight.grad)


@pytest.mark.parametrize("is_learned", [False, True])
def test_each_id_can_have_a_weight(cluster, is_learned):
    theirs = Oracle(modes=["sum"] * 4)
    ours, (values, offsets) = theirs.converted(cluster), draw(0)
    weights = torch.rand(len(values), requires_grad=is_learned)
    assert_trains_alike(ours, theirs, [(values, offsets, weights)] * 3)
    if is_learned:
        grads = [
            torch.autograd.grad(it(values, offsets, weights).sum(), weights)
            for it in (ours, theirs)
        ]
        assert_close(*grads)


def test_max_pooling_and_other_types_of_input(cluster):
    theirs = Oracle(modes=("max", "sum", "mean", "max"))
    assert_trains_alike(theirs.converted(cluster), theirs, [draw(0), draw(1)])
    theirs = Oracle()
    ours, (values, offsets) = theirs.converted(cluster), draw(0)
    strided = values.repeat_interleave(2)[::2]
    for given in (
        [values.int(), offsets.int()],
        [strided, offsets.numpy()],
        [values.tolist(), offsets.tolist()],
    ):
        assert_close(ours(*given), theirs(values, offsets))
    assert ours(values[:0], offsets[:1]).shape == (0, 93)
    assert ours.double()(values, offsets).dtype is torch.float64


def freeze_then_thaw(model, step):
    list(model.parameters())[1].requires_grad_(step != 1)


def accumulate(model, step):
    for seed in range(40 if step == 2 else 1):
        (model(*draw(seed)).sum() / 40).backward()


def hold_and_accumulate(model, step):
    held = next(model.parameters()).grad
    model(*draw(9)).sum().backward()
    held.mul_(0.5)


def hook_after_the_forward_pass(model, step):
    output = model(*draw(9))
    handle = next(model.parameters()).register_hook(lambda gradient: gradient * 3)
    output.sum().backward()
    handle.remove()


def name_one_weight(model, step):
    weights = list(model.parameters())
    model(*draw(9)).sum().backward(inputs=[weights[2]])
    [gradient] = torch.autograd.grad(model(*draw(8)).sum(), [weights[1]])
    weights[1].grad.mul_(gradient.norm().clamp(max=2))


def clip(model, step):
    if step % 2:
        nn.utils.clip_grad_norm_(model.parameters(), 0.5)


def discard_one(model, step):
    if step == 3:
        list(model.parameters())[1].grad = None


def evaluate(model, step):
    with torch.inference_mode():
        model.eval()(*draw(9))
    model.train()


@pytest.mark.parametrize(
    "habit",
    [
        freeze_then_thaw,
        accumulate,
        hold_and_accumulate,
        hook_after_the_forward_pass,
        name_one_weight,
        clip,
        discard_one,
        evaluate,
    ],
)
def test_a_habit_between_the_backward_pass_and_the_step(single, habit):
    theirs = Oracle()
    assert_trains_alike(theirs.converted(single), theirs, map(draw, range(5)), habit)


def test_a_weight_that_the_loss_does_not_use_is_named_as_pytorch_names_it(single):
    model = EmbeddingCollection({name: Embedding(counter(single, name)) for name in "ab"})
    weights = list(model.parameters())

    def loss():
        return model({"a": tensor([1]), "b": tensor([2])})["a"].sum()

    with pytest.raises(RuntimeError, match="not have been used"):
        torch.autograd.grad(loss(), weights)
    used, unused = torch.autograd.grad(loss(), weights, allow_unused=True)
    assert (used.ids.tolist(), unused) == ([1], None)
    assert [weight.grad for weight in weights] == [None, None]


def test_features_keep_their_own_optimizers_and_a_shared_table_steps_once(cluster):
    shared = cluster.sparse_table(
        "shared", 1, optimizer=sw.Adagrad(lr=1), init=sw.Constant(0), track_scores=True
    )
    bags = {"a": EmbeddingBag(shared, "sum"), "b": EmbeddingBag(counter(cluster, dim=2), "sum")}
    model = EmbeddingBagCollection({**bags, "c": EmbeddingBag(shared, "sum")})
    optimizer = Optimizer(model)
    for _ in range(2):
        model(tensor([7, 7, 7]), tensor([0, 1, 2, 3])).sum().backward()
        optimizer.step()
    assert shared.pull([7]).item() == pytest.approx(-1 - 0.5**0.5)
    assert model["b"].table.pull([7]).tolist() == [[-2, -2]]
    assert [shared.shrink(min_score=it) for it in (0.39, 0.41)] == [0, 1]


@pytest.mark.parametrize("is_plain", [False, True])
def test_a_step_follows_every_change_to_its_optimizer(single, is_plain):
    model = EmbeddingBagCollection({"a": EmbeddingBag(counter(single), "sum")})
    optimizer = torch.optim.SGD(model.parameters(), lr=1) if is_plain else Optimizer(model)

    def moved():
        before = model["a"].table.pull([7]).item()
        optimizer.zero_grad()
        model(tensor([7]), tensor([0, 1])).sum().backward()
        optimizer.step()
        return before - model["a"].table.pull([7]).item()

    assert [moved(), moved()] == [1, 1]
    saved = copy.deepcopy(optimizer.state_dict())
    optimizer.param_groups[0]["lr"] = 2
    assert [moved(), moved()] == [2, 2]
    rate = optimizer.param_groups[0]["lr"] = tensor(4.0)
    assert [moved(), rate.mul_(2).item(), moved()] == [4, 8, 8]
    optimizer.load_state_dict(saved)
    assert [moved(), moved()] == [1, 1]


def test_a_call_follows_every_change_to_its_members(single):
    first, second = (single.sparse_table(name, 1, init=sw.Constant(1)) for name in "ab")
    model = EmbeddingBagCollection({"a": EmbeddingBag(first, "sum")})

    def output():
        return model(tensor([7, 8]), tensor([0, 2])).item()

    assert [output(), output()] == [2, 2]
    model["a"].padding_idx = 7
    assert output() == 1
    handle = model["a"].register_forward_hook(lambda *given: given[-1] * 5)
    assert output() == 5
    handle.remove()
    assert [output(), model.eval() and output()] == [1, 0]
    second.assign([7, 8], [[2], [4]])
    model.embedding_bags["a"] = EmbeddingBag(second, "sum")
    assert output() == 6
    model["a"].mode = "mean"
    assert output() == 3


@pytest.mark.parametrize("kind", ["packed", "dict", "prefetched"])
def test_the_python_of_a_step_does_not_grow_with_its_tables(single, kind):
    def events(count):
        bags = {
            str(at): EmbeddingBag(counter(single, f"{count}/{at}"), "sum") for at in range(count)
        }
        model = (EmbeddingCollection if kind == "dict" else EmbeddingBagCollection)(bags)
        batch = torch.arange(count), torch.arange(count + 1)
        given = (dict.fromkeys(bags, batch[0][None]),) if kind == "dict" else batch
        batches = (
            prefetch([given] * 9, {model: lambda it: it})
            if kind == "prefetched"
            else iter([given] * 9)
        )
        optimizer, seen = Optimizer(model), []

        def trace(frame, event, _):
            seen.append(event)
            return trace

        for is_traced in False, False, True:
            gc.collect()
            sys.settrace(trace if is_traced else None)
            optimizer.zero_grad()
            output = model(*next(batches))
            (torch.cat(list(output.values())) if kind == "dict" else output).sum().backward()
            optimizer.step()
            sys.settrace(None)
        return len(seen)

    assert 0 < events(3) == events(30)


@pytest.mark.parametrize(
    ("values", "offsets", "weights", "message"),
    [
        ([1, 2], [0, 1], None, r"2 \* batch \+ 1 offsets"),
        ([1, 2], [], None, "offsets"),
        ([1, 2], [1, 1, 2], None, "rise from 0"),
        ([1, 2], [0, 1, 3], None, "rise from 0"),
        ([1, 2, 3], [0, 1, 2], None, "rise from 0"),
        ([1, 2], [0, 3, 2], None, "rise from 0"),
        ([1, 2], [0, -(2**63), 2**63 - 1, 1, 2], None, "rise from 0"),
        ([1, 2], [0, 2, 1, 2, 2], None, "rise from 0"),
        ([[1, 2]], [0, 1, 2], None, "one axis"),
        ([1.0, 2.0], [0, 1, 2], None, "integer"),
        ([1, 2], [0, 1, 2], [1.0], "weights must have"),
        ([1, 2], [0, 1, 2], [1.0, 1.0], "mode 'sum'"),
        ([1, 2], None, None, "without offsets"),
    ],
)
def test_bad_input_is_named(make, values, offsets, weights, message):
    model = EmbeddingBagCollection({"a": EmbeddingBag(make(), "sum"), "b": EmbeddingBag(make())})
    with pytest.raises(sw.InvalidInputError, match=message):
        model(*(None if it is None else tensor(it) for it in (values, offsets, weights)))


def test_so_is_a_bad_collection_and_a_bad_gradient(make):
    for modules in {}, {"a": Embedding(make())}, [EmbeddingBag(make())]:
        with pytest.raises(sw.InvalidInputError, match=r"[Bb]ag"):
            EmbeddingBagCollection(modules)
    model = EmbeddingBagCollection({name: EmbeddingBag(make()) for name in "ab"})
    with pytest.raises(sw.InvalidInputError, match="use EmbeddingCollection"):
        model({"a": tensor([1])})
    model(tensor([1, 2]), tensor([0, 1, 2])).backward(tensor([[1, np.nan]]))
    with pytest.raises(sw.InvalidInputError, match="id 2"):
        Optimizer(model).step()
    assert len(model["a"].table) == 0


def test_admission_counts_every_occurrence(cluster):
    table = cluster.sparse_table("t", 1, optimizer=sw.SGD(), admit_after=3)
    model = EmbeddingBagCollection({name: EmbeddingBag(table) for name in "ab"})
    optimizer = Optimizer(model)
    model(tensor([1, 1, 2, 1, 2]), tensor([0, 3, 5])).sum().backward()
    optimizer.step()
    assert (table.contains([1, 2]).tolist(), usage(cluster, table)["waiting"]) == ([True, False], 1)


def test_it_is_copied_compiled_and_collected_like_any_module(single):
    theirs = Oracle()
    ours, batch = theirs.converted(single), draw(0)
    compiled = torch.compile(ours, fullgraph=True, backend="aot_eager")
    assert_trains_alike(compiled, theirs, [batch] * 2)
    assert_trains_alike(ours, theirs, [batch] * 2)
    for twin in copy.deepcopy(ours), pickle.loads(pickle.dumps(ours)):
        assert twin.keys() == ours.keys()
        assert_trains_alike(twin, copy.deepcopy(theirs), [batch])
    gc.disable()
    try:
        model = theirs.converted(single)
        optimizer = torch.optim.SGD(model.parameters(), lr=1)
        model(*batch).sum().backward()
        model["f.0"](batch[0][None]).sum().backward()
        optimizer.step()
        binding = weakref.ref(model["f.0"].weight._binding)
        del model, optimizer
        assert binding() is None
    finally:
        gc.enable()

"""The modules, against `torch.nn`'s."""

import pytest
import torch
from proxy import Proxy
from support import counter
from torch import nn, tensor
from torch.testing import assert_close
from torch.utils.data import DataLoader

import shardwell as sw
from shardwell.torch import (
    Embedding,
    EmbeddingBag,
    EmbeddingCollection,
    Optimizer,
    _lookup,
    prefetch,
)

ROWS = 20


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


@pytest.fixture(params=["own kernels", "as on a GPU"])
def kernels(request, monkeypatch):
    if request.param == "as on a GPU":
        monkeypatch.setattr(_lookup, "has_kernel", lambda _: False)


def train_both(table, ours, theirs, inputs):
    table.assign(range(ROWS), theirs.weight)
    optimizers = [Optimizer(ours), torch.optim.Adagrad(theirs.parameters(), lr=0.1)]
    for _ in range(30):
        arguments = inputs()
        outputs = [ours(*arguments), theirs(*arguments)]
        assert_close(*outputs, atol=1e-4, rtol=1e-4)
        target = torch.randn_like(outputs[0])
        for output, optimizer in zip(outputs, optimizers, strict=True):
            optimizer.zero_grad()
            (output - target).square().sum().backward()
            optimizer.step()
    assert_close(tensor(table.pull(range(ROWS))), theirs.weight.detach(), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(("dim", "padding"), [(16, None), (5, 3)])
def test_embedding(make, kernels, dim, padding):
    table, theirs = make(dim), nn.Embedding(ROWS, dim, padding_idx=padding)
    train_both(table, Embedding(table, padding), theirs, lambda: [torch.randint(ROWS, (4, 6)).T])


@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
@pytest.mark.parametrize("form", ["matrix", "offsets", "last offset"])
@pytest.mark.parametrize(("dim", "padding"), [(16, None), (11, 3)])
def test_embedding_bag(make, kernels, mode, form, dim, padding):
    options = {"mode": mode, "padding_idx": padding, "include_last_offset": form == "last offset"}

    def inputs():
        ids = torch.randint(ROWS, (6, 3) if form == "matrix" else (18,))
        starts = [0, *sorted(torch.randint(18, (7,)).tolist())]
        offsets = {"offsets": tensor(starts), "last offset": tensor([*starts, 18])}.get(form)
        return ids, offsets, torch.rand(ids.shape) if mode == "sum" else None

    table = make(dim)
    train_both(table, EmbeddingBag(table, **options), nn.EmbeddingBag(ROWS, dim, **options), inputs)


def test_an_empty_bag_gives_zeros(make):
    table = make()
    table.assign([1, 2], [[2], [4]])
    bag = EmbeddingBag(table, mode="mean")
    assert bag(tensor([1, 2]), tensor([0, 0, 2])).flatten().tolist() == [0, 3, 0]


def test_per_sample_weights_can_be_learned(make):
    table, weights = make(), tensor([1.0, 10.0], requires_grad=True)
    table.assign([1, 2], [[2], [4]])
    output = EmbeddingBag(table, "sum")(tensor([1, 2]), tensor([0]), weights)
    output.backward()
    assert (output.item(), weights.grad.tolist()) == (42, [2, 4])


def test_batches_without_ids_train(make, kernels):
    table, none = make(4), tensor([], dtype=torch.int64)
    model = EmbeddingCollection({"a": Embedding(table, -1), "b": EmbeddingBag(table)})
    optimizer = Optimizer(model)
    for ids in (none, tensor([-1])):
        outputs = model({"a": ids, "b": (none, tensor([0, 0]))})
        assert [it.tolist() for it in outputs.values()] == [[[0] * 4] * len(ids), [[0] * 4] * 2]
        sum(it.sum() for it in outputs.values()).backward()
        assert optimizer.clip_grad_norm_(1, norm_type=float("inf")) == 0
        optimizer.step()
    assert len(table) == 0


def test_what_an_unseen_id_reads_as(make):
    table, ids = make(), tensor([5])
    assert Embedding(table)(ids) == 1
    assert Embedding(table).eval()(ids) == 0
    assert Embedding(table, missing="init").eval()(ids) == 1
    assert Embedding(table, missing="zeros")(ids) == 0
    with pytest.raises(sw.NotFoundError, match="id 5"):
        Embedding(table, missing="error")(ids)
    assert len(table) == 0


def test_grad_mode_and_freeze_decide_on_gradients(make):
    table, ids = make(), tensor([5])
    assert Embedding(table).eval()(ids).requires_grad
    assert not Embedding(table, freeze=True)(ids).requires_grad
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            assert not Embedding(table)(ids).requires_grad


def test_inputs_and_outputs_may_be_changed_in_place(make):
    table, ids, offsets = make(optimizer=sw.SGD(lr=1)), tensor([1, 2]), tensor([0, 1, 2])
    bag, weights = EmbeddingBag(table, "sum", include_last_offset=True), tensor([1.0, 2.0])
    output = bag(ids, offsets, weights).mul_(2)
    for changed in (ids, offsets, weights):
        changed.zero_()
    output.sum().backward()
    Optimizer(bag).step()
    assert table.pull([0, 1, 2]).ravel().tolist() == [1, -1, -3]


def test_only_a_collections_used_and_unfrozen_members_learn(cluster, kernels):
    tables = {name: counter(cluster, name) for name in ("used", "later", "unused", "frozen")}
    model = EmbeddingCollection(
        {n: Embedding(it, freeze=n == "frozen") for n, it in tables.items()}
    )
    optimizer, outputs = Optimizer(model), model(dict.fromkeys(tables, tensor([1, 1])))
    assert [it.requires_grad for it in outputs.values()] == [True, True, True, False]
    (outputs["used"].mul_(3) + outputs["frozen"]).sum().backward()
    outputs["later"].sum().backward()
    optimizer.step()
    assert [(len(it), it.pull(1).item()) for it in tables.values()] == [
        (1, -6),
        (1, -2),
        (0, 0),
        (0, 0),
    ]


def test_a_collection_takes_one_round_trip_each_way(serve):
    with Proxy(serve().address) as proxy, sw.connect(proxy.address) as cluster:
        users, items = counter(cluster, "users", 2), counter(cluster, "items")
        members = {
            "type": Embedding(users),
            "a.b": EmbeddingBag(items, "sum"),
            "c": Embedding(items),
        }
        model = EmbeddingCollection(members)
        optimizer = Optimizer(model)
        proxy.sent.clear()
        bags = {"ids": tensor([1, 1, 2]), "offsets": tensor([0, 2])}
        outputs = model({"a.b": bags, "type": tensor([1]), "c": tensor([2])})
        sum(output.sum() for output in outputs.values()).backward()
        optimizer.step()
        assert (proxy.requests, list(outputs)) == (2, ["a.b", "type", "c"])
        assert (users.pull(1).tolist(), items.pull([1, 2]).tolist()) == ([-1, -1], [[-2], [-2]])


@pytest.mark.parametrize(
    ("call", "named"),
    [
        (lambda t: Embedding("name"), "table"),
        (lambda t: Embedding(t, missing="skip"), "missing"),
        (lambda t: Embedding(t)(tensor([1.5])), "integers"),
        (lambda t: EmbeddingBag(t, "median"), "mode"),
        (lambda t: EmbeddingBag(t)(tensor([1])), "offsets"),
        (lambda t: EmbeddingBag(t)(tensor([[1]]), tensor([0])), "offsets"),
        (lambda t: EmbeddingBag(t)(tensor([1, 2]), tensor([1])), "offsets"),
        (lambda t: EmbeddingBag(t)(tensor([1, 2]), tensor([0, 3])), "offsets"),
        (lambda t: EmbeddingBag(t)(tensor([1, 2]), tensor([0, 2, 1])), "offsets"),
        (lambda t: EmbeddingBag(t)(tensor([[1]]), None, torch.ones(1, 1)), "mode 'sum'"),
        (lambda t: EmbeddingBag(t, "sum")(tensor([[1]]), None, torch.ones(2)), "shape"),
        (lambda t: EmbeddingCollection({"a": nn.Identity()}), "'a'"),
        (lambda t: EmbeddingCollection({"a": Embedding(t)})({"b": tensor([1])}), "'b'"),
    ],
)
def test_bad_arguments_are_named(make, call, named):
    with pytest.raises(sw.InvalidInputError, match=named):
        call(make())


def test_a_compiled_model_trains(make):
    table = make()
    model = torch.compile(nn.Sequential(Embedding(table), nn.ReLU()), backend="aot_eager")
    model(tensor([7, 7])).sum().backward()
    Optimizer(model).step()
    assert table.pull(7) == pytest.approx(0.9)


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_loader_workers_can_pull(method):
    with sw.connect() as cluster:
        table, ids = counter(cluster), torch.arange(40)
        table.assign(ids, ids[:, None])
        loader = DataLoader(
            range(40), 4, num_workers=2, collate_fn=table.pull, multiprocessing_context=method
        )
        for step, rows in enumerate(loader):
            assert rows.ravel().tolist() == list(range(4 * step, 4 * step + 4))
            table.push([-1], [[1]])
        assert table.pull(-1) == -10


def test_ragged_lists_and_a_batch_that_is_no_dict_get_their_remedies(make):
    bag = EmbeddingBag(make())
    for call in (lambda: bag([[1, 2], [3]]), lambda: sw.hash_ids([["a", "b"], ["c"]])):
        with pytest.raises(sw.InvalidInputError, match="their offsets"):
            call()
    model, batch = EmbeddingCollection({"tags": bag}), ({"tags": tensor([[1]])}, 0)
    for call in (lambda: model(batch), lambda: next(prefetch([batch], {model: lambda it: it}))):
        with pytest.raises(
            sw.InvalidInputError, match=r"a dict with keys among \['tags'\], not a tuple"
        ):
            call()

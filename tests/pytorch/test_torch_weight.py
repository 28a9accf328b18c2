"""`weight` and `weight.grad` under what PyTorch code does to a parameter."""

import pytest
import torch
from habits import DIM, IDS, ROWS, Net, compare, train
from torch import nn, tensor
from torch.nn import functional
from torch.nn.utils import parametrize, prune

import shardwell as sw
from shardwell.torch import Embedding, convert


@pytest.fixture
def cluster(hub):
    with hub.connect() as cluster:
        yield cluster
        for name in cluster.tables():
            cluster.drop(name)


def set_data(weight):
    weight.data = torch.ones(ROWS, DIM)


def set_item(weight, index, value):
    weight.data[index] = value


READS = {
    "sizes": lambda w: [*w.shape, w.numel(), torch.numel(w), len(w), w.size(1), w.dim(), w.nbytes],
    "clone": lambda w: w.detach().clone(),
    "numpy": lambda w: w.detach().cpu().numpy().copy(),
    "list": lambda w: w.tolist(),
    "norm": lambda w: w.norm(dim=1),
    "rows": lambda w: [it.clone() for it in (w[2], w[-1], w[1:5:2], w[IDS], w[[3, 3]], w[2, 1:])],
    "pairs": lambda w: w[tensor([1, 2]), tensor([0, 3])],
    "mask": lambda w: w[torch.arange(ROWS) > 2],
    "select": lambda w: torch.index_select(w, 0, tensor([5, 0, 5])),
    "scores": lambda w: torch.ones(2, DIM) @ w.T,
    "iteration": lambda w: torch.stack(list(w)),
    "likes": lambda w: [torch.zeros_like(w), torch.ones_like(w.data), w.new_zeros(2)],
    "cast": lambda w: w.double(),
    "vector": lambda w: nn.utils.parameters_to_vector([w]),
    "functional": lambda w: functional.embedding_bag(IDS, w, mode="max", padding_idx=-1),
}
WRITES = {
    "xavier": nn.init.xavier_uniform_,
    "normal": lambda w: nn.init.normal_(w, std=0.1),
    "orthogonal": nn.init.orthogonal_,
    "data": lambda w: w.data.uniform_(-1, 1),
    "a row": lambda w: w.data[2].zero_(),
    "a view's data": lambda w: w[2].data.fill_(3),
    "a column": lambda w: w.data.T[1].mul_(2),
    "copy": lambda w: w.copy_(torch.eye(ROWS, DIM)),
    "out": lambda w: torch.add(torch.ones(ROWS, DIM), 1, out=w.data),
    "foreach": lambda w: torch._foreach_mul_([w], 0.5),
    "set data": set_data,
    "set rows": lambda w: set_item(w, [1, 4], torch.ones(2, DIM)),
    "set a slice": lambda w: set_item(w, slice(2, None), 7.0),
    "chained": lambda w: w.data.mul_(2).add_(1).clamp_(-1, 2),
}


@pytest.mark.parametrize("name", READS)
def test_reading(cluster, name):
    compare(cluster, lambda prepare: READS[name](prepare(Net()).embedding.weight))


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("name", WRITES)
def test_writing(cluster, name, mode):
    def habit(prepare):
        model = prepare(Net())
        with mode():
            WRITES[name](model.embedding.weight)
        return model.state_dict()

    compare(cluster, habit)


def test_a_view_follows_training(cluster):
    def habit(prepare):
        model = prepare(Net())
        row, whole = model.embedding.weight.detach()[1], model.embedding.weight.data
        train(model, torch.optim.SGD(model.parameters(), 0.1))
        return row + 0, whole + 0

    compare(cluster, habit)


def test_data_that_was_swapped_out_keeps_its_rows(cluster):
    def habit(prepare):
        model, other = prepare(Net()), prepare(Net()).embedding.weight
        weight, seen = model.embedding.weight, []
        backup, row, state = weight.data, weight.data[1], model.state_dict()
        weight.data = torch.ones(ROWS, DIM)
        seen += [model(), backup + 0, row + 0, state["embedding.weight"].clone()]
        weight.data = backup
        seen.append(train(model, torch.optim.SGD(model.parameters(), 0.1)))
        seen.append(backup + 0)
        weight.data, other.data = other.data, weight.data
        return seen, weight + 0, other + 0

    compare(cluster, habit)


@pytest.mark.parametrize("size", [ROWS - 2, ROWS + 2])
def test_other_data_resizes_the_table(cluster, size):
    def habit(prepare):
        model = prepare(Net())
        weight = model.embedding.weight
        weight.data = torch.cat([weight.data, torch.randn(2, DIM)])[:size]
        (torch.ones(DIM) @ weight.T).square().sum().backward()
        torch.optim.SGD(model.parameters(), 0.1).step()
        return list(weight.shape), model.state_dict()

    compare(cluster, habit)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_narrow_dtype_rounds_the_rows_for_good(cluster, dtype):
    compare(cluster, lambda prepare: prepare(Net()).to(dtype).float().state_dict())
    named = convert(Net(), cluster, name="others may read this")
    before = named.embedding.table.pull(IDS)
    assert (named.to(dtype).float().embedding.table.pull(IDS) == before).all()


def adversarial(weight):
    weight.data.add_(0.1 * weight.grad / weight.grad.norm())


def replace_grad(weight):
    weight.grad = weight.grad * torch.arange(ROWS)[:, None]


def halve_grad(weight):
    weight.grad = weight.grad / 2


GRADIENTS = {
    "norms": lambda w: [w.grad.norm(), w.grad.data.norm(1), (w.grad**2).sum(), w.grad.abs().max()],
    "statistics": lambda w: [
        w.grad.mean(),
        w.grad.std(),
        w.grad.min(),
        w.grad.sum(0),
        *w.grad.shape,
    ],
    "finite": lambda w: [w.grad.isfinite().all(), torch.isnan(w.grad).any()],
    "dense": lambda w: [w.grad[1] + 0, w.grad.clone() + 0, w.grad + 1, w.grad.flatten() + 0],
    "clip by value": lambda w: nn.utils.clip_grad_value_([w], 0.01),
    "clip by norm": lambda w: nn.utils.clip_grad_norm_([w], 0.01, float("inf")),
    "clip, foreach": lambda w: nn.utils.clip_grad_norm_([w], 0.01, foreach=True),
    "mask a row": lambda w: w.grad[1].zero_() + 0,
    "noise": lambda w: w.grad.add_(torch.randn_like(w)) + 0,
    "zero": lambda w: w.grad.zero_() + 0,
    "adversarial": adversarial,
    "replace": replace_grad,
    "halve": halve_grad,
}


@pytest.mark.parametrize("name", GRADIENTS)
def test_the_gradient(cluster, name):
    def habit(prepare):
        model = prepare(Net())
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        (model(tensor([4, 1, 1])) + model(tensor([1, 2]))).backward()
        found = GRADIENTS[name](model.embedding.weight)
        optimizer.step()
        return found, model.state_dict()

    compare(cluster, habit)


def test_gradients_last_until_they_are_discarded(cluster):
    def habit(prepare):
        model, norms = prepare(Net()), []
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for discard in (None, None, lambda: model.zero_grad(False), None, optimizer.zero_grad):
            model().backward()
            optimizer.step()
            norms.append(model.embedding.weight.grad.norm())
            if discard:
                discard()
        return norms, model.embedding.weight.grad is None, model.state_dict()

    compare(cluster, habit)


def test_autograd_gives_gradients_without_accumulating_them(cluster):
    def habit(prepare):
        model = prepare(Net())
        found = [it + 0 for it in torch.autograd.grad(model(), list(model.parameters()))]
        model().backward(inputs=[model.out.weight])
        assert model.embedding.weight.grad is None
        model().backward(inputs=[model.embedding.weight])
        return found, model.embedding.weight.grad + 0

    compare(cluster, habit)


@pytest.mark.parametrize("reentrant", [False, True])
def test_hooks_and_activation_checkpoints(cluster, reentrant):
    def habit(prepare):
        model, seen = Net(), []
        model.embedding.weight.register_hook(lambda grad: grad * (torch.arange(ROWS) > 1)[:, None])
        model.embedding.weight.register_post_accumulate_grad_hook(
            lambda w: seen.append(w.grad.sum())
        )
        prepare(model).embedding.weight.register_hook(lambda grad: 2 * grad)
        scale = torch.ones((), requires_grad=True)
        inner = torch.utils.checkpoint.checkpoint(
            lambda it: it * model(), scale, use_reentrant=reentrant
        )
        (model(IDS[0]) + inner).backward()
        return seen, model.embedding.weight.grad + 0

    compare(cluster, habit)


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16])
def test_another_dtype_trains(cluster, dtype):
    model = convert(Net(), cluster)
    model().backward()
    model.to(dtype)
    before = model.embedding.table.pull(1)
    state = train(model, torch.optim.SGD(model.parameters(), 0.1))
    assert {
        model.embedding(IDS).dtype,
        model.embedding.weight.dtype,
        state["embedding.weight"].dtype,
    } == {dtype}
    assert (model.embedding.table.pull(1) != before).all()


def test_a_table_without_a_size_has_rows_by_id_and_a_gradient_of_those(cluster):
    module = Embedding(cluster.sparse_table("t", 2, init=sw.Constant(1)))
    weight = module.weight
    with torch.no_grad():
        weight[[-5, 2**62]] = tensor([[2.0, 3], [4, 5]])
    (3 * weight[tensor([-5, -5, 9])]).sum().backward()
    assert weight[2**62].tolist() == [4, 5]
    assert dict(zip(weight.grad.ids.tolist(), weight.grad.rows.tolist(), strict=True)) == {
        -5: [6, 6],
        9: [3, 3],
    }
    assert (weight.grad.norm().item(), weight.grad.isfinite().all()) == (
        pytest.approx(90**0.5),
        True,
    )
    for wrong in (lambda: weight.grad[0], weight.grad.mean, lambda: weight.grad + torch.ones(2, 2)):
        with pytest.raises(sw.InvalidInputError, match=r"grad\.ids and grad\.rows"):
            wrong()


@pytest.mark.parametrize(
    "name",
    sorted(
        {*READS, *WRITES}
        - {
            "sizes",
            "rows",
            "pairs",
            "select",
            "functional",
            "a row",
            "a view's data",
            "set rows",
            "orthogonal",
        }
    ),
)
def test_nothing_acts_on_an_empty_tensor(cluster, name):
    weight = Embedding(cluster.sparse_table("t", DIM)).weight
    with torch.no_grad(), pytest.raises(sw.InvalidInputError, match="has no size"):
        {**READS, **WRITES}[name](weight)


def assign_parameter(module):
    module.weight = nn.Parameter(torch.ones(ROWS, DIM))


@pytest.mark.parametrize(
    ("wrong", "advice"),
    [
        (assign_parameter, "load_state_dict"),
        (
            lambda m: torch.func.functional_call(m, {"weight": torch.ones(ROWS, DIM)}, IDS),
            "convert",
        ),
        (lambda m: prune.l1_unstructured(m, "weight", 1), "convert"),
        (
            lambda m: parametrize.register_parametrization(m, "weight", nn.Tanh())(IDS),
            "convert",
        ),
        (lambda m: torch.autograd.grad(m(IDS).sum(), m.weight, create_graph=True), "output"),
        (lambda m: m.weight.data_ptr(), "clone"),
        (lambda m: torch.tensor(m.weight.data), "clone"),
        (lambda m: m.weight.data.fill_(float("nan")), "NaN"),
        (lambda m: setattr(m.weight, "data", torch.ones(ROWS, DIM + 1)), "before convert"),
        (lambda m: set_item(m.weight, [1, ROWS], 1.0), "out of bounds"),
        (lambda m: m.weight.data[ROWS].zero_(), "out of bounds"),
        (lambda m: torch.tensor(m.weight), "clone"),
        (lambda m: torch.as_tensor(m.weight, dtype=torch.float64), "clone"),
        (lambda m: setattr(torch.ones(ROWS, DIM), "data", m.weight), "clone"),
        (lambda m: setattr(nn.Linear(DIM, ROWS).weight, "data", m.weight.data), "clone"),
        (lambda m: nn.Embedding.from_pretrained(m.weight), "clone"),
        (lambda m: nn.Parameter(m.weight.detach()), "clone"),
        (nn.utils.parametrizations.weight_norm, "modules="),
        (lambda m: torch.func.grad(lambda it: (it * m(IDS)).sum())(tensor(1.0)), "outside"),
        (lambda m: torch.vmap(m)(IDS), "outside"),
    ],
)
@pytest.mark.filterwarnings("ignore:To copy construct")
def test_what_cannot_be_right_says_what_to_write(cluster, wrong, advice):
    with pytest.raises(sw.InvalidInputError, match=advice):
        wrong(convert(nn.Embedding(ROWS, DIM), cluster))


def test_other_negated_tensors_are_copied_as_ever():
    negated = tensor([1j]).conj().imag
    assert negated.is_neg()
    assert negated.double().tolist() == [-1]

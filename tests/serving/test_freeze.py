"""`freeze`: the live model in `eval()` is the oracle, for PyTorch, `torch.export` and ONNX."""

import copy
import io

import numpy as np
import onnxruntime
import pytest
import torch
import torchrec
from torch import nn
from torch.nn import functional
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves, tree_map
from torchrec.models.dlrm import DLRM

import shardwell as sw
from shardwell.torch import (
    Embedding,
    EmbeddingBag,
    EmbeddingBagCollection,
    EmbeddingCollection,
    convert,
    freeze,
)

onnxruntime.disable_telemetry_events()
WRITTEN = [3, 5, 8, -1, -(2**63), 2**63 - 1, 2**53 + 1, *range(100, 10**15, 10**13 + 7)]
UNSEEN = [0, 4, 9, -2, 2**53, 2**53 + 2, 2**63 - 2, -(2**63) + 1, 123_456_789_012]
INITS = [sw.Normal(0.3, seed=5), sw.Uniform(-0.7, 0.1), sw.Constant(0.1)]


@pytest.fixture
def cluster():
    with sw.connect() as cluster:
        yield cluster


@pytest.fixture
def trained(make):
    def trained(dim=4, **settings):
        table = make(dim, **{"init": INITS[0], **settings})
        table.assign(WRITTEN, np.random.default_rng(dim).standard_normal((len(WRITTEN), dim)))
        return table

    return trained


def ids(*shape, among=WRITTEN[:12] + UNSEEN):
    return torch.tensor(np.random.default_rng(shape).choice(np.array(among), shape))


def offsets(bags, count, last=False):
    """Some of the bags are empty."""
    inner = np.sort(np.random.default_rng(count).integers(0, count + 1, bags - 1))
    return torch.tensor([0, *inner, *[count] * last])


def exported(frozen, example):
    shapes = torch.export.ShapesCollection()
    for tensor in tree_leaves(example):
        shapes[tensor] = [torch.export.Dim.DYNAMIC] + [torch.export.Dim.AUTO] * (tensor.ndim - 1)
    program = torch.export.export(frozen, example, dynamic_shapes=shapes)
    assert {getattr(it.target, "namespace", "aten") for it in program.graph.nodes} == {"aten"}
    return program


def in_onnx(program):
    model = torch.onnx.export(program, verbose=False).model_proto.SerializeToString()
    session = onnxruntime.InferenceSession(model, providers=["CPUExecutionProvider"])

    def call(*arguments):
        pairs = zip(session.get_inputs(), tree_leaves(arguments), strict=True)
        outputs = session.run(None, {input.name: tensor.numpy() for input, tensor in pairs})
        return tree_map(torch.from_numpy, outputs)

    return call


def check(model, *calls, onnx=False, export=True):
    """The first call's arguments are the example for an export, which must take the others too."""
    frozen = freeze(model)
    forms = [frozen]
    if export:
        program = exported(frozen, calls[0])
        forms += [program.module(), *([in_onnx(program)] if onnx else [])]
    for arguments in calls:
        expected = tree_leaves(model.eval()(*arguments))
        for form in forms:
            assert_close(tree_leaves(form(*arguments)), expected, rtol=1e-5, atol=1e-6)
    return frozen


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
@pytest.mark.parametrize("init", INITS, ids=repr)
@pytest.mark.parametrize("dim", [1, 6, 7])
def test_initial_values_have_the_same_bits(trained, dim, init, dtype):
    module = Embedding(trained(dim, init=init, dtype=dtype), freeze=True)
    many = torch.tensor([*WRITTEN, *UNSEEN, *np.random.default_rng(0).integers(0, 2**63, 5000)])
    assert torch.equal(freeze(module)(many), module(many))


@pytest.mark.parametrize(
    ("options", "settings"),
    [
        ({}, {}),
        ({"missing": "zeros", "freeze": True}, {}),
        ({"missing": "init", "padding_idx": 4}, {}),
        ({"missing": "init", "padding_idx": 5}, {"init": INITS[1]}),
        ({"missing": "init"}, {"admit_after": 2}),
    ],
)
def test_an_embedding(trained, options, settings):
    module = Embedding(trained(**settings), **options)
    frozen = check(module, (ids(30, 2),), (ids(7, 5),))
    for given in ([3, 4, 2**64 - 1], np.array([3], np.uint8), torch.tensor(4), ids(0, 3)):
        assert torch.equal(frozen(ids=given), module(given))


def test_an_empty_table_and_ids_in_one_bucket(make):
    table = make(2)
    check(Embedding(table, missing="init"), (ids(9),), export=False)
    crowded = torch.arange(-50, 51) * 101
    table.assign(crowded, torch.randn(101, 2))
    frozen = check(Embedding(table), (torch.arange(-6000, 6000),), export=False)
    assert frozen.table.steps == 7


def test_an_unseen_id_can_be_an_error_everywhere(trained):
    known = ids(9, among=WRITTEN)
    frozen = check(Embedding(trained(), padding_idx=0, missing="error"), (known,))
    program = exported(frozen, (known,))
    session = in_onnx(program)
    assert torch.equal(session(torch.tensor([3, 0]))[0], frozen([3, 0]))
    with pytest.raises(sw.NotFoundError, match=r"no row for id 4$"):
        frozen([3, 4])
    with pytest.raises(IndexError):
        program.module()(torch.tensor([3, 4]))
    with pytest.raises(Exception, match=r"out of data bounds|out of range"):
        session(torch.tensor([3, 4]))


@pytest.mark.parametrize("last", [False, True])
@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
def test_bags(trained, mode, last):
    bag = EmbeddingBag(trained(), mode, 5 if last else None, include_last_offset=last)
    calls = [
        (ids(count), offsets(bags, count, last)) for bags, count in [(6, 20), (30, 41), (3, 0)]
    ]
    frozen = check(bag, *calls[:2])
    check(bag, calls[2], (ids(6, 3),), ([[3, 5]],), export=False)
    for bad in [(ids(4), [1, 2, 4]), (ids(4), [0, 3, 2, 4]), (ids(4), [0, 5]), (ids(4),)]:
        with pytest.raises(sw.InvalidInputError, match="offsets"):
            frozen(*bad)


class Everything(nn.Module):
    def __init__(self, trained):
        super().__init__()
        shared = trained(3)
        self.rows = EmbeddingCollection(
            {
                "user.id": Embedding(shared, freeze=True),
                "type": Embedding(trained(2, init=INITS[1], dtype="float16"), 4, missing="init"),
                "tags": EmbeddingBag(shared, "sum", padding_idx=5),
                "words": EmbeddingBag(trained(), "max", padding_idx=3),
            }
        )
        self.packed = EmbeddingBagCollection(
            {
                "a": EmbeddingBag(shared),
                "b": EmbeddingBag(trained(1), "max", include_last_offset=True),
            }
        )
        self.head = nn.Sequential(nn.Dropout(), nn.Linear(4, 1))

    def forward(self, users, tags, starts, factors, words, values, bounds):
        inputs = {"user.id": users, "type": users, "tags": (tags, starts, factors), "words": words}
        return self.rows(inputs), self.head(self.packed(values, bounds))


def batch(size, count):
    bags = ids(count), offsets(size, count), torch.rand(count)
    return ids(size), *bags, ids(size, 3), ids(2 * count), offsets(2 * size, 2 * count, True)


def test_a_model_of_every_kind_exports_for_any_size(trained, tmp_path):
    model, example = Everything(trained).eval(), batch(5, 12)
    frozen = freeze(model)
    # PyTorch would otherwise assume that a size which it has computed is at least 2.
    with torch.fx.experimental._config.patch(backed_size_oblivious=True):
        program = exported(frozen, example)
    torch.export.save(program, tmp_path / "model.pt2")
    forms = frozen, torch.export.load(tmp_path / "model.pt2").module(), in_onnx(program)
    for arguments in (example, batch(40, 9), batch(2, 300), batch(1, 1), batch(3, 0)):
        for form in forms:
            assert_close(tree_leaves(form(*arguments)), tree_leaves(model(*arguments)))


def test_it_outlives_the_cluster_and_leaves_the_model_alone(trained, cluster):
    model, arguments = Everything(trained), batch(5, 12)
    tables = cluster.tables()
    frozen = freeze(torch.compile(model))
    assert (type(frozen), cluster.tables()) == (Everything, tables)
    assert (model.training, frozen.training) == (True, False)
    expected = tree_map(torch.Tensor.detach, model.eval()(*arguments))
    model.rows["tags"].table.clear()
    cluster.close()

    torch.save(frozen, pickled := io.BytesIO())
    loaded = torch.load(io.BytesIO(pickled.getvalue()), weights_only=False)
    loaded.load_state_dict(frozen.state_dict())
    for twin in (frozen, loaded, copy.deepcopy(frozen)):
        assert_close(twin(*arguments), expected)


class Scaled(nn.Embedding):
    def forward(self, ids):
        return 2 * functional.embedding(ids, self.weight)


class Shifted(Embedding):
    def forward(self, ids):
        return super().forward(ids) + 1


class Converted(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.head = nn.Embedding(10, 4, padding_idx=0), nn.Linear(4, 10)
        self.head.weight = self.words.weight
        self.scaled = Scaled(10, 4)
        self.bounded = nn.EmbeddingBag(10, 4, max_norm=0.8, padding_idx=9)
        self.lazy = nn.Embedding(10, 4, device="meta")
        self.vast = nn.Embedding(10**12, 4, device="meta")

    def forward(self, ids):
        rows = self.words(ids) + self.scaled(ids) + self.lazy(ids) + self.vast(ids)
        return self.head(rows), self.bounded(ids), rows @ self.lazy.weight.T


def test_a_converted_model_with_ties_subclasses_and_further_ids(cluster):
    model = convert(Converted(), cluster, init=sw.Uniform(-1, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    sum(it.sum() for it in model(torch.tensor([[3, 5, 2**53 + 1, -1]]))[:2]).backward()
    optimizer.step()
    model.words.table.remove([8])
    frozen = check(model, (ids(20, 3),), (ids(4, 6),))
    check(model.bounded, (ids(20, 3),), (ids(4, 6),), onnx=True)
    assert frozen.head.weight is frozen.words.weight
    assert {type(it) for it in frozen.parameters()} == {nn.Parameter}
    assert not any(it.requires_grad for it in frozen.parameters())
    assert_close(copy.deepcopy(frozen)(ids(4, 6)), frozen(ids(4, 6)))


def test_hooks_subclasses_and_dtypes_carry_over(trained):
    table = trained()
    rows = EmbeddingCollection({"a": Shifted(table), "b": EmbeddingBag(table)}).to(torch.bfloat16)
    rows["b"].register_forward_hook(lambda module, inputs, output: output * 3)
    frozen = check(rows, ({"a": ids(9), "b": ids(9, 2)},))
    assert isinstance(frozen["a"], Shifted)
    assert frozen["a"].table is frozen["b"].table


def test_it_compiles_whole(trained):
    frozen, arguments = freeze(Everything(trained)), batch(5, 12)
    compiled = torch.compile(frozen, fullgraph=True, backend="eager")
    assert_close(compiled(*arguments), frozen(*arguments))


@pytest.mark.parametrize("is_weighted", [False, True])
def test_torchrec(cluster, is_weighted):
    configs = [torchrec.EmbeddingBagConfig(9, 4, name=it, feature_names=[it]) for it in "ab"]
    model = convert(
        DLRM(torchrec.EmbeddingBagCollection(configs, is_weighted), 3, [4], [4, 1]), cluster
    )

    class Served(nn.Module):
        def __init__(self):
            super().__init__()
            self.model = model

        def forward(self, dense, values, offsets, weights):
            keys = ["b", "other", "a"]
            return self.model(
                dense, torchrec.KeyedJaggedTensor(keys, values, weights, None, offsets)
            )

    def call(size, count):
        return torch.rand(size, 3), ids(count), offsets(3 * size, count, True), torch.rand(count)

    check(Served(), call(4, 30), call(7, 11), onnx=is_weighted)

    uneven = torchrec.KeyedJaggedTensor(
        ["a", "b"],
        ids(4),
        torch.rand(4),
        torch.tensor([1, 2, 1]),
        stride_per_key_per_rank=[[1], [2]],
        inverse_indices=(["a", "b"], torch.tensor([[0, 0, 0], [1, 0, 1]])),
    )
    live = model.sparse_arch.embedding_bag_collection.eval()
    assert_close(freeze(live)(uneven).to_dict(), live(uneven).to_dict())


def test_what_cannot_be_frozen(trained):
    with pytest.raises(sw.InvalidInputError, match="no tables"):
        freeze(nn.Linear(1, 1))
    model = nn.Sequential(Embedding(trained()), nn.Linear(4, 4))
    with pytest.raises(sw.InvalidInputError, match=r"shardwell\.torch\.freeze"):
        torch.export.export(model, (ids(3),))
    with pytest.raises(sw.InvalidInputError, match="must be integers"):
        freeze(model)(torch.ones(3))
    model[1].weight = model[0].weight
    with pytest.raises(sw.InvalidInputError, match=r"'1\.weight' would need all rows"):
        freeze(model)

"""`convert`, the life of its tables, and a converted model's state, copies and compiled forms."""

import copy
import gc
import io
import pickle
import shutil

import pytest
import safetensors.torch
import torch
from habits import DIM, IDS, ROWS, Net, compare, train
from support import ROOT, contents
from torch import nn, optim, tensor
from torch.fx.experimental.proxy_tensor import make_fx
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn
from torch.testing import assert_close

import shardwell as sw
from shardwell.torch import Embedding, EmbeddingBag, EmbeddingCollection, convert, leave_out_rows


class Scaled(nn.Embedding):
    def forward(self, ids):
        return 3 * super().forward(ids)


class Mixed(nn.Module):
    """Ties, padding that is not zeros, a subclass, and options that need PyTorch's own function."""

    def __init__(self):
        super().__init__()
        self.words, self.head = nn.Embedding(ROWS, DIM, padding_idx=-1), nn.Linear(DIM, ROWS)
        self.bag = nn.EmbeddingBag(ROWS, DIM, mode="sum", padding_idx=0)
        self.others = nn.ModuleList(
            [
                Scaled(ROWS, DIM, 1),
                nn.Embedding(ROWS, DIM, max_norm=1),
                nn.Embedding(ROWS, DIM, scale_grad_by_freq=True),
            ]
        )
        self.head.weight = self.bag.weight = self.words.weight
        nn.init.normal_(self.words.weight)
        # As DeepCTR keeps what it regularizes.
        self.penalized = [self.words.weight]

    def forward(self, ids=IDS):
        hidden = (
            self.words(ids).mean(1) + self.bag(ids) + sum(it(ids).mean(1) for it in self.others)
        )
        return (
            nn.functional.cross_entropy(self.head(hidden), ids[:, 0])
            + self.penalized[0].square().mean()
        )


def test_ties_padding_and_subclasses(cluster):
    def habit(prepare):
        model = prepare(Mixed()).to("cpu").float()
        state = train(model, optim.SGD(model.parameters(), 0.1))
        twin = copy.deepcopy(model)
        train(model, optim.SGD(model.parameters(), 0.1))
        model.load_state_dict(state)
        return (
            len(list(model.parameters())),
            state,
            model(),
            train(twin, optim.Adagrad(twin.parameters())),
        )

    compare(cluster, habit)


def test_chosen_modules_and_names(cluster):
    def build():
        return nn.ModuleDict(
            {
                "a": nn.Embedding(2, 1),
                "b": nn.Sequential(nn.EmbeddingBag(2, 1)),
                "c": nn.Embedding(2, 1),
            }
        )

    model = build()
    assert convert(model, cluster, ["a", model["b"]], name="shop", ttl=60) is model
    assert isinstance(model["a"], Embedding)
    assert isinstance(model["b"][0], EmbeddingBag)
    assert type(model["c"]) is nn.Embedding
    rows = contents(model["a"].table)
    del model
    gc.collect()
    assert cluster.tables() == ["shop/a", "shop/b.0"]
    with pytest.raises(sw.InvalidInputError, match="if_exists='open'"):
        convert(build(), cluster, name="shop")
    opened = convert(build(), cluster, "a", name={"a": "shop/a"}, if_exists="open")["a"].table
    assert (contents(opened), opened.settings["ttl"]) == (rows, 60)
    assert contents(convert(build(), cluster, name="shop", if_exists="replace")["a"].table) != rows


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"modules": ["nothing"]}, "'nothing' is not a module"),
        ({"modules": ["1"]}, "no nn.Embedding"),
        ({"name": {"9": "t"}}, "'9'"),
        ({"if_exists": "open"}, "have a name"),
        ({"optimizer": optim.Adam}, "one of Shardwell's"),
        ({"max_rows": 1}, "over max_rows"),
        ({"dtype": "float16", "name": "t"}, "too large"),
    ],
)
def test_a_refused_conversion_changes_nothing(cluster, options, named):
    huge = nn.Embedding.from_pretrained(torch.full((2, 1), 1e6))
    model = nn.Sequential(nn.Embedding(2, 1), nn.Identity(), huge)
    with pytest.raises(sw.InvalidInputError, match=named):
        convert(model, cluster, **options)
    assert (cluster.tables(), type(model[0].weight)) == ([], nn.Parameter)


def test_tables_go_with_their_model_or_their_connection(local, cluster):
    model = convert(Net(), cluster)
    optimizer = optim.Adam(model.parameters())
    train(model, optimizer)
    twin = copy.deepcopy(model)
    assert len(cluster.tables()) == 2
    del model, optimizer
    gc.collect()
    assert cluster.tables() == [twin.embedding.table.name]
    with local.connect() as other:
        kept = convert(Net(), other)
        assert kept.embedding.table.name in cluster.tables()
    assert len(cluster.tables()) == 1


def test_a_meta_module_is_never_in_memory(cluster):
    def build():
        torch.manual_seed(0)
        with torch.device("meta"):
            model = nn.Sequential(nn.Embedding(10**12, 64, padding_idx=0), nn.Linear(64, 1))
        return convert(model, cluster).to_empty(device="cpu")

    model, ids = build(), torch.arange(1, 10**12, 10**10)
    assert_close(model[0](ids), build().eval()[0](ids))
    assert (model[0](ids).std().item(), model[0](tensor(0)).any()) == (
        pytest.approx(1, abs=0.1),
        False,
    )
    for module in model:
        module.reset_parameters()
    nn.init.normal_(model[0].weight, std=0.02)
    assert model[0](ids).std().item() == pytest.approx(0.02, rel=0.1)
    optimizer = optim.Adagrad(model.parameters())
    model(ids).sum().backward()
    nn.utils.clip_grad_norm_(model.parameters(), 1)
    optimizer.step()
    assert len(model[0].table) == len(ids) + 1, "those and the padding row"
    for wrong in (
        model.state_dict,
        optimizer.state_dict,
        lambda: copy.deepcopy(model),
        lambda: pickle.dumps(model),
    ):
        with pytest.raises(sw.InvalidInputError, match=r"shardwell\.torch\.save.*leave_out_rows"):
            wrong()
    with leave_out_rows(model):
        model.load_state_dict(state := model.state_dict())
        optimizer.load_state_dict(optimizer.state_dict())
        assert (list(state), copy.deepcopy(model)[0].table) == (
            ["1.weight", "1.bias"],
            model[0].table,
        )
    with pytest.raises(RuntimeError, match=r"Missing key.*0\.weight"):
        model.load_state_dict(state)
    optimizer.step()


@pytest.mark.parametrize("size", [10, 10**9])
def test_initializing_reaches_the_padding_row_at_any_size(cluster, size):
    module = convert(nn.Embedding(size, 2, padding_idx=0, device="meta"), cluster)
    nn.init.ones_(module.weight)
    assert module(tensor([0, 1])).tolist() == [[1, 1], [1, 1]]
    nn.init.normal_(module.weight)
    assert module(tensor([0, 1])).all()
    module.reset_parameters()
    assert module(tensor([0, 1])).any(1).tolist() == [False, True]


@pytest.mark.parametrize("std", [1, 0.02, 0])
def test_a_row_that_is_gone_comes_back_at_the_modules_scale(cluster, std):
    module = convert(nn.Embedding.from_pretrained(std * torch.randn(500, 16)), cluster)
    module.table.clear()
    assert module(torch.arange(500)).std().item() == pytest.approx(std, rel=0.1)


def test_code_that_compares_types_finds_the_module(cluster):
    def habit(prepare):
        model = prepare(nn.ModuleList([nn.Embedding(2, 2), nn.EmbeddingBag(2, 2)]))
        kinds = [type(module) for module in model]
        return [
            [kind == nn.Embedding, kind != nn.Embedding, kind in (nn.EmbeddingBag, nn.Linear)]
            for kind in kinds
        ]

    compare(cluster, habit)


def test_from_pretrained(cluster):
    rows = torch.randn(ROWS, DIM)
    ours = Embedding.from_pretrained(rows, cluster, padding_idx=1)
    bag = EmbeddingBag.from_pretrained(rows.numpy(), cluster, freeze=False, mode="max", name="t")
    assert_close([ours(IDS), bag(IDS)], [rows[IDS], rows[IDS].amax(1)])
    assert (ours.freeze, bag.freeze, bag.table.name) == (True, False, "t")


def test_loading_replaces_the_table_whole(cluster, tmp_path):
    model, far = convert(Net(), cluster), 2**62 + 1
    model.embedding.table.assign([-1, far], torch.ones(2, DIM))
    before = contents(model.embedding.table)
    safetensors.torch.save_model(model, tmp_path / "file")
    assert model.state_dict()["embedding.weight_ids"].tolist() == [-1, *range(ROWS), far]
    model.embedding.table.assign([77], torch.ones(1, DIM))
    model.embedding.table.remove([far])
    safetensors.torch.load_model(model, tmp_path / "file")
    assert contents(model.embedding.table) == before
    for rows, ids, why in [
        (torch.ones(ROWS, DIM + 1), None, "size mismatch"),
        (torch.ones(ROWS - 1, DIM), None, "size mismatch"),
        (torch.full((ROWS, DIM), torch.nan), None, "NaN"),
        (torch.ones(1, DIM), tensor([0.5]), "integers"),
    ]:
        with pytest.raises(RuntimeError, match=why):
            model.embedding.load_state_dict({"weight": rows, "weight_ids": ids})
    assert contents(model.embedding.table) == before
    model.load_state_dict(plain := Net().state_dict(), assign=True)
    assert_close(model.state_dict(), plain)


@pytest.mark.in_memory
def test_a_load_that_finds_no_memory_changes_nothing():
    with sw.local_cluster(max_memory="64MiB") as local, local.connect() as cluster:
        model = Embedding(cluster.sparse_table("t", 256))
        model.table.assign([0, -1], torch.ones(2, 256))
        before = contents(model.table)
        with pytest.raises(sw.MemoryFullError, match="unchanged"):
            model.load_state_dict({"weight": torch.zeros(80_000, 256)})
        assert contents(model.table) == before


@pytest.mark.parametrize("averaging", [None, get_ema_multi_avg_fn(0.5)], ids=["SWA", "EMA"])
def test_averaged_models(cluster, averaging):
    def habit(prepare):
        model = prepare(Net())
        averaged, optimizer = (
            AveragedModel(model, multi_avg_fn=averaging),
            optim.SGD(model.parameters(), 0.1),
        )
        for _ in range(3):
            train(model, optimizer, 1)
            averaged.update_parameters(model)
        return averaged.state_dict()

    compare(cluster, habit)


def test_a_snapshot_has_all_that_the_table_has(make):
    table = make(
        2, init=sw.Normal(), admit_after=2, track_scores=True, max_rows=10**6, dtype="float16"
    )
    table.push([1, 1, 2], torch.ones(3, 2), clicks=[1, 0, 0])
    twin = copy.deepcopy(Embedding(table))
    for either in (table, twin.table):
        either.push([1, 2, 3, 3], torch.ones(4, 2))
        assert either.shrink(min_score=0.5) == 2
    assert (contents(twin.table), twin.table.settings) == (contents(table), table.settings)


def test_a_saved_model_has_the_rows_and_not_the_token(cluster):
    model = nn.ModuleList([convert(Net(), cluster), Embedding(cluster.sparse_table("t", 2))])
    optimizer, file = optim.Adam(model.parameters(), 0.1), io.BytesIO()
    train(model[0], optimizer)
    torch.save((model, optimizer), file)
    assert cluster._arguments[1].encode() not in file.getvalue()
    twin, twins = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    assert_close([train(twin[0], twins), twin[1](IDS)], [train(model[0], optimizer), model[1](IDS)])
    model.table = model[1].table
    with pytest.raises(sw.InvalidInputError, match="token"):
        torch.save(model, io.BytesIO())


def add_one(module):
    module.weight.data.add_(1)


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_a_child_process_shares_the_table_and_leaves_it(single, method):
    module = Embedding.from_pretrained(torch.zeros(1, 1), single)
    child = torch.multiprocessing.get_context(method).Process(target=add_one, args=(module,))
    child.start()
    child.join()
    assert (child.exitcode, module.weight.item()) == (0, 1)


class Features(nn.Module):
    def __init__(self, cluster):
        super().__init__()
        self.members = nn.ModuleDict(
            {
                "user": nn.Embedding(ROWS, DIM, padding_idx=1),
                "sum": nn.EmbeddingBag(ROWS, DIM, mode="sum"),
                "learned": nn.EmbeddingBag(ROWS, DIM, mode="sum", padding_idx=1),
                "max": nn.EmbeddingBag(ROWS, DIM, mode="max", include_last_offset=True),
                "frozen": nn.Embedding(ROWS, DIM).requires_grad_(False),
                "unused": nn.Embedding(ROWS, DIM),
            }
        )
        self.factors, self.alone = nn.Parameter(torch.rand(IDS.shape)), Net()
        if cluster:
            self.members = EmbeddingCollection(convert(self, cluster).members)

    def forward(self, ids=IDS):
        flat = ids.flatten()
        inputs = {
            "user": (ids,),
            "sum": (flat, tensor([0, 3, 3]), flat / 2),
            "learned": (ids, None, self.factors[: len(ids)]),
            "max": (flat, tensor([0, 2, len(flat)])),
            "frozen": (ids,),
            "unused": (ids,),
        }
        if isinstance(self.members, EmbeddingCollection):
            outputs = self.members(inputs)
        else:
            outputs = {name: self.members[name](*it) for name, it in inputs.items()}
        used = sum(it.sin().sum() for name, it in outputs.items() if name != "unused")
        return used + self.alone(ids) * self.alone.embedding.weight.shape[0]


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_a_model_compiles_as_one_graph(single, backend):
    results = []
    for cluster in (None, single):
        torch.manual_seed(0)
        model = Features(cluster)
        compiled = torch.compile(model, fullgraph=True, backend=backend) if cluster else model
        optimizer = optim.Adagrad(model.parameters(), 0.1)
        for ids in (IDS, IDS.flip(1), IDS[:1]) if backend == "aot_eager" else (IDS, IDS.flip(1)):
            optimizer.zero_grad()
            compiled(ids).backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1)
            optimizer.step()
        assert model.members["unused"].weight.grad is None
        results.append(model.state_dict())
    assert_close(*results, atol=1e-4, rtol=1e-4)


def test_a_tied_model_compiles_with_breaks(single):
    def habit(prepare):
        model = prepare(Mixed())
        if isinstance(model.words, Embedding):
            model.compile(backend="aot_eager")
        return train(model, optim.SGD(model.parameters(), 0.1))

    compare(single, habit)


@pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::torch.jit.TracerWarning")
@pytest.mark.parametrize(
    "trace",
    [
        lambda model: torch.jit.trace(model, IDS),
        lambda model: make_fx(model)(IDS),
        torch.fx.symbolic_trace,
        lambda model: torch.export.export(model, (IDS,)),
        lambda model: torch.export.export(model, (IDS,), strict=True),
    ],
)
def test_tracing_and_export_raise(single, trace):
    with pytest.raises(Exception, match="cannot be traced or exported"):
        trace(convert(nn.Sequential(nn.Embedding(ROWS, DIM), nn.ReLU()), single))


def test_a_collection_is_a_module_dict(make):
    members = {name: Embedding(make()) for name in ("user", "type", "a.b", "keys")}
    model = EmbeddingCollection(members)
    model["more"] = members["more"] = EmbeddingBag(make())
    assert (dict(model.items()), len(model), "a.b" in model) == (members, 5, True)
    assert (model.pop("type"), list(model)) == (members["type"], ["user", "a.b", "keys", "more"])
    model["a.b"].table.assign([3], [[5]])
    twin = copy.deepcopy(model)
    twin["a.b"].table.clear()
    twin.load_state_dict(model.state_dict())
    assert (twin({"a.b": tensor(3)})["a.b"].item(), model.user) == (5, members["user"])
    with pytest.raises(KeyError):
        model["type"]


def test_a_collection_tells_ids_from_arguments(make):
    model = EmbeddingCollection(
        {"a": Embedding(make()), "scored": Embedding(make(track_scores=True))}
    )
    for ids in ([3, 4], (3, 4), [tensor(3), tensor(4)], {"input": [3, 4]}, ([3, 4],)):
        assert [it.shape for it in model({"a": ids, "scored": ids}).values()] == [(2, 1)] * 2
    two = tensor([0, 1]), tensor([1, 1])
    assert model({"scored": two})["scored"].shape == (2, 1)
    for inputs in ({"a": two}, {"a": list(two)}, {"scored": list(two)}):
        with pytest.raises(sw.InvalidInputError, match=r"torch\.stack"):
            model(inputs)


def test_the_golden_pickle_of_a_model(tmp_path):
    shutil.copy(ROOT / "tests/golden/model-1.pt", tmp_path)
    model = torch.load(tmp_path / "model-1.pt", weights_only=False)
    model(tensor([7])).mul(4).sum().backward()
    optim.SGD(model.parameters()).step()
    assert (len(model.table), model.table.pull(7)) == (1, pytest.approx(0.82))

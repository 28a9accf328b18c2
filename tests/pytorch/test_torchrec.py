"""`EmbeddingBagCollection` in the place of TorchRec's."""

import copy
import sys

import pytest
import torch
from support import counter, run
from torch import tensor
from torch.distributed.optim import _apply_optimizer_in_backward
from torch.testing import assert_close
from torchrec import EmbeddingBagCollection as Theirs
from torchrec import EmbeddingBagConfig, KeyedJaggedTensor, KeyedTensor, PoolingType
from torchrec.models.dlrm import DLRM
from torchrec.optim.clipping import GradientClipping, GradientClippingOptimizer
from torchrec.optim.keyed import CombinedOptimizer, KeyedOptimizerWrapper

import shardwell as sw
from shardwell.torch import EmbeddingBag, EmbeddingBagCollection, convert, prefetch, restore, save


def collection(*tables, **options):
    torch.manual_seed(0)
    configs = [
        EmbeddingBagConfig(30, dim, name=name, feature_names=features, pooling=pooling)
        for name, dim, features, pooling in tables
    ]
    return Theirs(configs, **options)


def jagged(seed, keys, is_weighted=False):
    random = torch.Generator().manual_seed(seed)
    lengths = torch.randint(4, (6 * len(keys),), generator=random, dtype=torch.int32)
    values = torch.randint(30, (int(lengths.sum()),), generator=random)
    weights = torch.rand(len(values), generator=random) if is_weighted else None
    return KeyedJaggedTensor(keys, values, weights, lengths)


def dlrm(bags):
    torch.manual_seed(1)
    return DLRM(bags, 3, [16, 8], [16, 1])


def losses(model, batches):
    optimizer, found = torch.optim.Adagrad(model.parameters(), lr=0.05), []
    for features in batches:
        loss = (model(torch.linspace(0, 1, 18).view(6, 3), features) - 1).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        found.append(loss.item())
    return found


TABLES = ("user", 8, ["u", "friend"], PoolingType.SUM), ("item", 8, ["i"], PoolingType.MEAN)
KEYS = ["u", "friend", "i"]


def test_a_converted_dlrm_trains_as_before_and_keeps_its_checkpoints(cluster, tmp_path):
    theirs = dlrm(collection(*TABLES))
    ours = convert(copy.deepcopy(theirs), cluster)
    bags = ours.sparse_arch.embedding_bag_collection
    assert type(bags) is EmbeddingBagCollection
    orders = ["u", "friend", "i"], ["i", "unused", "friend", "u"]
    batches = [jagged(seed, orders[seed % 2]) for seed in range(8)]
    ahead = prefetch(batches, {bags: lambda batch: batch})
    assert losses(ours, ahead) == pytest.approx(losses(theirs, batches), abs=1e-5)
    assert_close(ours.state_dict(), theirs.state_dict(), atol=1e-5, rtol=0)

    save(cluster, tmp_path, ours)
    fresh = convert(dlrm(collection(*TABLES)), cluster)
    restore(cluster, tmp_path, fresh)
    assert_close(fresh.state_dict(), ours.state_dict())


def test_one_that_is_made_by_hand_fits_into_dlrm(cluster):
    theirs = collection(*[(name, 8, [name], PoolingType.SUM) for name in "ab"])
    bags = {
        name: EmbeddingBag.from_pretrained(bag.weight, cluster, freeze=False, mode="sum")
        for name, bag in theirs.embedding_bags.items()
    }
    batches = [jagged(seed, ["a", "b"]) for seed in range(4)]
    ours = dlrm(EmbeddingBagCollection(bags))
    assert losses(ours, batches) == pytest.approx(losses(dlrm(theirs), batches), abs=1e-5)


@pytest.mark.parametrize("is_weighted", [False, True])
def test_names_order_and_weights_are_torchrecs(single, is_weighted):
    tables = ("a", 3, ["x", "y"], PoolingType.SUM), ("b", 5, ["x"], PoolingType.SUM)
    theirs = collection(*tables, is_weighted=is_weighted)
    ours, features = convert(copy.deepcopy(theirs), single), jagged(0, ["y", "x"], True)
    expected = theirs(features)
    for model in ours, torch.compile(ours, backend="aot_eager"):
        output = model(features)
        assert type(output) is KeyedTensor
        assert (output.keys(), output.length_per_key()) == (["x@a", "y", "x@b"], [3, 3, 5])
        assert_close(output.values(), expected.values())
    with pytest.raises(sw.InvalidInputError, match="lacks the feature 'y'"):
        ours(jagged(0, ["x"], True))


def test_keys_can_have_different_numbers_of_bags(single):
    theirs = collection(*[(name, 4, [name], PoolingType.SUM) for name in "ab"])
    features = KeyedJaggedTensor(
        ["a", "b"],
        tensor([1, 2, 3, 4, 5]),
        lengths=tensor([2, 1, 0, 2]),
        stride_per_key_per_rank=[[1], [3]],
        inverse_indices=(["a", "b"], tensor([[0, 0, 0], [2, 0, 1]])),
    )
    ours = convert(copy.deepcopy(theirs), single)
    for batch in prefetch([features], {ours: lambda batch: batch}):
        assert_close(ours(batch).values(), theirs(batch).values())


def test_a_collection_on_the_meta_device_converts_at_any_size_with_its_first_values(single):
    huge = EmbeddingBagConfig(10**12, 400, name="x")
    small = EmbeddingBagConfig(
        9, 2, name="y", init_fn=lambda weight: torch.nn.init.constant_(weight, 3)
    )
    model = convert(Theirs([huge, small], device=torch.device("meta")), single)
    features = KeyedJaggedTensor(["x", "y"], tensor([10**12 - 1, 8]), lengths=tensor([1, 1]))
    output = model(features=features)
    assert 0.9e-6 < output["x"].abs().max() <= 1e-6
    assert output["y"].tolist() == [[3, 3]]
    assert model.bfloat16()(features).values().dtype is torch.float32


@pytest.mark.parametrize("is_converted_first", [False, True])
def test_an_optimizer_can_step_in_the_backward_pass(single, is_converted_first):
    theirs, ours = collection(*TABLES), collection(*TABLES)
    if is_converted_first:
        convert(ours, single)(jagged(0, KEYS))
    for model in theirs, ours:
        _apply_optimizer_in_backward(torch.optim.Adagrad, model.parameters(), {"lr": 0.5})
    for model in theirs, convert(ours, single):
        for seed in range(3):
            model(jagged(seed, KEYS)).values().sin().sum().backward()
    assert_close(ours.state_dict(), theirs.state_dict())


def test_torchrecs_wrappers_of_optimizers_train_tables(single):
    theirs, ours = collection(*TABLES), convert(collection(*TABLES), single)
    for model in theirs, ours:
        keyed = KeyedOptimizerWrapper(
            dict(model.named_parameters()), lambda it: torch.optim.SGD(it, lr=1)
        )
        optimizer = CombinedOptimizer(
            [GradientClippingOptimizer(keyed, GradientClipping.NORM, 0.1)]
        )
        for seed in range(3):
            optimizer.zero_grad()
            model(jagged(seed, KEYS)).values().sin().sum().backward()
            optimizer.step()
    assert_close(ours.state_dict(), theirs.state_dict())


def test_torchrec_is_not_imported_without_need(single):
    assert EmbeddingBagCollection({"a": EmbeddingBag(counter(single))}).embedding_bag_configs()
    code = """if True:
        import sys, torch, shardwell as sw, shardwell.torch as st
        bag = st.convert(torch.nn.EmbeddingBag(2, 2), sw.connect())
        model = st.EmbeddingBagCollection({"a": bag})
        for batch in st.prefetch([(torch.tensor([1]), torch.tensor([0, 1]))], {model: tuple}):
            model(*batch)
        sys.exit("torchrec" in sys.modules)
    """
    assert run(sys.executable, "-c", code).returncode == 0

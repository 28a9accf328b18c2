"""Each strategy beside its paper's formulas in float64, and the forms that an update takes."""

import threading

import numpy as np
import pytest
import torch
from federating import clients, federate, sending
from proxy import Proxy

from shardwell import federated as fl

SIZES, EXAMPLES = {"a": (3, 1500), "empty": (0,), "scalar": (), "b": (4100,)}, [5, 1, 30, 2, 7]


def flat(model):
    return np.concatenate([np.ravel(model[name]) for name in SIZES]).astype(np.float64)


def noise(*seed):
    random = np.random.default_rng(seed)
    return {name: np.float32(random.standard_normal(shape)) for name, shape in SIZES.items()}


def training(number):
    def train(task):
        change = noise(number, task.round)
        model = {name: task.model[name] + change[name] for name in reversed(SIZES)}
        assert task.submit(model, EXAMPLES[number])

    return train


def reference(strategy, rounds, max_norm=None):
    x, m, v = flat(noise(99)), 0, getattr(strategy, "tau", 0) ** 2
    for round in range(1, rounds + 1):
        changes = np.array([flat(noise(number, round)) for number in range(5)])
        changes *= np.minimum(1, (max_norm or np.inf) / np.linalg.norm(changes, axis=1))[:, None]
        delta = np.average(changes, 0, EXAMPLES)
        match strategy:
            case fl.FedAvgM(lr, beta):
                m = beta * m - delta
                x = x - lr * m
            case fl.FedAdam(lr, (beta1, beta2), tau) | fl.FedYogi(lr, (beta1, beta2), tau):
                m = beta1 * m + (1 - beta1) * delta
                if isinstance(strategy, fl.FedAdam):
                    v = beta2 * v + (1 - beta2) * delta**2
                else:
                    v = v - (1 - beta2) * delta**2 * np.sign(v - delta**2)
                x = x + lr * m / (np.sqrt(v) + tau)
            case fl.TrimmedMean(trim):
                x = x + np.sort(changes, 0)[int(5 * trim) : 5 - int(5 * trim)].mean(0)
            case fl.Median():
                x = x + np.median(changes, 0)
            case fl.FedBuff(_, lr):
                x = x + lr * changes.mean(0)
            case _:
                x = x + delta
    return x


@pytest.mark.parametrize("max_norm", [None, 92.5])
@pytest.mark.parametrize(
    "strategy",
    [
        fl.FedAvg(),
        fl.FedAvgM(0.7, 0.8),
        fl.FedProx(0.1),
        fl.FedAdam(0.1, (0.8, 0.9), 0.05),
        fl.FedYogi(0.1, (0.8, 0.9), 0.05),
        fl.TrimmedMean(0.25),
        fl.TrimmedMean(0),
        fl.Median(),
        fl.FedBuff(5, 0.5),
    ],
    ids=str,
)
def test_a_strategy_follows_its_paper(hub, strategy, max_norm):
    works = {str(it): training(it) for it in range(5)}
    _, model = federate(hub, noise(99), works, rounds=4, strategy=strategy, max_norm=max_norm)
    assert {name: it.shape for name, it in model.items()} == SIZES
    np.testing.assert_allclose(flat(model), reference(strategy, 4, max_norm), atol=1e-5)


def test_the_mean_is_weighted_by_examples(hub):
    works = {"a": sending([1], 1, loss=2, only=7), "b": sending([5], 3, loss=torch.tensor(6.0))}
    rounds, model = federate(hub, {"w": [0.0]}, works)
    assert model["w"].tolist() == [4]
    assert rounds == [fl.Round(1, ["a", "b"], ["a", "b"], [], {}, {"loss": 5, "only": 7})]


def test_the_median_of_an_even_number(hub):
    works = {str(it): sending([it]) for it in (1, 2, 4, 900)}
    assert federate(hub, {"w": [0.0]}, works, strategy=fl.Median())[1]["w"] == 3


@pytest.mark.parametrize("strategy", [fl.FedAvgM(lr=9), fl.FedAdam(), fl.FedYogi()], ids=str)
def test_huge_updates_leave_the_model_finite(hub, strategy):
    def swing(task):
        task.submit({"w": [(-1) ** task.round * 3e38]}, 2**52)

    assert np.isfinite(
        federate(hub, {"w": [0.0]}, {"a": swing}, rounds=4, strategy=strategy)[1]["w"]
    )


def test_fedbuff_counts_a_late_update_for_less(hub):
    third = threading.Event()

    def quick(task):
        if task.round == 3:
            return third.set()
        task.submit({"w": task.model["w"] + 1}, 1)

    def slow(task):
        third.wait(20)
        task.submit({"w": task.model["w"] + 6}, 1)

    rounds, model = federate(
        hub, {"w": [0.0]}, {"quick": quick, "slow": slow}, rounds=3, strategy=fl.FedBuff(1)
    )
    assert [(it.joined, it.counted) for it in rounds] == [
        (["quick", "slow"], ["quick"]),
        (["quick"], ["quick"]),
        (["quick"], ["slow"]),
    ]
    assert model["w"] == pytest.approx(2 + 6 / 3**0.5)


def test_fedbuff_loses_no_update_that_comes_between_rounds(hub):
    counted = []

    def add(task):
        counted.append(task.submit({"w": task.model["w"] + 1}, 1))

    rounds, _ = federate(
        hub, {"w": [0.0]}, dict.fromkeys("abcdef", add), rounds=30, strategy=fl.FedBuff(2)
    )
    assert ([it.dropped for it in rounds], sum(counted)) == ([[]] * 30, 60)


@pytest.mark.parametrize(
    ("upload", "share", "error"), [("float16", 0.5, 2**-11), ("int8", 0.25, 1 / 254)]
)
def test_a_narrow_upload_is_smaller_and_as_exact_as_its_change(hub, upload, share, error):
    change = np.random.default_rng(0).uniform(-1, 1, 300_001) * np.repeat(
        [1e-2, 0, 1e9], [2560, 256, 297_185]
    )
    initial, sent = {"w": np.full(300_001, 3.0), "n": 0}, {"w": 3 + change, "n": 12345}
    with hub.connect() as cluster, Proxy(hub.address) as proxy:
        federation = cluster.federation("f", initial, rounds=1, clients_per_round=1, upload=upload)

        def in_place(task):
            task.model["w"][:] = sent["w"]
            task.submit({**task.model, "n": sent["n"]}, 1)

        with clients(proxy.address, federation, {"a": in_place}):
            _, model = list(federation.rounds()), federation.model()
    assert (len(proxy.sent) / (4 * 300_001), model["n"]) == (pytest.approx(share, abs=0.01), 12345)
    assert (
        abs(model["w"] - sent["w"]) <= 1.01 * error * np.where(np.arange(300_001) < 2816, 1e-2, 1e9)
    ).all()


@pytest.mark.parametrize("buffers", [None, ["0.bias"]])
def test_buffers_and_integers_bypass_the_optimizer(hub, buffers):
    network = torch.nn.Sequential(torch.nn.BatchNorm1d(2)).bfloat16()
    network.register_buffer("mask", torch.tensor([True, False]))

    def filling(value, examples):
        return lambda task: task.submit(
            {name: torch.full_like(it, value) for name, it in network.state_dict().items()},
            examples,
        )

    works = {"a": filling(3, 1), "b": filling(8, 2)}
    _, model = federate(
        hub, network.state_dict(), works, strategy=fl.FedAvgM(lr=0), buffers=buffers
    )
    assert [name for name, it in model.items() if np.allclose(it, 19 / 3)] == (
        buffers or ["0.running_mean", "0.running_var"]
    )
    assert (model["0.num_batches_tracked"], model["0.num_batches_tracked"].dtype) == (6, np.int64)
    assert (model["mask"].tolist(), model["0.weight"].tolist()) == ([True, True], [1, 1])
    network.load_state_dict({name: torch.from_numpy(it) for name, it in model.items()})


def test_a_model_of_many_blocks(hub):
    initial = {str(it): np.arange(it * 1_000_003, dtype=np.float32) for it in range(5)}

    def double(task):
        task.submit({name: 2 * it for name, it in task.model.items()}, 1)

    _, model = federate(hub, initial, dict.fromkeys("abcd", double))
    assert all((model[name] == 2 * it).all() for name, it in initial.items())

"""What a model may hold, what one client can do to it, and what a federation keeps."""

import math

import numpy as np
import pytest
import torch
from federating import adding, clients, federate, sending
from proxy import Proxy

import shardwell as sw
from shardwell import federated as fl

W = {"w": [0.0]}


@pytest.mark.parametrize("closes", [False, True])
def test_opening_again_keeps_what_is_not_named(hub, tmp_path, closes):
    initial, seen = {"w": [0.0], "b": [0.0], "f": [5.0]}, []
    roles = {"buffers": ["b"], "frozen": ["f"], "checkpoint": tmp_path}
    options = {
        "max_norm": 1,
        "strategy": fl.FedProx(2),
        "config": {"k": 1},
        "selector": fl.Random(1),
    }

    def work(task):
        seen.append(task.config)
        task.submit({"w": task.model["w"] + 100, "b": [9]}, 1)

    with hub.connect() as cluster:
        first = cluster.federation("f", initial, rounds=1, clients_per_round=1, **roles, **options)
        closes and first.close()
        again = cluster.federation(
            "f", initial, rounds=2, **{"checkpoint": tmp_path} if closes else {}
        )
        with clients(hub.address, again, {"a": work}):
            next(again.rounds())
            assert again.model() == {"w": 1, "b": 9, "f": 5}
            next(cluster.federation("f", initial, max_norm=None, strategy=fl.FedProx(3)).rounds())
            assert again.model()["w"] == 101
    assert seen == [{"k": 1, "proximal_mu": 2}, {"k": 1, "proximal_mu": 3}]


def test_one_client_cannot_decide_alone(hub):
    def ruinous(task):
        with pytest.raises(sw.InvalidInputError, match="negative variance"):
            task.submit({"w": [8], "bn.running_var": [-1e6]}, 1)
        task.submit({"w": [8], "bn.running_var": [5]}, 10**12, {"loss": 8})

    works = {"a": lambda task: task.submit(task.model, 30, {"loss": 0}), "b": ruinous}
    [round], model = federate(hub, {**W, "bn.running_var": [1.0]}, works, max_examples=90)
    assert (model, round.metrics) == ({"w": 6, "bn.running_var": 4}, {"loss": 6})


def test_a_round_has_each_clients_results_and_the_absent(hub):
    works = {"a": sending([2], 1, auc=0.5), "b": sending([6], 3, auc=np.nan, loss=np.inf)}
    with hub.connect() as cluster:
        federation = cluster.federation("f", W, rounds=1, clients_per_round=3, deadline=1.5)
        federation.enroll("never")
        with clients(hub.address, federation, works):
            [round] = federation.rounds()
            assert (federation.model()["w"], round.metrics) == (5, {"auc": 0.5})
    assert (round.absent, round.examples, round.results["a"]) == (["never"], 4, (1, {"auc": 0.5}))
    assert math.isnan(round.results["b"].metrics["auc"])


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"upload": "int8"},
        {"strategy": fl.FedBuff(2)},
        {"strategy": fl.Median()},
        {"secure": fl.SecureAggregation(2)},
    ],
    ids=str,
)
def test_float64_is_kept(hub, tmp_path, options):
    initial = {
        "s": np.ones(3, "f4"),
        "d": torch.full([301], 2.0**24 + 1).double() + 1,
        "b": np.array(1 / 3),
    }

    def work(task):
        task.submit({**task.model, "d": task.model["d"] + 127 / 128}, 3)

    _, model = federate(
        hub, initial, dict.fromkeys("ab", work), buffers=["b"], checkpoint=tmp_path, **options
    )
    for found in (model, fl.load_model(tmp_path)):
        assert (set(found["d"].tolist()), found["b"], found["s"].dtype) == (
            {2**24 + 1 + 127 / 128},
            1 / 3,
            "f4",
        )


def test_what_has_no_mean_stays_as_it_is(hub):
    network = torch.nn.Linear(1, 1, bias=False)
    network.register_buffer("mask", torch.tensor([0, -torch.inf]))
    network.register_buffer("seed", torch.tensor(2**62 + 1))

    def work(task):
        state = task.model.load_into(network).state_dict()
        with pytest.raises(sw.InvalidInputError, match="'seed' has changed, and is frozen"):
            task.submit({**state, "seed": 2**62}, 1)
        task.submit({**state, "weight": [[3]]}, 1)

    _, model = federate(hub, network.state_dict(), {"a": work})
    assert (model["weight"], model["mask"].tolist(), model["seed"].item()) == (
        3,
        [0, -np.inf],
        2**62 + 1,
    )


def test_a_model_loads_into_a_module_of_any_dtype():
    network = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.BatchNorm1d(2))
    half = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.BatchNorm1d(2)).bfloat16()

    def work(task):
        task.submit(task.model.load_into(half).state_dict(), 1)

    done = fl.simulate(work, network.state_dict(), clients=1, rounds=1, frozen=["0.weight"])
    assert (done.rounds[0].counted, half[0].bias.dtype) == (["0"], torch.bfloat16)
    assert torch.equal(half[0].weight, network[0].weight.bfloat16())


def test_frozen_tensors_come_once_and_personal_ones_stay(hub, tmp_path):
    initial = {
        "base": np.arange(500_001, dtype="f4"),
        "lora": np.zeros(3, "f4"),
        "head": np.ones(3, "i2"),
    }
    roles = {"frozen": lambda name: name != "lora", "personal": ["h*"], "checkpoint": tmp_path}
    heads = []

    def work(task):
        heads.append(task.model["head"][0])
        assert task.model["base"][-1] == 500_000
        task.submit(
            {**task.model, "lora": task.model["lora"] + 1, "head": task.model["head"] * 2}, 1
        )

    with hub.connect() as cluster, Proxy(hub.address) as proxy:
        federation = cluster.federation(
            "f", initial, rounds=4, clients_per_round=1, keep=3, **roles
        )
        with clients(proxy.address, federation, {"a": work}):
            assert len(list(federation.rounds())) == 4
        resumed = cluster.federation("f", initial, checkpoint=tmp_path)
        models = [resumed.model(), fl.load_model(tmp_path), fl.load_model(tmp_path, round=2)]
        resumed.close()
    assert (heads, len(proxy.sent) < 20_000, proxy.received_bytes < 2_100_000) == (
        [1, 2, 4, 8],
        True,
        True,
    )
    assert [(it["lora"][0], it["head"][0], it["base"][7]) for it in models] == [
        (4, 1, 7),
        (4, 1, 7),
        (2, 1, 7),
    ]
    assert sum(it.stat().st_size for it in tmp_path.rglob("*") if it.is_file()) < 2_100_000
    with pytest.raises(sw.NotFoundError, match="rounds from 2 to 4, and not 1"):
        fl.load_model(tmp_path, round=1)
    with pytest.raises(sw.NotFoundError, match="typo"):
        fl.load_model(tmp_path / "typo")


def test_the_driver_replaces_the_model(hub, tmp_path):
    with hub.connect() as cluster:
        initial, options = {**W, "f": [1.0]}, {"frozen": ["f"], "checkpoint": tmp_path}
        federation = cluster.federation("f", initial, rounds=2, clients_per_round=1, **options)
        with clients(hub.address, federation, {"a": adding(1)}):
            for round in federation.rounds():
                federation.set_model({"w": federation.model()["w"] * 10})
                assert fl.load_model(tmp_path)["w"] == [10, 110][round.number - 1]
            for bad, why in [
                ({"w": [np.nan]}, "NaN"),
                ({"v": [1]}, 'no "v"'),
                ({"f": [2]}, "frozen"),
            ]:
                with pytest.raises(sw.InvalidInputError, match=why):
                    federation.set_model(bad)
            assert federation.model() == {"w": 110, "f": 1}


def test_a_personal_tensor_does_not_leave_under_another_name():
    tied = dict.fromkeys(["emb", "head"], torch.zeros(2))
    options = {"clients": 1, "rounds": 1, "retries": 0}
    with pytest.raises(sw.InvalidInputError, match="'head' is personal, and is tied to 'emb'"):
        fl.simulate(print, tied, personal=["head"], **options)
    untied = {name: it.clone() for name, it in tied.items()}
    with pytest.raises(sw.UnavailableError, match="is tied to"):
        fl.simulate(lambda task: task.submit(tied, 1), untied, personal=["head"], **options)
    with pytest.raises(sw.InvalidInputError, match="personal chooses none"):
        fl.simulate(print, untied, personal=lambda name: "typo" in name, **options)

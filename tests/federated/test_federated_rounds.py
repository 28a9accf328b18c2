"""Selectors, settings, and what can be seen of a federation."""

import copy
import os
import pickle
import re
import sys

import pytest
from federating import adding, clients, federate, sending
from support import ROOT, run, shardwell

import shardwell as sw
from shardwell import federated as fl

W = {"w": [0.0]}
SECURE, PRIVACY = fl.SecureAggregation(2), fl.Privacy(1, 1, 1e-5)


def test_each_client_gets_its_own_instruction(hub):
    seen, offers = [], []

    def choose(round, reports):
        offers.append(reports)
        return {
            "a": fl.Join(epochs=round),
            "b": fl.Wait() if round == 1 else fl.Join(),
            "c": fl.Finish(),
        }

    def work(task):
        seen.append((task.round, task.config))
        task.owner.report(bandwidth=5)
        task.submit(W, 8, {"loss": 0.5})

    with hub.connect() as cluster:
        options = {
            "selector": choose,
            "config": {"epochs": 9, "lr": [1]},
            "strategy": fl.FedProx(2),
        }
        federation = cluster.federation("f", W, rounds=2, clients_per_round=2, **options)
        with clients(
            hub.address,
            federation,
            dict.fromkeys("abc", work),
            info={"device_type": "cpu", "bandwidth": 50},
        ):
            assert [it.joined for it in federation.rounds()] == [["a"], ["a", "b"]]
    configs = [
        (round, {"epochs": it, "lr": [1], "proximal_mu": 2})
        for round, it in [(1, 1), (2, 2), (2, 9)]
    ]
    assert sorted(seen, key=str) == configs
    first = {"device_type": "cpu", "bandwidth": 50}
    assert (offers[0], offers[1]["a"].pop("seconds") > 0) == (dict.fromkeys("abc", first), True)
    assert offers[1] == {
        "a": {**first, "bandwidth": 5, "loss": 0.5, "examples": 8, "last_round": 1},
        "b": first,
    }


def test_finishing_everyone_ends_it_and_more_rounds_can_follow_the_last(hub):
    assert federate(hub, W, {"a": adding(1)}, selector=lambda *_: {"a": fl.Finish()})[0] == []
    with hub.connect() as cluster:
        federation = cluster.federation("f", W, rounds=1, clients_per_round=1)
        with clients(hub.address, federation, {"a": adding(1)}):
            assert len(list(federation.rounds())) == 1
            federation = cluster.federation("f", {"w": [7.0]}, rounds=2, clients_per_round=1)
            with clients(hub.address, federation, {"a": adding(1)}):
                assert ([it.number for it in federation.rounds()], federation.model()["w"]) == (
                    [2],
                    2,
                )


def test_random_is_even_and_follows_its_seed(hub):
    def chosen(seed):
        options = {"rounds": 150, "clients_per_round": 2, "selector": fl.Random(seed)}
        return [
            it.joined for it in federate(hub, W, dict.fromkeys("abcdef", adding(1)), **options)[0]
        ]

    first = chosen(1)
    assert first == chosen(1) != chosen(2)
    assert all(30 < sum(name in it for it in first) < 70 for name in "abcdef")


def test_oort_tries_everyone_and_then_prefers_a_high_loss(hub):
    works = {name: sending([0], 10, loss=9 if name in "ce" else 1) for name in "abcdefgh"}
    rounds, _ = federate(hub, W, works, rounds=12, clients_per_round=2, selector=fl.Oort(alpha=0))
    assert sorted(name for it in rounds[:4] for name in it.joined) == list("abcdefgh")
    assert [it.joined for it in rounds[4:]] == [["c", "e"]] * 8


@pytest.mark.parametrize(
    ("selector", "error", "named"),
    [
        (lambda *_: 1 / 0, ZeroDivisionError, "zero"),
        (lambda *_: ["a"], sw.InvalidInputError, "a dict by client"),
        (lambda *_: {"a": fl.Join}, sw.InvalidInputError, "Join"),
        (lambda *_: {"z": fl.Join()}, sw.InvalidInputError, '"z", who is not enrolled'),
        (lambda *_: {"a": fl.Join(x=object())}, sw.InvalidInputError, "JSON"),
        (lambda *_: {}, sw.UnavailableError, "the selector chose 0 of 1"),
    ],
)
def test_another_selector_can_go_on_after_a_bad_one(hub, selector, error, named):
    with hub.connect() as cluster:
        federation = cluster.federation(
            "f", W, rounds=1, clients_per_round=1, retries=0, selector=selector
        )
        with clients(hub.address, federation, {"a": adding(1)}):
            with pytest.raises(error, match=named):
                next(federation.rounds())
            again = cluster.federation("f", selector=fl.Random())
            assert [it.counted for it in again.rounds()] == [["a"]]


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"rounds": None}, "rounds must be"),
        ({"clients_per_round": 0}, "clients_per_round"),
        ({"clients_per_round": 10**6}, "16384"),
        ({"min_clients": 3}, "min_clients"),
        ({"deadline": 0}, "deadline"),
        ({"deadline": 1e-12}, "deadline"),
        ({"strategy": fl.FedAvg}, "strategy"),
        ({"selector": fl.Random}, "selector"),
        ({"buffers": ["x"]}, "no 'x'"),
        ({"buffers": "w"}, "list"),
        ({"upload": "int4"}, "upload"),
        ({"max_norm": -1}, "max_norm"),
        ({"config": {"x": float("nan")}}, "JSON"),
        ({"config": {"x": "y" * 2**20}}, "over"),
        ({"keep": 0}, "keep"),
        ({"initial": {}}, "no numbers"),
        ({"initial": [1.0]}, "dict"),
        ({"initial": {"w": ["a"]}}, "real numbers"),
        ({"initial": {"w": [1e39]}}, '"w" holds an infinity'),
        ({"initial": {"w": [2**60]}}, "no numbers to train"),
        ({"initial": {"": [1]}}, "tensor's name"),
        ({"initial": None}, "need the initial"),
        ({"max_examples": 0}, "max_examples"),
        ({"frozen": ["lora*"]}, "no 'lora"),
        ({"secure": 2}, "SecureAggregation"),
        ({"secure": SECURE, "clients_per_round": 1}, "threshold must be from 2 to the 1"),
        ({"secure": SECURE, "strategy": fl.Median()}, "Median needs single updates"),
        ({"secure": SECURE, "strategy": fl.FedBuff()}, "FedBuff needs single updates"),
        ({"secure": SECURE, "strategy": print}, "Custom needs single updates"),
        ({"secure": SECURE, "upload": "int8"}, "cannot be made narrow"),
        ({"secure": SECURE, "selector": fl.Oort()}, "each client's loss"),
        ({"privacy": PRIVACY, "strategy": fl.TrimmedMean()}, "privacy hides"),
        ({"privacy": PRIVACY, "max_norm": 1}, "that of Privacy"),
        ({"privacy": PRIVACY, "max_examples": 1}, "count the same"),
        ({"name": "a\nb"}, "control"),
    ],
    ids=lambda it: str(it)[:30],
)
def test_bad_settings(hub, options, named):
    with hub.connect() as cluster:
        with pytest.raises(sw.InvalidInputError, match=named):
            cluster.federation(
                **{"name": "f", "initial": W, "rounds": 1, "clients_per_round": 2, **options}
            )
        with pytest.raises(sw.NotFoundError, match='no federation "f"'):
            cluster.federation("f")


def test_bad_numbers():
    for kind, name, value in [
        (fl.FedAvgM, "momentum", 1),
        (fl.FedAdam, "tau", 0),
        (fl.FedYogi, "betas", (0.9, 1)),
        (fl.TrimmedMean, "trim", 0.5),
        (fl.FedBuff, "buffer_size", 0),
        (fl.FedProx, "mu", -1),
        (fl.Oort, "alpha", -1),
    ]:
        with pytest.raises(sw.InvalidInputError, match=name):
            kind(**{name: value})


def test_opening_again_needs_the_same_form_and_handles_can_be_copied(single):
    federation = single.federation("f", W, rounds=1, clients_per_round=1)
    for initial, options, named in [
        ({"w": [0.0, 0]}, {}, r"\[1\]\), not .*\[2\]"),
        (W, {"strategy": fl.Median()}, "FedAvg, not Median"),
        (W, {"upload": "int8"}, "upload"),
    ]:
        with pytest.raises(sw.InvalidInputError, match=named):
            single.federation("f", initial, rounds=1, clients_per_round=1, **options)
    token = federation.enroll("a")
    assert {
        pickle.loads(pickle.dumps(federation)).enroll("a"),
        copy.copy(federation).enroll("a"),
    } == {token}
    if not (child := os.fork()):
        os._exit(federation.enroll("a") != token)
    assert (os.waitpid(child, 0)[1], federation.model()["w"]) == (0, 0)


def test_a_model_over_the_budget_is_refused(serve):
    with sw.connect(serve("--max-memory", "64MiB").address) as cluster:
        for name in "abcd":
            cluster.federation(name, W, rounds=1, clients_per_round=1).close()
        with pytest.raises(sw.MemoryFullError, match="max-memory"):
            cluster.federation("f", {"w": [0.0] * 2_000_000}, rounds=1, clients_per_round=1)


def test_the_commands(hub):
    with hub.connect() as cluster:
        federation = cluster.federation("f", W, rounds=3, clients_per_round=1)
        token = shardwell("federation", "enroll", "f", "a", env=hub.env).stdout
        with clients(hub.address, federation, {"a": adding(1)}):
            fl.Client(hub.address, "a", token=token).close()
            assert len(list(federation.rounds())) == 3
            status = shardwell("status", env=hub.env).stdout
            assert re.search(
                r'"f", finished: 3 of 3 rounds; 0 of 1 .*\n(.*\n){3}3 +1 +0 +0.3333', status
            )
            assert cluster.status()["federations"][0]["history"][1] == {
                "number": 2,
                "counted": 1,
                "dropped": 0,
                "loss": 0.5,
            }
            done = [shardwell("federation", "revoke", "f", "a", env=hub.env) for _ in "12"]
            assert ([it.returncode for it in done], "not enrolled" in done[1].stderr) == (
                [0, 1],
                True,
            )


@pytest.mark.parametrize(
    ("flags", "least"),
    [
        ("--secure", 94),
        ("--simulate --strategy median --garbage 2", 77),
        ("--simulate --strategy scaffold --rounds 20", 90),
        ("--simulate --personal --lora --rounds 20", 85),
        ("--simulate --clients 300 --rounds 12 --noise 1 --adaptive", 50),
    ],
)
def test_the_example(flags, least):
    done = run(sys.executable, ROOT / "examples/digits.py", *flags.split())
    assert done.returncode == 0, done.stderr
    federated, central = map(float, re.findall(r"([\d.]+)%", done.stdout.splitlines()[-1]))
    assert (central > 95, federated > least) == (True, True), done.stdout

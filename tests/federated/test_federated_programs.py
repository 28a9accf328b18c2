"""Evaluations, strategies in Python, and simulations."""

import shutil
import threading

import numpy as np
import pytest
from federating import adding, clients
from support import ROOT, free_address, shardwell

import shardwell as sw
from shardwell import federated as fl

W = {"w": [0.0]}


def learner(task):
    if task.is_evaluation:
        own = int(task.client)
        return task.score(own + 1, {"w": task.model["w"][0], "own": own + task.config.get("k", 0)})
    return task.submit({"w": task.model["w"] + 1}, 1)


def test_an_evaluation_moves_nothing(hub):
    with hub.connect() as cluster:
        options = {"rounds": 2, "clients_per_round": 1, "strategy": fl.FedAvgM(momentum=0.5)}
        federation = cluster.federation("f", W, **options)
        with clients(hub.address, federation, dict.fromkeys("012", learner)):
            scores = [
                federation.evaluate(),
                *(federation.evaluate() for _ in federation.rounds(finish=False)),
            ]
            assert [(it.number, it.metrics["w"]) for it in scores] == [(0, 0), (1, 1), (2, 2.5)]
            assert (scores[2].metrics["own"], scores[2].results["1"]) == (
                8 / 6,
                (2, {"w": 2.5, "own": 1}),
            )
            some = federation.evaluate(clients=["2"], config={"k": 5})
            assert (some.counted, some.metrics) == (["2"], {"w": 2.5, "own": 7})
            assert cluster.status()["federations"][0]["evaluations"][1]["metrics"]["w"] == 1
            assert 'after round 2: "own" 7.0000' in shardwell("status", env=hub.env).stdout
            for options, why in [
                ({"clients": ["x"]}, "not enrolled"),
                ({"bounds": {"w": (0, 1)}}, "with privacy"),
            ]:
                with pytest.raises(sw.InvalidInputError, match=why):
                    federation.evaluate(**options)
            assert list(federation.rounds()) == []
            with pytest.raises(sw.InvalidInputError, match="told to finish"):
                federation.evaluate()


def test_a_client_that_trains_in_an_evaluation_is_refused(hub):
    def unaware(task):
        with pytest.raises(sw.InvalidInputError, match=r"takes task\.score"):
            task.submit(task.model, 1)

    with hub.connect() as cluster:
        federation = cluster.federation("f", W, rounds=1, clients_per_round=2)
        with clients(hub.address, federation, {"0": learner, "old": unaware}):
            assert "it is an evaluation" in federation.evaluate().reasons["old"]


def test_breaking_off_at_the_last_round_lets_the_clients_finish(hub):
    with hub.connect() as cluster:
        federation = cluster.federation("f", W, rounds=1, clients_per_round=1)
        client = fl.Client(hub.address, "f", token=federation.enroll("0"))
        (running := threading.Thread(target=client.run, args=(learner,))).start()
        next(federation.rounds())
        running.join(20)
        assert not running.is_alive()
        federation.close()


def test_fedbuffs_clients_go_on_through_evaluations():
    done = fl.simulate(learner, W, clients=6, rounds=12, strategy=fl.FedBuff(2), evaluate_every=3)
    assert [(len(it.counted), it.dropped) for it in done.rounds] == [(2, [])] * 12
    assert [it.number for it in done.evaluations] == [3, 6, 9, 12]
    assert done.evaluations[-1].metrics["w"] == pytest.approx(done.model["w"][0])


# Each client minimizes its own quadratic. The best of their sum is where FedAvg does not go.
CURVATURES, CENTRES, LR, STEPS = np.array([1.0, 4, 9]), np.array([9.0, -3, 1]), 0.05, 10


def scaffold_client(task):
    at, start = int(task.client), task.model["w"]
    shared, own = task.extra.get("c", 0), task.state.get("c", 0)
    w = start
    for _ in range(STEPS):
        w = w - LR * (CURVATURES[at] * (w - CENTRES[at]) + shared - own)
    if not task.extra:
        return task.submit({"w": w}, 1)
    change = (start - w) / (STEPS * LR) - shared
    if task.submit({"w": w}, 1, extra={"c": change}):
        task.state["c"] = own + change
    return None


class Scaffold(fl.Strategy):
    c = np.zeros(1)

    def extra(self, round, model):
        return {"c": self.c}

    def aggregate(self, round, model, updates):
        total = count = 0
        for update in updates:
            total, count = total + update.model["w"], count + 1
            self.c = self.c + update.extra["c"] / len(CENTRES)
        return {"w": total / count}

    def state_dict(self):
        return {"c": self.c}

    def load_state_dict(self, state):
        self.c = state["c"]


def test_scaffold_finds_what_fedavg_misses():
    best, options = np.average(CENTRES, weights=CURVATURES), {"clients": 3, "rounds": 60}
    plain = fl.simulate(scaffold_client, {"w": np.zeros(1)}, **options)
    done = fl.simulate(
        scaffold_client, {"w": np.zeros(1)}, **options, clients_per_round=2, strategy=Scaffold()
    )
    assert (done.model["w"], abs(plain.model["w"] - best) > 0.1) == (
        pytest.approx(best, abs=1e-5),
        True,
    )


def test_a_strategy_outlives_its_own_error_its_coordinator_and_its_driver(serve, tmp_path):
    address, initial = free_address(), {"w": np.zeros(1)}
    options = {"rounds": 5, "clients_per_round": 3, "checkpoint": tmp_path / "run"}
    servers, faults = [serve("--storage", tmp_path, listen=address)], {2: "raise", 3: "kill"}

    def client(task):
        task.submit({"w": task.model["w"] + task.extra["c"]}, 1, extra={"c": [3.0]})

    class Faulty(Scaffold):
        def aggregate(self, round, model, updates):
            self.c = self.c + (first := next(updates)).extra["c"] / 3
            if (fault := faults.pop(round, None)) == "raise":
                raise ZeroDivisionError
            if fault == "kill":
                servers[0].kill()
                servers.append(serve("--storage", tmp_path, listen=address))
            return super().aggregate(round, first.model, updates)

    federation = sw.connect(address).federation("f", initial, strategy=Faulty(), **options)
    with clients(address, federation, dict.fromkeys("012", client)):
        with pytest.raises(ZeroDivisionError):
            list(federation.rounds())
        assert [next(federation.rounds()).number for _ in "23"] == [2, 3]
        with pytest.raises(sw.InvalidInputError, match="give it again as strategy="):
            next(sw.connect(address).federation("f").rounds())
        assert len(list(sw.connect(address).federation("f", strategy=Scaffold()).rounds())) == 2
        assert (federation.model()["w"], faults) == (0 + 3 + 6 + 9 + 12, {})


@pytest.mark.parametrize("upload", ["float32", "float16"])
def test_a_function_gets_updates_within_the_limits(upload):
    seen = []

    def client(task):
        big = np.full(700_000, task.extra["x"])
        task.submit(
            {"w": task.model["w"] + task.config["by"], "n": 3}, 50, {"m": 1}, extra={"big": big}
        )

    def best(round, model, updates):
        [update] = updates
        seen.append((update.client, update.examples, update.metrics, update.extra["big"][-1]))
        return {"w": update.model["w"], "n": model["n"] + 0.6}

    with sw.local_cluster() as local, local.connect() as cluster:
        options = {"strategy": best, "max_norm": 2, "max_examples": 7, "upload": upload}
        federation = cluster.federation(
            "f", {**W, "n": 0}, rounds=2, clients_per_round=1, **options
        )
        with clients(local.address, federation, {"a": client}):
            list(
                federation.rounds(
                    config=lambda it: {"by": [1, 9][it - 1]}, extra=lambda it: {"x": it}
                )
            )
            assert federation.model() == {"w": pytest.approx(3, abs=1e-3), "n": 2}
    assert seen == [("a", 7, {"m": 1}, 1), ("a", 7, {"m": 1}, 2)]


def test_extra_arrays_that_nobody_would_read_are_refused():
    with pytest.raises(sw.UnavailableError, match="only a strategy of your own"):
        fl.simulate(lambda task: task.submit(W, 1, extra=W), W, clients=1, rounds=1, retries=0)


def test_a_simulation_is_the_real_thing(hub):
    def client(task):
        task.state["n"] = task.state.get("n", 0) + 1
        task.submit(
            {"w": (task.model["w"] + int(task.client)) / task.state["n"]}, 1 + int(task.client)
        )

    options, calls = {"rounds": 5, "clients_per_round": 3, "strategy": fl.FedAdam()}, []
    done = fl.simulate(
        client, W, clients=8, workers=2, on_round=lambda *it: calls.append(it[0]), **options
    )
    with hub.connect() as cluster:
        federation = cluster.federation("f", W, **options)
        with clients(hub.address, federation, dict.fromkeys("01234567", client)):
            assert list(federation.rounds()) == done.rounds == calls
            assert federation.model()["w"] == pytest.approx(done.model["w"])


@pytest.mark.parametrize("options", [{}, {"secure": fl.SecureAggregation(2)}], ids=str)
def test_a_simulation_raises_what_a_client_does(options):
    def client(task):
        learner(task)
        assert (task.round, task.client) != (2, "3"), "its own"

    with pytest.raises(AssertionError, match="its own"):
        fl.simulate(client, W, clients=5, rounds=3, **options)


def golden(cluster, folder, **more):
    initial = {"w": np.zeros(1), "f": np.int64([2**62 + 1]), "p": np.ones(1, "f4")}
    custom = {"strategy": Scaffold(), "personal": ["p"], "checkpoint": folder / "custom"}
    privacy = fl.Privacy(2, 1, 1e-5, clip_quantile=0.5)
    secret = {
        "privacy": privacy,
        "secure": fl.SecureAggregation(2),
        "checkpoint": folder / "secret",
    }
    return [
        cluster.federation(name, initial, rounds=2, clients_per_round=2, keep=1, **options, **more)
        for name, options in [("custom", custom), ("secret", secret)]
    ]


def golden_client(task):
    assert task.config.get("late", False) == (task.round == 2)
    extra = {"extra": {"c": [3.0]}} if task.extra else {}
    task.submit({"p": [1], "w": task.model["w"] + 2 + task.extra.get("c", 0)}, 1, **extra)


def make_golden(local, folder):
    for federation in golden(cluster := local.connect(), folder):
        with clients(local.address, federation, dict.fromkeys("ab", golden_client)):
            next(federation.rounds())
    golden(cluster, folder, config={"late": True})


def test_the_golden_federations_go_on(hub, tmp_path):
    assert fl.load_model(ROOT / "tests/golden/federation-1") == {"w": 2, "n": 7}
    with hub.connect() as cluster:
        custom, secret = golden(
            cluster, shutil.copytree(ROOT / "tests/golden/federation-2", tmp_path / "run")
        )
        assert (secret.releases, secret.clip_norm != 1) == ([(1, 2, 1)], True)
        secret.close()
        with clients(hub.address, custom, dict.fromkeys("ab", golden_client)):
            assert [it.number for it in custom.rounds()] == [2]
            assert custom.model() == {"w": 6, "f": 2**62 + 1, "p": 1}


def test_a_second_loop_over_the_updates_is_refused():
    def twice(round, model, updates):
        total = sum(it.examples for it in updates)
        return {"w": sum(it.model["w"] * it.examples / total for it in updates)}

    with pytest.raises(sw.InvalidInputError, match="updates once"):
        fl.simulate(adding(1), {"w": [0.0]}, clients=2, rounds=1, strategy=twice)


def test_an_evaluation_below_the_threshold_is_refused_at_once(single):
    options = {"rounds": 1, "clients_per_round": 2, "secure": fl.SecureAggregation(2)}
    with pytest.raises(sw.InvalidInputError, match="at least 2 clients, not 1"):
        single.federation("f", {"w": [0.0]}, **options).evaluate(clients=["a"])


@pytest.mark.parametrize(
    "options", [{"selector": lambda *_: {}}, {"clients_per_round": 3, "min_clients": 3}]
)
def test_a_simulation_does_not_wait_for_clients_that_cannot_come(options):
    with pytest.raises(sw.InvalidInputError, match="a round needs"):
        fl.simulate(adding(1), W, clients=2, rounds=1, **options)

"""Secure aggregation among real clients. The simulation in `crates/control` has more faults."""

import struct
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from federating import adding, clients, federate, sending
from frames import Raw, frame, message
from proxy import Proxy
from support import free_address, wait_for

import shardwell as sw
from shardwell import federated as fl

W = {"w": [0.0]}
TWO = fl.SecureAggregation(threshold=2)


@pytest.mark.parametrize(
    "options", [{}, {"max_norm": 80, "max_examples": 500, "strategy": fl.FedAdam()}], ids=str
)
def test_it_gives_what_a_plain_round_does(options):
    initial = {"w": np.zeros((3, 3000), "f4"), "bn.running_var": np.ones(5, "f4"), "n": 0}

    def client(task):
        random = np.random.default_rng([int(task.client), task.round])
        examples = [1, 10**6, 37, 10**6, 2][int(task.client)]
        metrics = {
            "loss": 1e9 * random.random(),
            "auc": np.nan if task.client == "1" else 0.5,
            task.client: 1,
        }
        if task.is_evaluation:
            return task.score(examples, metrics)
        model = {name: it + 10 * random.random(np.shape(it)) for name, it in task.model.items()}
        return task.client == str(task.round) or task.submit(model, examples, metrics)

    plain, secure = (
        fl.simulate(client, initial, clients=5, rounds=3, evaluate_every=3, **options, **more)
        for more in ({}, {"secure": fl.SecureAggregation(3)})
    )
    for name in initial:
        np.testing.assert_allclose(secure.model[name], plain.model[name], rtol=0, atol=1e-5)
    for ours, theirs in zip(
        secure.rounds + secure.evaluations, plain.rounds + plain.evaluations, strict=True
    ):
        assert (ours.counted, ours.examples, ours.results) == (theirs.counted, theirs.examples, {})
        assert ours.metrics == pytest.approx({it: theirs.metrics[it] for it in ("loss", "auc")})


def test_many_clients_have_few_neighbours_and_may_drop_out():
    def client(task):
        if int(task.client) % 5:
            task.submit({"w": [int(task.client)]}, 1)

    done = fl.simulate(client, W, clients=120, rounds=1, retries=0, secure=fl.SecureAggregation(96))
    assert (done.model["w"], len(done.rounds[0].dropped)) == (60, 24)


def test_nothing_of_an_update_crosses_in_clear(hub):
    secret = struct.unpack("<f", b"SEC?")[0]

    def work(task):
        with pytest.raises(sw.InvalidInputError, match=r"4\.242e3"):
            task.submit({"w": np.zeros(5000), "running_var": -4242}, 1)
        if task.client != "c":
            task.submit({"w": np.full(5000, secret), "running_var": 1}, 0x7A7A7A, {"loss": secret})

    with hub.connect() as cluster, Proxy(hub.address) as proxy:
        initial = {"w": np.zeros(5000, "f4"), "running_var": 1.0}
        federation = cluster.federation("f", initial, rounds=1, clients_per_round=3, secure=TWO)
        with clients(proxy.address, federation, dict.fromkeys("abc", work)):
            [round] = federation.rounds()
            assert (round.examples, set(federation.model()["w"])) == (2 * 0x7A7A7A, {secret})
    told = [b"SEC?", struct.pack("<d", secret), b"4.242", message(f5=0x7A7A7A), bytes(64)]
    assert ([it for it in told if it in proxy.sent], round.dropped) == ([], ["c"])


def test_below_the_threshold_it_fails_and_reveals_nothing(hub):
    counted = []
    works = {name: lambda task: counted.append(adding(1)(task)) for name in "ab"} | {
        "c": lambda _: None
    }
    with hub.connect() as cluster:
        options = {"secure": fl.SecureAggregation(3), "retries": 1}
        federation = cluster.federation("f", W, rounds=1, clients_per_round=3, **options)
        with clients(hub.address, federation, works):
            with pytest.raises(
                sw.UnavailableError, match=r"threshold=3 in 2 attempts.* 2 updates came"
            ):
                next(federation.rounds())
            assert federation.model()["w"] == 0
    assert counted == [False] * 4


def test_overflow_is_refused_and_a_masked_update_is_sent_once(hub):
    def work(task):
        for model, examples, metrics in [([1e6], 10**6, {}), ([0], 1, {"loss": 1e30})]:
            with pytest.raises(sw.InvalidInputError, match="would overflow"):
                task.submit({"w": model}, examples, metrics)
        assert task.submit({"w": [2.7e5]}, 10**6)
        with pytest.raises(sw.InvalidInputError, match="only once"):
            task.submit({"w": [1]}, 1)

    assert federate(hub, W, dict.fromkeys("ab", work), secure=TWO)[1]["w"] == 2.7e5


@pytest.mark.parametrize("options", [{}, {"secure": TWO}], ids=str)
def test_a_client_can_insist(hub, options):
    with hub.connect() as cluster, ThreadPoolExecutor() as pool:
        federation = cluster.federation("f", W, rounds=1, clients_per_round=3, **options)
        wary = fl.Client(
            hub.address, "f", token=federation.enroll("c"), secure=fl.SecureAggregation(3)
        )
        with clients(hub.address, federation, dict.fromkeys("ab", sending([1]))):
            round = pool.submit(next, federation.rounds())
            with pytest.raises(sw.InvalidInputError, match=r"insists .* threshold of 3"):
                next(wary.tasks())
            assert "insists" in round.result().reasons["c"]
            wary.close()


def test_a_client_that_sends_no_keys_is_dropped(hub):
    with hub.connect() as cluster, ThreadPoolExecutor() as pool:
        federation = cluster.federation(
            "f", W, rounds=1, clients_per_round=3, secure=TWO, deadline=1e6
        )
        with (
            Raw(hub.address, federation.enroll("c")) as raw,
            clients(hub.address, federation, dict.fromkeys("ab", adding(4))),
        ):
            round = pool.submit(next, federation.rounds())
            ask = frame(message(f45=message(f1=message(f2=b"f", f3=b"{}", f6=1000))))
            wait_for(lambda: b"float32" in raw.ask(ask))
            raw.socket.shutdown(2)
            assert (round.result().reasons, federation.model()["w"]) == (
                {"c": "it was disconnected"},
                4,
            )


def test_broken_connections_and_a_killed_coordinator_change_nothing(serve, tmp_path):
    address, killed = free_address(), threading.Lock()
    servers = [serve("--storage", tmp_path, listen=address)]

    def work(task):
        if task.round == 3 and killed.acquire(False):
            servers[0].kill()
            servers.append(serve("--storage", tmp_path, listen=address))
        task.submit({"w": task.model["w"] + ord(task.client)}, 1)

    options = {
        "rounds": 6,
        "clients_per_round": 3,
        "secure": fl.SecureAggregation(3),
        "checkpoint": tmp_path / "run",
    }
    federation = sw.connect(address).federation("f", {"w": np.zeros(200_000, "f4")}, **options)
    with (
        Proxy(address, cuts=0.03) as proxy,
        clients(proxy.address, federation, dict.fromkeys("abc", work)),
    ):
        assert (len(list(federation.rounds())), set(federation.model()["w"])) == (6, {6 * 98})
    assert (killed.locked(), proxy.cut_requests > 0) == (True, True)

"""What a federation keeps when it is opened again, and when a round is made again."""

import numpy as np
import pytest
import torch
from federating import adding, clients
from support import etcd, free_address

import shardwell as sw
from shardwell import federated as fl

W = {"w": [0.0]}
ONE = {"rounds": 3, "clients_per_round": 1}


@pytest.mark.parametrize("options", [{}, {"secure": fl.SecureAggregation(2)}], ids=str)
def test_a_round_that_is_made_again_takes_its_clients_back(options):
    seen, away = [], [2]

    def client(task):
        if task.client == "1" and task.round in away:
            return away.clear()
        state = task.state.setdefault("c", {"array": np.zeros(1), "tensor": torch.zeros(1)})
        if task.client == "0":
            seen.append([task.round, *(it.item() for it in (*state.values(), task.model["own"]))])
        if task.submit({**task.model, "own": task.model["own"] + 1}, 1):
            state["array"] += 1
            state["tensor"] += 1

    initial = {**W, "own": [0.0]}
    fl.simulate(client, initial, clients=2, min_clients=2, rounds=3, personal=["own"], **options)
    assert [seen[0], *seen[-2:]] == [[1, 0, 0, 0], [2, 1, 1, 1], [3, 2, 2, 2]]


def test_a_selector_of_ones_own_is_not_forgotten(single):
    single.federation("f", W, **ONE, selector=lambda *_: {})
    for again in (single.federation("f"), single.federation("f", W, rounds=4)):
        with pytest.raises(sw.InvalidInputError, match="selector of your own"):
            next(again.rounds())


def test_a_setting_that_needs_a_close_says_what_that_loses(single, tmp_path):
    single.federation("f", W, **ONE)
    with pytest.raises(sw.InvalidInputError, match=r"checkpoint cannot change.*discards its model"):
        single.federation("f", W, checkpoint=tmp_path)


def test_a_missing_checkpoint_does_not_begin_the_run_anew(serve, tmp_path):
    address, flags = free_address(), ("--data", tmp_path / "data", "--storage", tmp_path)
    server, cluster, run = serve(*flags, listen=address), sw.connect(address), tmp_path / "run"
    cluster.federation("f", W, **ONE, checkpoint=run).set_model({"w": [7.0]})
    server.kill()
    run.rename(tmp_path / "away")
    serve(*flags, listen=address)
    for given in ({}, {"initial": W, **ONE}, {"initial": W, **ONE, "checkpoint": run}):
        with pytest.raises(sw.InvalidInputError, match=r"its checkpoint .* is missing"):
            cluster.federation("f", **given)
    (tmp_path / "away").rename(run)
    assert cluster.federation("f").model()["w"] == 7


def test_with_replicas_a_successor_resumes_from_a_checkpoint_by_itself(serve, tmp_path):
    with etcd(tmp_path) as store:
        flags = "--etcd", store.url, "--servers", 3, "--replicas", 2, "--storage", tmp_path
        servers = [serve(*flags) for _ in range(3)]
        cluster = sw.connect(",".join(it.address for it in servers), timeout=30)
        cluster.federation("f", W, **ONE, checkpoint=tmp_path / "run").set_model({"w": [7.0]})
        leader = cluster.status()["coordinator"]
        next(it for it in servers if it.address == leader).kill()
        assert cluster.federation("f").model()["w"] == 7


def test_an_earlier_round_is_read_past_a_damaged_one(hub, tmp_path):
    with hub.connect() as cluster:
        federation = cluster.federation("f", W, **ONE, checkpoint=tmp_path)
        with clients(hub.address, federation, {"a": adding(1)}):
            list(federation.rounds())
    files = [it for it in (tmp_path / "rounds").rglob("*") if it.is_file()]
    max(files, key=lambda it: it.stat().st_mtime_ns).write_bytes(b"x")
    assert fl.load_model(tmp_path, round=2)["w"] == 2
    for round in (None, 3):
        with pytest.raises(sw.CorruptCheckpointError):
            fl.load_model(tmp_path, round=round)

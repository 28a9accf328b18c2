"""Edges' ids, times and features, through changes, saves and faults."""

import datetime
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest
from durable import connect, kill_all
from edge_model import KIND, Model, all_edges
from fleet import settled
from support import ROOT, kill, usage

import shardwell as sw

BUYS = ("user", "buys", "item")


@pytest.mark.parametrize("seed", range(4))
def test_it_agrees_with_a_list_through_incremental_saves(cluster, single, tmp_path, seed):
    in_edges = seed % 2 == 0
    model = Model(cluster.graph("g", in_edges=in_edges), seed)
    directions = ["out", "in"][: 1 + in_edges]
    for turn in range(40):
        model.change()
        model.check(directions=directions)
        if turn % 3 == 0:
            cluster.save(tmp_path, incremental=True)
        if turn % 12 == 9:
            single.restore(tmp_path)
            model.check(single.graph("g"), directions)
        if turn == 21:
            model.graph.clear()
            cluster.restore(tmp_path)


@pytest.mark.parametrize("replicas", [1, 2])
def test_they_outlive_their_first_servers(single, tmp_path, replicas):
    with sw.local_cluster(2, replicas=replicas) as local, local.connect() as cluster:
        model = Model(cluster.graph("g", in_edges=True), 0, nodes=2000, most=1500)
        for _ in range(2):
            for _ in range(6):
                model.change()
                cluster.save(tmp_path, incremental=True)
            local.add_server()
            settled(cluster, 3)
            kill(local.pids[0]) if replicas == 2 else local.drain_server(0)
            model.add()
            model.check()
            settled(cluster, 2)
        cluster.save(tmp_path, incremental=True)
    single.restore(tmp_path)
    model.check(single.graph("g"))


@pytest.mark.parametrize("env", [{}, {"SHARDWELL_SPILL_ALL": "1"}], ids=["hot", "cold"])
def test_they_outlive_restarts(node, env):
    servers = [node("--servers", 2, env=env)]
    servers.append(node("--join", servers[0].address, env=env))
    with connect(servers) as cluster:
        model = Model(cluster.graph("g", in_edges=True), 1, nodes=500, most=2000)
        for _ in range(3):
            for _ in range(8):
                model.change()
            kill_all(servers)
            for server in servers:
                server.start()
            model.add()
            model.check()


def test_an_incremental_save_grows_with_the_change(single, tmp_path):
    def size():
        return sum(it.stat().st_size for it in tmp_path.rglob("*") if it.is_file())

    graph, random = single.graph("g"), np.random.default_rng(0)
    graph.add_edges(*random.integers(50_000, size=(2, 1_000_000)), times=np.arange(1_000_000))
    single.save(tmp_path)
    full = size()
    graph.add_edges(*random.integers(50_000, size=(2, 1000)), times=7)
    graph.remove_edges(before=500)
    single.save(tmp_path, incremental=True)
    assert size() - full < full // 100
    expected = [np.sort(it).tobytes() for it in next(graph.edges(batch_size=2**21))]
    single.drop("g")
    single.restore(tmp_path)
    found = next(single.graph("g").edges(batch_size=2**21))
    assert [np.sort(it).tobytes() for it in found] == expected


def test_clients_that_add_at_once_get_ids_of_their_own(local, graph):
    def add(client):
        with local.connect() as cluster:
            own = cluster.graph("g")
            for turn in range(15):
                own.add_edges([client] * 7, range(7), features={"who": [100 * client + turn] * 7})

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(add, range(4)))
    [edges] = graph.edges()
    assert sorted(edges.edge_ids) == list(range(420))
    assert (graph.features("who", edges.edge_ids, edge_type=KIND) // 100 == edges.src).all()


def test_a_graph_pays_only_for_its_columns(single):
    ends, sizes = np.random.default_rng(0).integers(5000, size=(2, 500_000)), []
    for name, columns in enumerate([{}, {"edge_ids": np.arange(500_000)}, {"times": 1}]):
        (graph := single.graph(f"g{name}")).add_edges(*ends, **columns)
        sizes.append(usage(single, graph)["bytes"] / 500_000)
    assert np.diff(sizes) == pytest.approx([8, 8], abs=3)
    assert next(single.graph("g0").edges()).edge_ids is None


@pytest.mark.parametrize(
    ("call", "why"),
    [
        (lambda g: g.add_edges([1], [2]), "times"),
        (lambda g: g.add_edges([1], [2], times=[1.5]), "no whole number"),
        (lambda g: g.add_edges([1], [2], times=np.float32([1.7e9])), "no whole number"),
        (lambda g: g.add_edges([1], [2], times=[1, 2]), "2 times"),
        (lambda g: g.add_edges([1], [2], times=np.array(["NaT"], "M8[s]")), "no date"),
        (lambda g: g.add_edges([1, 1], [2, 2], times=0, edge_ids=[9, 9]), "id 9 is given twice"),
        (lambda g: g.add_edges([1], [2], times=0, edge_ids=[0]), "already has the id 0"),
        (lambda g: g.add_edges([1], [2], times=0, features={"x": [[1, 2]]}), "shape"),
        (lambda g: g.add_edges([1], [2], [1_700_000_001], times=0), "give times as times="),
        (lambda g: g.add_edges([1], [2], times=0, edge_type=BUYS), "times"),
        (lambda g: g.set_features("x", [0], [1.0], edge_type=BUYS), "ids"),
        (lambda g: g.remove_edges(edge_ids=[0], edge_type=BUYS), "have no ids"),
        (lambda g: g.remove_edges(before=9, edge_type=BUYS), "have no times"),
        (lambda g: g.remove_edges(before=pd.Timestamp("1990")), "plain numbers"),
        (lambda g: g.sample_subgraph([1], [1], times=[datetime.date.today()]), "plain numbers"),
        (lambda g: g.random_walks([1], 2, times=5, window=datetime.timedelta(1)), "plain numbers"),
        (lambda g: g.remove_edges([1], [2], before=9), "only before"),
        (lambda g: g.sample_neighbors([1], 1, times=0, edge_type=BUYS), "have no times"),
        (lambda g: g.sample_neighbors([1], 1, strategy="last"), "need times"),
    ],
)
def test_a_wrong_call_changes_nothing(graph, call, why):
    graph.add_edges([1], [2], times=[5], features={"x": [0.5]})
    graph.add_edges([1], [2], edge_type=BUYS)
    with pytest.raises(sw.InvalidInputError, match=why):
        call(graph)
    assert (all_edges(graph), all_edges(graph, BUYS)) == ([(1, 2, 1, 5, 0)], [(1, 2, 1)])
    assert graph.features("x", [0], edge_type=KIND) == 0.5


def test_an_edge_that_is_not_there_gets_no_feature(graph):
    graph.add_edges([1], [2], edge_ids=[7])
    with pytest.raises(sw.NotFoundError, match="8"):
        graph.set_features("x", [7, 8], [1, 2], edge_type=KIND)
    assert graph.feature_types(edge_type=KIND) == {}


def test_dates_are_nanoseconds(graph):
    day, nanos = datetime.date(2001, 1, 2), 978_393_600 * 10**9
    paris = pd.Series(pd.to_datetime(["2001-01-02 01:00"])).dt.tz_localize("Europe/Paris")
    for times in ([day], np.array([day], "M8[D]"), paris, paris[0], pd.to_datetime([day])):
        graph.add_edges([1], [2], times=times)
    assert {it[3] for it in all_edges(graph)} == {nanos}
    later = day + datetime.timedelta(2)
    found = [
        graph.sample_neighbors([1], -1, times=later, window=datetime.timedelta(it)) for it in (1, 2)
    ]
    assert [len(it.ids) for it in found] == [0, 5]
    with pytest.raises(sw.InvalidInputError, match="look like seconds"):
        graph.sample_neighbors([1], -1, times=nanos // 10**9)


def test_types_and_features_are_listed_and_dropped(graph):
    graph.add_edges(
        [1, 2], [3, 3], features={"stars": np.int8([4, 5]), "note": ["a", "b"]}, edge_type=BUYS
    )
    graph.add_edges([1], [2], edge_type=(knows := ("user", "knows", "user")))
    graph.set_features("x", [1], np.zeros((1, 2, 3), "f2"), node_type="user")
    assert (graph.node_types, graph.edge_types) == (["user", "item"], [BUYS, knows])
    assert graph.feature_types(node_type="user") == {"x": sw.FeatureType("float16", (2, 3), False)}
    assert graph.has_nodes([3, 1], node_type="item").tolist() == [True, False]
    graph.drop_feature("stars", edge_type=BUYS)
    assert graph.feature_types(edge_type=BUYS) == {"note": sw.FeatureType("str", (), True)}
    graph.set_features("stars", [1], [0.5], edge_type=BUYS)
    assert graph.features("stars", [0, 1], edge_type=BUYS, default=9).tolist() == [9, 0.5]
    graph.drop_type(node_type="item")
    assert (graph.node_types, graph.edge_types) == (["user"], [knows])
    graph.add_edges([1], [4], edge_type=BUYS)
    assert (all_edges(graph, BUYS), graph.feature_types(edge_type=BUYS)) == ([(1, 4, 1)], {})
    graph.drop_type(edge_type=knows)
    assert (graph.edge_types, graph.num_nodes(node_type="user")) == ([BUYS], 2)
    with pytest.raises(sw.NotFoundError, match="stars"):
        graph.drop_feature("stars", edge_type=BUYS)


def test_clearing_forgets_columns_and_features(graph):
    graph.add_edges([1], [2], times=[5], features={"e": [[1, 2]]})
    graph.set_features("x", [1], np.zeros((1, 4)))
    graph.clear()
    graph.set_features("x", [1], np.ones((1, 8)))
    graph.add_edges([3], [4], features={"e": ["text"]})
    assert (all_edges(graph), graph.features("x", [1]).shape) == ([(3, 4, 1, 0)], (1, 8))


def test_edges_come_in_batches(graph):
    graph.add_edges(src := np.arange(150_000) // 3, np.arange(150_000), times=-src)
    batches = list(graph.edges(batch_size=40_000))
    assert max(len(it.src) for it in batches) == 40_000
    assert all((it.src == it.dst // 3).all() and (it.times == -it.src).all() for it in batches)
    assert (np.sort(np.concatenate([it.edge_ids for it in batches])) == np.arange(150_000)).all()


def make_golden(cluster, folder):
    import torch
    from torch_geometric.data import Data

    from shardwell.pyg import from_data

    index, times = torch.tensor([[0, 1, 2], [1, 2, 0]]), torch.tensor([30, 10, 20])
    data = Data(torch.eye(4), index, torch.tensor([[1.0], [2], [3]]), t=times, name="golden")
    graph = from_data(cluster, "g", data)
    cluster.save(folder)
    graph.add_edges([0], [2], [0.5], times=[40], features={"edge_attr": [[4]]})
    graph.remove_edges(edge_ids=[1])
    cluster.save(folder, incremental=True)


def test_the_golden_checkpoint_of_edges_with_columns(cluster):
    from shardwell.pyg import to_data

    cluster.restore(ROOT / "tests/golden/graph-4")
    (graph := cluster.graph("g")).add_edges([1], [1], times=0, features={"edge_attr": [[5]]})
    data = to_data(graph)
    assert data.edge_index.tolist() == [[0, 2, 0, 1], [1, 0, 2, 1]]
    assert (data.e_id.tolist(), data.t.tolist()) == ([0, 2, 3, 4], [30, 20, 40, 0])
    assert (data.edge_attr.flatten().tolist(), data.name) == ([1, 3, 4, 5], "golden")
    assert (data.edge_weight.tolist(), data.x.tolist()) == ([1, 1, 0.5, 1], np.eye(4).tolist())

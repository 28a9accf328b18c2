"""What the loaders and `from_data` do that PyG cannot be the oracle for."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from edge_model import all_edges
from torch.testing import assert_close
from torch_geometric.data import Data
from torch_geometric.nn import GraphSAGE

import shardwell as sw
from shardwell.pyg import GraphStore, LinkNeighborLoader, NeighborLoader, from_data, to_data

RATES, RATED_BY = ("user", "rates", "film"), ("film", "rev_rates", "user")


def random_data():
    torch.manual_seed(0)
    return Data(torch.randn(80, 4), torch.randint(80, (2, 400)), torch.randn(400, 2))


def test_labels_go_with_the_order_of_adding_or_are_refused(graph):
    users, films, stars = [3, 1, 2, 1], [10, 30, 10, 20], torch.tensor([5.0, 1, 2, 4])
    graph.add_edges(users, films, edge_type=RATES)
    with pytest.raises(sw.InvalidInputError, match="which label or time is whose"):
        LinkNeighborLoader(graph, [1], RATES, stars)
    graph.clear()
    graph.add_edges(users, films, times=0, edge_type=RATES)
    graph.add_edges(films, users, edge_type=RATED_BY)
    [batch] = LinkNeighborLoader(graph, [1], RATES, stars, batch_size=4)
    row, col = batch[RATES].edge_label_index
    assert (batch["user"].n_id[row].tolist(), batch["film"].n_id[col].tolist()) == (users, films)
    assert torch.equal(batch[RATES].edge_label, stars)


@pytest.mark.parametrize(
    "options", [{}, {"weighted": True}, {"time_attr": "time", "edge_label_time": [9] * 40}]
)
def test_a_link_is_left_out_before_the_draw(graph, options):
    graph.add_edges([1, 1, 2, 3], [0] * 4, [9, 9, 1, 1], times=0, undirected=True)
    for batch in LinkNeighborLoader(
        graph, [2], [[1] * 40, [0] * 40], exclude_seed_edges=True, **options
    ):
        assert sorted(batch.n_id[batch.edge_index].T.tolist()) == [[2, 0], [3, 0]]


def test_its_reverse_is_left_out_without_being_named(graph):
    graph.add_edges([1, 1], [10, 11], edge_type=RATES)
    graph.add_edges([10, 11], [1, 1], edge_type=RATED_BY)
    [batch] = LinkNeighborLoader(graph, [-1], (RATES, [[1], [10]]), exclude_seed_edges=True)
    assert batch["film"].n_id[batch[RATED_BY].edge_index[0]].tolist() == [11]


def test_a_batch_has_weights_times_and_features(graph):
    graph.add_edges(
        [1, 2], [0, 0], [0.25, 4], times=[7, 3], features={"kind": [5, 6], "s": ["a", "b"]}
    )
    [batch] = NeighborLoader(graph, [-1], [0])
    found = [batch[it].tolist() for it in ("edge_weight", "time", "kind", "e_id")]
    assert (found, batch.s) == ([[0.25, 4], [7, 3], [5, 6], [0, 1]], ["a", "b"])
    [batch] = NeighborLoader(graph, [-1], [0], [8], time_attr="time", window=2)
    assert batch.n_id.tolist() == [0, 1]


def test_layers_can_be_trimmed(cluster):
    model = GraphSAGE(4, 8, 3)
    for batch in NeighborLoader(from_data(cluster, "g", random_data()), [3, 2, 2], batch_size=16):
        counts = {
            f"num_sampled_{it}_per_hop": batch[f"num_sampled_{it}"] for it in ("nodes", "edges")
        }
        assert_close(
            model(batch.x, batch.edge_index, **counts)[:16], model(batch.x, batch.edge_index)[:16]
        )


def test_weights_of_negatives_go_by_the_order_of_ids(graph):
    graph.add_edges([10**15], [-7])
    graph.add_nodes([5])
    negatives = {"mode": "triplet", "amount": 3000, "dst_weight": torch.tensor([0.0, 1, 3])}
    torch.manual_seed(0)
    [batch] = LinkNeighborLoader(graph, [0], neg_sampling=negatives)
    ids, counts = batch.n_id[batch.dst_neg_index].unique(return_counts=True)
    assert (ids.tolist(), counts.tolist()) == ([5, 10**15], pytest.approx([750, 2250], abs=90))


def test_a_refused_edge_index_leaves_the_old_one(graph):
    graph.add_edges([1, 2], [2, 3])
    with pytest.raises(sw.InvalidInputError, match="2 sources for 1 targets"):
        GraphStore(graph).put_edge_index((torch.tensor([1, 2]), torch.tensor([3])), None, "coo")
    assert all_edges(graph) == [(1, 2, 1), (2, 3, 1)]


@pytest.mark.parametrize("kind", ["nodes", "disjoint", "links", "triplets"])
def test_loaders_go_on_while_nodes_are_removed_and_edges_added(graph, kind):
    random, done, ids = np.random.default_rng(0), threading.Event(), np.arange(400)

    def add(least, count):
        src, dst = random.integers(least, 400, (2, count))
        graph.add_edges(src, dst, features={"sum": src + dst})

    def disturb():
        try:
            for node in range(0, 120, 2):
                graph.remove_nodes([node, node + 1])
                add(120, 20)
        finally:
            done.set()

    graph.set_features("x", ids, ids[:, None])
    add(0, 4000)
    links = {"neg_sampling": {"mode": "binary" if kind == "links" else "triplet"}}
    make = NeighborLoader if kind in ("nodes", "disjoint") else LinkNeighborLoader
    options = links if make is LinkNeighborLoader else {"disjoint": kind == "disjoint"}
    loader = make(graph, [4, 4], batch_size=100, shuffle=True, **options)
    with ThreadPoolExecutor() as pool:
        writes = pool.submit(disturb)
        while not done.is_set():
            batch = next(iter(loader))
            batch.validate()
            assert torch.equal(batch.x[:, 0], batch.n_id)
            assert torch.equal(batch.n_id[batch.edge_index].sum(0), batch["sum"])
            assert (sum(batch.num_sampled_nodes), sum(batch.num_sampled_edges)) == (
                batch.num_nodes,
                batch.num_edges,
            )
        writes.result()
    if make is NeighborLoader:
        assert sorted(torch.cat([it.n_id[: it.batch_size] for it in loader])) == list(
            range(120, 400)
        )


def test_a_value_that_is_missing_for_good_raises(graph):
    graph.add_edges([1], [0])
    graph.set_features("x", [0], [[1.0]])
    with pytest.raises(sw.NotFoundError, match="node 1 has no feature 'x'"):
        list(NeighborLoader(graph, [1], [0]))


def test_every_worker_may_convert_the_same_data(local, cluster):
    data = random_data()

    def convert(_):
        with local.connect() as own:
            return from_data(own, "g", data).num_edges()

    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(convert, range(3))) == [400] * 3
    data.x[0] += 1
    with pytest.raises(sw.InvalidInputError, match="does not hold this data"):
        from_data(cluster, "g", data)
    assert_close(to_data(cluster.graph("g")).to_dict(), random_data().to_dict())


def test_attributes_of_every_kind_come_back(cluster):
    data = Data(edge_index=torch.tensor([[0, 1], [1, 2]]), x=torch.randn(3, 2).bfloat16())
    data.title, data.edge_weight = ["a", "b", "é"], torch.tensor([-1.0, 2], dtype=torch.float64)
    data.pair_index, data.info = torch.tensor([[5, 6], [7, 8]]), {"k": 1}
    back = to_data(from_data(cluster, "g", data))
    assert (back.pop("title"), back.pop("info")) == (data.pop("title"), data.pop("info"))
    assert_close(back.to_dict(), data.to_dict(), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("change", "why"),
    [
        ({"edge_index": torch.tensor([[0], [80]]), "edge_attr": None}, "nodes from 80 to 80"),
        ({"model": torch.nn.ReLU()}, "'model' must be made of"),
        ({"x": torch.eye(80).to_sparse()}, "'x' is sparse"),
        ({"edge_attr": torch.randn(400, dtype=torch.complex64)}, "dtype"),
    ],
)
def test_data_that_cannot_be_held_leaves_nothing(cluster, change, why):
    data = random_data()
    for name, value in change.items():
        data[name] = value
    with pytest.raises(sw.InvalidInputError, match=why):
        from_data(cluster, "g", data)
    assert from_data(cluster, "g", random_data()).num_edges() == 400


def test_what_a_converted_graph_lacks_is_refused(cluster):
    graph = from_data(cluster, "g", Data(edge_index=torch.tensor([[0, 1], [1, 2]]), num_nodes=4))
    with pytest.raises(sw.InvalidInputError, match="'edge_weight' is no attribute"):
        NeighborLoader(graph, [1], weight_attr="edge_weight")
    with pytest.raises(sw.NotFoundError, match="no node 4"):
        LinkNeighborLoader(graph, [1], [[0], [4]])
    graph.remove_nodes([0])
    graph.add_nodes([4])
    with pytest.raises(sw.InvalidInputError, match="4 entries, for nodes up to 4"):
        NeighborLoader(graph, [1], torch.arange(4) == 2)


def test_a_conversion_that_was_killed_is_made_again(local, cluster):
    from shardwell.pyg._note import Note

    (left := cluster.graph("g", in_edges=True)).add_edges([1], [2])
    Note(progress=3).write(left)
    with local.connect(timeout=2) as impatient:
        assert_close(
            to_data(from_data(impatient, "g", random_data())).to_dict(), random_data().to_dict()
        )


def test_features_that_outgrow_the_servers_memory_are_converted(tmp_path):
    data = Data(torch.randn(40_000, 256), torch.randint(40_000, (2, 1000)))
    with sw.local_cluster(max_memory="32MiB", data=tmp_path) as local, local.connect() as cluster:
        found = from_data(cluster, "g", data).features("x", range(0, 40_000, 7))
    assert torch.equal(torch.from_numpy(found), data.x[::7])

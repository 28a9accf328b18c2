"""PyG's loaders, with PyG on the whole graph as the oracle, and the graph examples."""

import re

import pytest
import torch
from support import ROOT, shardwell, shared
from torch.testing import assert_close
from torch_geometric.nn import GraphSAGE, HeteroConv, SAGEConv

import shardwell as sw
from shardwell.pyg import FeatureStore, GraphStore, LinkNeighborLoader, NeighborLoader

BIG = 2**61
BUYS, SOLD = ("user", "buys", "item"), ("item", "sold", "user")


@pytest.fixture
def directed(graph):
    torch.manual_seed(0)
    edges, x = torch.randint(50, (2, 120)), torch.randn(60, 4)
    graph.add_edges(*(edges + BIG))
    graph.set_features({"x": x, "y": torch.arange(60)}, torch.arange(60) + BIG)
    return edges, x


@pytest.fixture
def bipartite(graph):
    torch.manual_seed(0)
    edges, x = (
        {BUYS: torch.randint(30, (2, 80))},
        {"user": torch.randn(30, 4), "item": torch.randn(30, 4)},
    )
    edges[SOLD] = edges[BUYS].flip(0)
    for kind, ends in edges.items():
        graph.add_edges(*ends, edge_type=kind)
        graph.set_features("x", range(30), x[kind[0]], node_type=kind[0])
    return edges, x


def test_a_directed_graph_gives_what_pyg_does_on_all_of_it(graph, directed):
    (edges, x), model = directed, GraphSAGE(4, 8, 2)
    batches = list(NeighborLoader(graph, [-1, -1], batch_size=10))
    assert_close(
        torch.cat([model(it.x, it.edge_index)[: it.batch_size] for it in batches]), model(x, edges)
    )
    assert all(torch.equal(it.y, it.n_id - BIG) for it in batches)
    assert (batches[-1].num_nodes, batches[-1].edge_index.shape) == (10, (2, 0))


def test_a_transform_may_give_anything(graph, directed):
    loader = NeighborLoader(graph, [0], batch_size=60, features={}, transform=lambda it: (it, 7))
    assert [(batch.num_nodes, more) for batch, more in loader] == [(60, 7)]


def test_the_feature_store_takes_slices_and_updates(graph, directed):
    store, where = FeatureStore(graph, {"z": "y"}), {"group_name": None, "attr_name": "z"}
    store.update_tensor(torch.tensor([9]), **where, index=torch.tensor([BIG + 2]))
    assert store.get_tensor(**where, index=slice(1, 4)).tolist() == [1, 9, 3]


def test_a_bipartite_graph_does_too(graph, bipartite):
    layers = [HeteroConv({it: SAGEConv(4, 4) for it in (BUYS, SOLD)}) for _ in "12"]

    def model(x, edges):
        return layers[1](layers[0](x, edges), edges)["item"]

    batches = NeighborLoader(graph, [-1, -1], "item", batch_size=7)
    ours = [model(it.x_dict, it.edge_index_dict)[: it["item"].batch_size] for it in batches]
    assert_close(torch.cat(ours), model(*bipartite[::-1]))


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_loader_workers(single, method):
    graph = single.graph("g")
    graph.add_edges([0] * 100, range(1, 101), undirected=True)
    options = {"num_workers": 2, "multiprocessing_context": method}
    batches = list(NeighborLoader(graph, [5], [0, 0, 0, 777], **options))
    assert [it.num_nodes for it in batches] == [6, 6, 6, 1]
    assert len({tuple(it.n_id.tolist()) for it in batches}) == 4
    if method == "fork":
        assert (
            len(
                list(
                    LinkNeighborLoader(graph, [2], batch_size=100, neg_sampling_ratio=1, **options)
                )
            )
            == 2
        )


def pairs(batch_ids, index):
    return [
        tuple(it) for it in torch.stack([batch_ids[0][index[0]], batch_ids[1][index[1]]]).T.tolist()
    ]


def test_links_with_negatives(graph, directed):
    (edges, x), model = directed, GraphSAGE(4, 8, 2)
    links = edges[:, :20] + BIG
    [batch] = LinkNeighborLoader(graph, [-1, -1], links, batch_size=20, neg_sampling_ratio=1.5)
    assert torch.equal(batch.n_id[batch.edge_label_index[:, :20]], links)
    assert batch.edge_label.tolist() == [1] * 20 + [0] * 30
    ends = batch.edge_label_index
    assert_close(model(batch.x, batch.edge_index)[ends], model(x, edges)[batch.n_id[ends] - BIG])
    [batch] = LinkNeighborLoader(
        graph, [-1], links, batch_size=20, neg_sampling={"mode": "triplet", "amount": 3}
    )
    assert (batch.dst_neg_index.shape, batch.n_id[batch.dst_pos_index].tolist()) == (
        (20, 3),
        links[1].tolist(),
    )


@pytest.mark.parametrize("exclude", [False, True])
def test_a_batchs_own_edges_can_be_left_out(graph, bipartite, exclude):
    options = {"exclude_seed_edges": True, "reverse_edge_type": SOLD} if exclude else {}
    for batch in LinkNeighborLoader(graph, [-1, -1], BUYS, batch_size=16, **options):
        ids = batch["user"].n_id, batch["item"].n_id
        own = set(pairs(ids, batch[BUYS].edge_label_index))
        for edges in (batch[BUYS].edge_index, batch[SOLD].edge_index.flip(0)):
            assert own & set(pairs(ids, edges)) == (set() if exclude else own)
            assert edges.numel() > 0


def test_what_cannot_work_is_said_at_once(cluster, graph, bipartite):
    (plain := cluster.graph("plain")).add_edges([1], [2])
    with pytest.raises(sw.InvalidInputError, match="in_edges=True"):
        NeighborLoader(plain, [1], [1])
    with pytest.raises(sw.InvalidInputError, match="several types"):
        NeighborLoader(graph, [1], [1])
    with pytest.raises(sw.NotFoundError, match="no feature 'words'"):
        NeighborLoader(graph, [1], "user", features={"x": "words"})


def test_the_stores_can_be_written_through(graph):
    features, edges = FeatureStore(graph), GraphStore(graph)
    features.put_tensor(
        torch.eye(3), group_name="user", attr_name="x", index=torch.tensor([5, 6, 7])
    )
    assert features.get_tensor(
        group_name="user", attr_name="x", index=torch.tensor([7])
    ).tolist() == [[0, 0, 1]]
    edges.put_edge_index(torch.tensor([[5, 6], [1, 2]]), edge_type=BUYS, layout="coo")
    assert torch.stack(edges.get_edge_index(BUYS, "coo")).tolist() == [[5, 6], [1, 2]]


def test_graphsage_on_cora():
    done = shardwell(
        "run", "--servers", 2, ROOT / "examples/graphsage.py", shared("data/cora"), "--seeds", 5
    )
    assert "2,708 nodes, 10,556 edges" in done.stdout, done.stderr
    assert float(re.search(r"test accuracy (\S+)%", done.stdout)[1]) >= 78


def test_node2vec_brings_neighbours_together():
    done = shardwell(
        "run",
        "--servers",
        2,
        ROOT / "examples/node2vec.py",
        shared("data/graphs/cora.cites"),
        "--steps",
        60,
    )
    assert float(re.search(r"node for (\S+)%", done.stdout)[1]) >= 95, done.stderr

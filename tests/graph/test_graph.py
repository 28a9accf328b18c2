"""Changing a graph, and reading it."""

import pickle
import threading

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from proxy import Proxy
from support import ROOT, edges_of, kill, shardwell

import shardwell as sw

BUYS = ("user", "buys", "item")
NODES = st.one_of(st.integers(-4, 4), st.sampled_from([2**63 - 1, -(2**63)]))
EDGES = st.lists(st.tuples(NODES, NODES, st.sampled_from([0, 1, 1, 2.5])), min_size=1, max_size=90)
CHANGES = st.tuples(st.sampled_from(["add", "add", "both ways", "cut", "remove", "save"]), EDGES)


@settings(
    max_examples=30,
    deadline=None,
    derandomize=True,
    database=None,
    suppress_health_check=list(HealthCheck),
)
@given(st.lists(CHANGES, min_size=3, max_size=12))
def test_it_agrees_with_a_list_of_edges(cluster, graph, tmp_path_factory, changes):
    graph.clear()
    nodes, edges, folder = set(), [], tmp_path_factory.mktemp("saves")
    for change, some in changes:
        sources, targets, weights = zip(*some, strict=True)
        if change in ("add", "both ways"):
            graph.add_edges(sources, targets, weights, undirected=change != "add")
            edges += some + [(b, a, w) for a, b, w in some if a != b and change != "add"]
            nodes |= {*sources, *targets}
        elif change == "cut":
            graph.remove_edges(sources[:9], targets[:9])
            edges = [it for it in edges if it[:2] not in {it[:2] for it in some[:9]}]
        elif change == "remove":
            graph.remove_nodes(sources[:2])
            nodes -= set(sources[:2])
            edges = [it for it in edges if {*it[:2]} <= nodes]
        else:
            cluster.save(folder, incremental=True)
    for _ in "12":
        assert (graph.nodes().tolist(), graph.num_edges()) == (sorted(nodes), len(edges))
        assert edges_of(graph) == edges_of(graph, direction="in") == sorted(edges)
        drawn = graph.sample_neighbors(sorted(nodes), 3, weighted=True)
        assert np.diff(drawn.offsets).tolist() == [
            min(3, sum(a == it and w > 0 for a, _, w in edges)) for it in sorted(nodes)
        ]
        cluster.save(folder, incremental=True)
        graph.clear()
        cluster.restore(folder)


def test_rows_are_ragged_and_ids_keep_all_their_bits(graph):
    graph.add_edges([4294967297, 9, 9, 2**64 - 1], [2147483648, 1, 2, 0])
    graph.add_nodes([5])
    found = graph.sample_neighbors([9, 5, 77, 9, 1, 4294967297, -1], -1)
    assert [it.tolist() for it in found] == [[1, 2], [], [], [1, 2], [], [2147483648], [0]]
    assert (found[-2].tolist(), found.weights.tolist(), len(found)) == ([2147483648], [1] * 6, 7)
    assert graph.sample_neighbors([9, 9], 0).offsets.tolist() == [0, 0, 0]
    assert (
        len(graph.sample_neighbors([], 3))
        == len(graph.sample_neighbors([5], 3, replace=True).ids)
        == 0
    )
    assert graph.degree([[9, 77], [1, 5]]).tolist() == [[2, 0], [0, 0]]
    assert pickle.loads(pickle.dumps(graph)).degree([1], direction="in") == 1


def test_types_scope_ids(cluster):
    graph = cluster.graph("g")
    graph.add_edges([1, 1, 2], [1, 2, 1], edge_type=BUYS)
    graph.add_edges([1], [2], edge_type=(knows := ("user", "knows", "user")), undirected=True)
    assert graph.sample_neighbors([1], -1, edge_type=knows, direction="in").ids.tolist() == [2]
    graph.remove_nodes([1], node_type="item")
    assert (edges_of(graph, BUYS), graph.num_edges(edge_type=knows)) == ([(1, 2, 1)], 2)
    graph.add_edges([3], [1], edge_type=knows)
    for call, error, why in [
        (
            lambda: graph.degree([1], edge_type=knows, direction="in"),
            sw.InvalidInputError,
            "in_edges=True",
        ),
        (
            lambda: graph.sample_neighbors([], 1),
            sw.NotFoundError,
            'only \\("user", "buys", "item"\\)',
        ),
        (lambda: graph.num_nodes(node_type="usr"), sw.NotFoundError, 'no node type "usr"'),
        (
            lambda: graph.add_edges([1], [1], edge_type=BUYS, undirected=True),
            sw.InvalidInputError,
            "two node types",
        ),
        (lambda: cluster.graph("g", in_edges=True), sw.InvalidInputError, "without in_edges"),
        (lambda: cluster.sparse_table("g", 1), sw.InvalidInputError, "as a graph"),
    ]:
        with pytest.raises(error, match=why):
            call()
    graph.clear(edge_type=knows)
    assert (graph.num_edges(edge_type=knows), graph.num_nodes(node_type="user")) == (0, 3)
    graph.clear(node_type="item")
    assert (graph.num_edges(edge_type=BUYS), graph.num_nodes(node_type="user")) == (0, 3)


@pytest.mark.parametrize(
    ("call", "why"),
    [
        (lambda g: g.sample_neighbors([1], -2), "k must be"),
        (lambda g: g.sample_neighbors([1], 2**23, replace=True), "k is at most"),
        (lambda g: g.sample_neighbors([1], 1, via=3), "via must be below"),
        (lambda g: g.add_edges([1, 2], [3]), "2 sources for 1 targets"),
        (lambda g: g.add_edges([1, 2], [3, 4], [1, -1]), "weight of edge 1"),
        (lambda g: g.add_edges([1], [3], [np.nan]), "weight of edge 0"),
        (lambda g: g.add_edges([1], [3], edge_type="buys"), "edge_type must be"),
        (lambda g: g.random_walks([1], 3, p=0), "above zero"),
        (lambda g: g.random_walks([1], 3, edge_type=BUYS), "cannot follow"),
        (lambda g: g.set_features("x", [1, 2], [1.0]), "for ids of"),
        (lambda g: g.set_features("x", [1], [1j]), "cannot have the dtype"),
    ],
)
def test_a_wrong_call_changes_nothing(graph, call, why):
    with pytest.raises(sw.InvalidInputError, match=why):
        call(graph)
    assert graph.num_nodes() == 0


def test_paging(graph):
    ids = np.sort(np.random.default_rng(0).integers(-(2**63), 2**63, 3000))
    graph.add_nodes(ids[::-1])
    for start, limit, step in [
        (0, None, 1),
        (17, 100, 3),
        (2990, 50, 1),
        (3000, 5, 1),
        (5, 0, 1),
        (1, None, 999),
    ]:
        assert (
            graph.nodes(start=start, limit=limit, step=step).tolist()
            == ids[start::step][:limit].tolist()
        )


def test_features_of_every_kind(graph):
    x = np.arange(12, dtype=np.float16).reshape(3, 2, 2)
    values = {
        "x": x,
        "y": [1, 2, 3],
        "name": ["a", "", "é"],
        "raw": [b"\0", b"", b"x"],
        "tags": [[1], [], [2, 3]],
    }
    graph.set_features(values, [7, 8, 9])
    graph.set_features({"name": ["first", "longer"], "y": [0, 5.0], "tags": [[4], [4]]}, [8, 8])
    got = graph.features(list(values), [9, 8, 9])
    assert (got["x"].dtype, got["x"].tolist(), got["y"].tolist()) == (
        x.dtype,
        x[[2, 1, 2]].tolist(),
        [3, 5, 3],
    )
    assert (got["name"], got["raw"]) == (["é", "longer", "é"], [b"x", b"", b"x"])
    assert [it.tolist() for it in got["tags"]] == [[2, 3], [4], [2, 3]]
    graph.remove_nodes([7])
    assert graph.features("y", [[7, 9]], default=-1).tolist() == [[-1, 3]]
    assert graph.features(["name"], [7], default={"name": "?"}) == {"name": ["?"]}
    assert graph.features("x", []).shape == (0, 2, 2)
    for call, error, why in [
        (lambda: graph.features("x", [9, 7]), sw.NotFoundError, "node 7 has no feature 'x'"),
        (lambda: graph.features("z", [9]), sw.NotFoundError, 'no feature "z"'),
        (
            lambda: graph.set_features("x", [1], [[1.0]]),
            sw.InvalidInputError,
            "holds float16 of shape",
        ),
        (lambda: graph.set_features("y", [1], [0.5]), sw.InvalidInputError, "do not fit"),
    ]:
        with pytest.raises(error, match=why):
            call()


def test_answers_larger_than_a_reply(graph):
    graph.add_edges(np.zeros(1_500_000, int), targets := np.arange(1_500_000))
    found = graph.sample_neighbors([0, 1, 0, 0, 0], -1)
    assert (np.diff(found.offsets).tolist(), (found.ids == np.tile(targets, 4)).all()) == (
        [1_500_000, 0, *[1_500_000] * 3],
        True,
    )
    graph.set_features("x", range(40), x := np.arange(40 << 18).reshape(40, -1))
    assert (graph.features("x", range(40)) == x).all()


def test_a_removed_node_is_never_sampled_again_while_others_sample(cluster):
    graph, random = cluster.graph("g"), np.random.default_rng(0)
    graph.add_edges(*random.integers(300, size=(2, 30_000)), random.random(30_000))
    gone, wrong, done = [0], [], threading.Event()

    def sample():
        while not done.is_set():
            least = gone[0]
            found = graph.sample_neighbors(range(300), 20, weighted=True)
            wrong.extend([*found.ids[found.ids < least], *found.ids[: found.offsets[least]]])

    (sampler := threading.Thread(target=sample)).start()
    for node in range(100):
        graph.remove_nodes([node])
        gone[0] = node + 1
        graph.add_edges(*random.integers(100, 300, size=(2, 100)))
    done.set()
    sampler.join()
    assert (wrong, graph.num_nodes()) == ([], 200)


def test_writes_apply_once_over_broken_connections(serve):
    with Proxy(serve().address, cuts=0.1) as proxy, sw.connect(proxy.address) as cluster:
        graph = cluster.graph("g")
        for _ in range(200):
            graph.add_edges([1], [2])
        assert (graph.degree([1]), proxy.cut_replies > 0) == (200, True)
        assert "2 nodes, 200 edges" in shardwell("status", "--address", proxy.target).stdout


def test_a_write_that_does_not_fit_adds_nothing(tmp_path):
    with sw.local_cluster(2, max_memory="16MiB") as local, local.connect() as cluster:
        graph, ids = cluster.graph("g"), np.arange(50_000) % 1000

        def grow():
            for _ in range(1000):
                graph.add_edges(ids, ids)

        with pytest.raises(sw.MemoryFullError, match="discarded"):
            grow()
        edges = graph.num_edges()
        assert (edges % 50_000, edges > 1_000_000, cluster.save(tmp_path).number) == (0, True, 1)
        graph.clear()
        cluster.restore(tmp_path)
        assert graph.num_edges() == edges


def test_with_a_server_down_sampling_raises():
    with sw.local_cluster(3) as local, local.connect() as cluster:
        (graph := cluster.graph("g")).add_edges(range(100), range(1, 101))
        graph.sample_neighbors(range(100), 1, via=0)
        kill(local.pids[2])
        for call in (
            lambda: graph.sample_neighbors(range(100), 1, via=0),
            lambda: graph.sample_subgraph(range(100), [1]),
            lambda: graph.sample_nodes(1),
        ):
            with pytest.raises(sw.UnavailableError, match="server 2"):
                call()


def test_the_golden_checkpoint_of_a_graph(cluster):
    cluster.restore(ROOT / "tests/golden/graph-1")
    graph = cluster.graph("shop", in_edges=True)
    assert (
        edges_of(graph, BUYS) == edges_of(graph, BUYS, "in") == [(1, -7, 0.5), (1, 8, 2), (2, 8, 1)]
    )
    features = graph.features(["name", "age"], [1], node_type="user")
    assert (features["name"], features["age"].tolist()) == (["é"], [30])

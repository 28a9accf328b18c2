"""A graph whose features outgrow its servers' memory."""

import numpy as np
import pytest
from durable import connect
from fleet import settled
from spilling import BUDGET, damage, total, until_cold
from support import usage

import shardwell as sw

NODES = np.arange(24_000) * 31 - 5000


def vectors(ids, version=0):
    return np.sin(ids[:, None] + np.arange(200.0) + version).astype(np.float32)


def texts(ids, version=0):
    """Of many lengths, on both sides of the least that can be cold."""
    return [f"é{id}" * ((id + version) % 23) for id in ids.tolist()]


def fill(graph, ids=NODES, version=0):
    for some in np.array_split(ids, -(-len(ids) // 1000)):
        graph.set_features({"x": vectors(some, version), "text": texts(some, version)}, some)
    return graph


def check(graph, ids=NODES, version=0):
    for some in np.array_split(np.random.default_rng(0).permutation(ids), -(-len(ids) // 4000)):
        found = graph.features(["x", "text"], some)
        assert (found["x"] == vectors(some, version)).all()
        assert found["text"] == texts(some, version)


def test_features_are_set_changed_removed_saved_and_kept(node, tmp_path):
    server = node("--max-memory", BUDGET)
    with connect([server]) as cluster:
        graph = fill(cluster.graph("g"))
        assert usage(cluster, graph)["cold_rows"] > len(NODES) // 2
        fill(graph, NODES[::3], version=1)
        graph.remove_nodes(NODES[1::3])

        def check_all(graph):
            check(graph, NODES[::3], version=1)
            check(graph, NODES[2::3])
            assert (graph.features("x", NODES[1::3], default=9) == 9).all()

        check_all(graph)
        cluster.save(tmp_path / "saves")
        server.restart()
        check_all(graph)
        cluster.drop("g")
        cluster.restore(tmp_path / "saves")
        server.restart()
        check_all(graph := cluster.graph("g"))
        graph.clear()
        assert total(cluster, "cold_rows") == 0
    with sw.connect() as plain:
        plain.restore(tmp_path / "saves")
        check_all(plain.graph("g"))


def test_a_value_that_is_too_large_for_a_row_replaces_a_cold_one(node):
    with connect([node(env={"SHARDWELL_SPILL_ALL": "1"})]) as cluster:
        graph = cluster.graph("g")
        for value in b"a" * 100, b"b" * 300_000, b"c" * 200_000, b"", b"d" * 33:
            graph.set_features("blob", [1, 1], [b"e" * 64, value])
            until_cold(cluster, int(32 <= len(value) <= 200_000))
            assert graph.features("blob", [1]) == [value]


@pytest.mark.parametrize("replicas", [1, 2])
def test_a_damaged_value_is_mended_or_named(node, replicas):
    env = {"SHARDWELL_SPILL_ALL": "1"}
    servers = [node("--servers", 2, "--replicas", replicas, env=env)]
    servers.append(node("--join", servers[0].address, env=env))
    with connect(servers) as cluster:
        graph = cluster.graph("g")
        graph.set_features("x", NODES[:500], vectors(NODES[:500]))
        until_cold(cluster, 500 * replicas)
        damage(servers[1].data / "cold")
        if replicas == 1:
            with pytest.raises(sw.ShardwellError, match='cold" is damaged at byte'):
                graph.features("x", NODES[:500], default=0)
        else:
            assert (graph.features("x", NODES[:500]) == vectors(NODES[:500])).all()
            assert total(cluster, "mended_rows") > 100


def test_cold_features_move_to_a_new_server(node):
    first = node("--max-memory", BUDGET)
    with connect([first]) as cluster:
        graph = fill(cluster.graph("g"))
        node("--max-memory", BUDGET, "--join", first.address)
        settled(cluster, 2)
        check(graph)

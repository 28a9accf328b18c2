"""Sampling and walking by time."""

import threading
from collections import Counter

import numpy as np
import pytest
from edge_model import Model

EARLIEST, LATEST = -(2**63), 2**63 - 1


@pytest.mark.parametrize("direction", ["out", "in"])
@pytest.mark.parametrize("window", [None, 0, 9])
def test_samples_are_of_the_edges_in_time(graph, direction, window):
    model = Model(graph, 0, nodes=12, most=200)
    for _ in range(8):
        model.change()
    nodes, times = np.arange(260) % 13, [*model.random.integers(-8, 45, 258), EARLIEST, LATEST]
    options = {"times": times, "direction": direction, "window": window}
    every, some, drawn, last = (
        graph.sample_neighbors(nodes, k, **options, **how)
        for k, how in [(-1, {}), (3, {}), (3, {"weighted": True}), (3, {"strategy": "last"})]
    )
    for at, (node, time) in enumerate(zip(nodes, map(int, times), strict=True)):
        own = [it for it in model.edges if (it.src if direction == "out" else it.dst) == node]
        own = [it for it in own if it.time <= time and (window is None or it.time >= time - window)]
        ids = [it.id for it in sorted(own, key=lambda it: (it.time, it.id))]
        weighty = {it.id for it in own if it.weight}

        def of(found, at=at):
            return found.edge_ids[found.offsets[at] : found.offsets[at + 1]].tolist()

        assert (of(every), of(last)) == (ids, ids[-3:])
        assert len(set(of(some)) & set(ids)) == len(of(some)) == min(3, len(ids))
        assert len(set(of(drawn)) & weighty) == len(of(drawn)) == min(3, len(weighty))


@pytest.mark.parametrize("weighted", [False, True])
def test_draws_are_in_proportion(graph, weighted):
    graph.add_edges([0] * 200, range(200), 1 + np.arange(200) % 2 * 2, times=np.arange(200))
    found = graph.sample_neighbors([0] * 40_000, 1, times=149, window=99, weighted=weighted, seed=0)
    counts = np.bincount(found.ids - 50)
    expected = np.tile([200, 600] if weighted else [400, 400], 50)
    assert ((counts - expected) ** 2 / expected).sum() < 150


def test_the_seeds_time_holds_at_every_hop(graph):
    graph.add_edges([0, 1, 1], [1, 2, 3], times=[1, 5, 9])
    found = graph.sample_subgraph([0, 0, 0], [-1, -1], times=[0, 5, 9])
    assert (found.nodes.tolist(), found.batch.tolist()) == (
        [0, 0, 0, 1, 1, 2, 2, 3],
        [0, 1, 2, 1, 2, 1, 2, 2],
    )
    assert (found.times.tolist(), found.edge_ids.tolist()) == ([1, 1, 5, 5, 9], [0, 0, 1, 1, 2])


def test_by_the_neighbours_times(graph):
    graph.add_edges([0] * 4, [1, 2, 3, 4])
    graph.add_nodes([1, 2, 3], times=[30, 10, 20])
    found = graph.sample_neighbors(
        [0, 0, 0], 2, times=[9, 25, 99], strategy="last", time_of="nodes"
    )
    assert [it.tolist() for it in found] == [[], [2, 3], [3, 1]]


@pytest.mark.parametrize("order", ["forward", "backward"])
@pytest.mark.parametrize("biases", [{}, {"p": 0.5, "q": 2}])
def test_walks_keep_to_time(graph, order, biases):
    model, sign = Model(graph, 3, nodes=15, most=300), 1 if order == "forward" else -1
    model.add()
    edges = Counter((it.src, it.dst, it.time) for it in model.edges)
    walks = graph.random_walks(
        np.arange(150) % 15, 6, times=17, time_order=order, window=6, **biases
    )
    for walk, start in zip(walks, walks.offsets, strict=False):
        times = walks.times[start : start + len(walk)]
        assert all(it in edges for it in zip(walk, walk[1:], times[1:], strict=False))
        assert times[0] == 17
        assert all(0 <= sign * it <= 6 for it in np.diff(times))
        onward = [it for it in edges if it[0] == walk[-1] and 0 <= sign * (it[2] - times[-1]) <= 6]
        assert len(walk) == 6 or not onward
    assert len(walks.ids) > 3 * len(walks)


def test_the_past_stays_the_same_while_edges_stream_in(graph):
    random, done = np.random.default_rng(0), threading.Event()
    graph.add_edges(*random.integers(300, size=(2, 9000)), times=random.integers(100, size=9000))

    def sample():
        found = graph.sample_subgraph(range(300), [4, 3], times=99, seed=1)
        return found.nodes.tobytes(), found.edge_ids.tobytes()

    def stream():
        for turn in range(100, 160):
            graph.add_edges(*random.integers(300, size=(2, 500)), times=turn)
        done.set()

    expected, samples = sample(), set()
    (writer := threading.Thread(target=stream)).start()
    while not done.is_set() and writer.is_alive():
        samples.add(sample())
    writer.join()
    assert (samples, graph.num_edges()) == ({expected}, 39_000)

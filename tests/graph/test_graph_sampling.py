"""Every sampler against its exact probabilities, and against itself on another cluster."""

from collections import Counter, defaultdict
from itertools import combinations, permutations, product

import numpy as np
import pytest
from scipy.stats import chisquare

import shardwell as sw

DRAWS = 40_000


def assert_drawn_from(samples, shares):
    seen, total = Counter(samples), sum(shares.values())
    assert all(shares.get(it, 0) > 0 for it in seen)
    expected = {it: share * seen.total() / total for it, share in shares.items() if share > 0}
    # Rare outcomes are pooled, since the test needs a few of each.
    cells = defaultdict(lambda: np.zeros(2))
    for outcome, count in expected.items():
        cells[outcome if count >= 5 else None] += seen[outcome], count
    assert chisquare(*np.transpose(list(cells.values()))).pvalue > 1e-4


def rows(found):
    return [tuple(it.tolist()) for it in found]


def successive(weights, k):
    """The chance of each order of drawing."""
    shares = {}
    for order in permutations([at for at, weight in enumerate(weights) if weight], k):
        left = [
            sum(it for at, it in enumerate(weights) if at not in order[:turn]) for turn in range(k)
        ]
        shares[order] = np.prod(
            [weights[at] / total for at, total in zip(order, left, strict=True)]
        )
    return shares


def test_a_zero_weight_is_never_drawn(graph):
    graph.add_edges([1, 1, 1], [2, 3, 4], [0, 1, 3])
    assert sorted(graph.sample_neighbors([1], 3, weighted=True).ids) == [3, 4]
    found = graph.sample_neighbors([1] * DRAWS, 1, weighted=True, seed=0)
    assert_drawn_from(found.ids.tolist(), {3: 1, 4: 3})
    assert (found.weights == np.where(found.ids == 4, 3, 1)).all()


@pytest.mark.parametrize("direction", ["out", "in"])
def test_uniform(graph, direction):
    graph.add_edges([9] * 6, range(6), [0, 1, 2, 3, 4, 5], undirected=True)
    sets = rows(graph.sample_neighbors([9] * DRAWS, 3, direction=direction, seed=1))
    assert_drawn_from(
        [tuple(sorted(it)) for it in sets], dict.fromkeys(combinations(range(6), 3), 1)
    )
    pairs = rows(graph.sample_neighbors([9] * DRAWS, 2, direction=direction, replace=True, seed=2))
    assert_drawn_from(pairs, dict.fromkeys(product(range(6), repeat=2), 1))


@pytest.mark.parametrize(
    "weights",
    [
        [1, 0, 2, 5, 0.5],
        [1] * 5,
        [1e30, 1, 2, 0, 1e-30, 4],
        [0] * 70 + [3, 1] + [0] * 30 + [2, 9],
        [1e9, 2, 3] + [0] * 99 + [1],
    ],
    ids=["small", "ones", "extreme", "hub", "skewed hub"],
)
def test_weighted(graph, weights):
    graph.add_edges([-1] * len(weights), range(len(weights)), weights)
    assert_drawn_from(
        rows(graph.sample_neighbors([-1] * DRAWS, 3, weighted=True, seed=3)), successive(weights, 3)
    )
    if max(weights) < 100:
        pairs = rows(graph.sample_neighbors([-1] * DRAWS, 2, weighted=True, replace=True, seed=4))
        assert_drawn_from(
            pairs,
            {(a, b): weights[a] * weights[b] for a, b in product(range(len(weights)), repeat=2)},
        )


def test_many_weighted_draws_from_a_hub(graph):
    graph.add_edges([-1] * 300, range(300), weights := np.arange(300) % 3)
    found = graph.sample_neighbors([-1] * 10_000, 150, weighted=True, seed=5).ids.reshape(-1, 150)
    assert (np.diff(np.sort(found)) > 0).all()
    assert_drawn_from(found[:, 0].tolist(), dict(enumerate(weights)))


def test_nodes(graph):
    graph.add_nodes(range(5))
    assert_drawn_from(
        [tuple(graph.sample_nodes(2, seed=it)) for it in range(600)],
        dict.fromkeys(permutations(range(5), 2), 1),
    )
    assert_drawn_from(
        graph.sample_nodes(DRAWS, replace=True, seed=0).tolist(), dict.fromkeys(range(5), 1)
    )
    assert sorted(graph.sample_nodes(99)) == [0, 1, 2, 3, 4]


EDGES = {0: {1: 1, 2: 3}, 1: {0: 2, 2: 1, 3: 4, 4: 1}, 2: {0: 1, 1: 0, 3: 2}, 3: {1: 1}, 4: {}}


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize(("p", "q"), [(1, 1), (0.25, 4), (3, 0.5), (50, 50)])
def test_walks(graph, weighted, p, q):
    graph.add_edges(*zip(*((a, b, w) for a in EDGES for b, w in EDGES[a].items()), strict=True))

    def chances(walk, chance):
        def bias(to):
            return (
                1
                if len(walk) == 1
                else 1 / p
                if to == walk[-2]
                else 1
                if to in EDGES[walk[-2]]
                else 1 / q
            )

        shares = {to: bias(to) * (w if weighted else 1) for to, w in EDGES[walk[-1]].items()}
        if len(walk) == 4 or not shares:
            yield walk, chance
        else:
            for to, share in shares.items():
                yield from chances((*walk, to), chance * share / sum(shares.values()))

    walks = graph.random_walks([0] * DRAWS, 4, weighted=weighted, p=p, q=q, seed=6)
    assert_drawn_from(rows(walks), dict(chances((0,), 1)))


def test_metapath_walks(graph):
    buys, sold = ("user", "buys", "item"), ("item", "sold", "user")
    graph.add_edges([1, 1, 2], [1, 2, 2], edge_type=buys)
    graph.add_edges([2, 2], [1, 2], edge_type=sold)
    walks = rows(graph.random_walks([1] * DRAWS + [7], 4, edge_type=[buys, sold], seed=7))
    assert walks.pop() == (7,)
    assert_drawn_from(walks, {(1, 1): 4, (1, 2, 1, 1): 1, (1, 2, 1, 2): 1, (1, 2, 2, 2): 2})


def test_subgraphs(graph):
    graph.add_edges([1, 1, 2, 3, 4], [2, 3, 1, 4, 5], [1, 2, 3, 4, 5])
    found = graph.sample_subgraph([1, 9], [-1, -1])
    assert (found.nodes.tolist(), found.edge_index.tolist()) == (
        [1, 9, 2, 3, 4],
        [[0, 0, 2, 3], [2, 3, 0, 4]],
    )
    assert found.weights.tolist() == [1, 2, 3, 4]
    graph.add_edges([7], [4], edge_type=(owns := ("user", "owns", "node")))
    found = graph.sample_subgraph({"node": [4, 4]}, [-1], direction="in")
    assert {name: it.tolist() for name, it in found.nodes.items()} == {
        "node": [4, 4, 3],
        "user": [7],
    }
    assert found.edge_index[owns].tolist() == [[0, 0], [0, 1]]


def test_a_weighted_edge_that_came_and_went_changes_no_sample(graph):
    graph.add_edges([1] * 100, range(100))
    before = graph.sample_neighbors([1] * 50, 20, weighted=True, seed=3).ids
    graph.add_edges([1], [-1], [0.5])
    graph.remove_edges([1], [-1])
    assert (graph.sample_neighbors([1] * 50, 20, weighted=True, seed=3).ids == before).all()


def test_one_seed_gives_one_answer_however_the_graph_came_to_be(tmp_path):
    random = np.random.default_rng(0)
    sources, targets = (random.random((2, 50_000)) ** 3 * 2000).astype(int)
    weights, answers = np.where(sources % 2, random.integers(4, size=50_000), 1), []
    for servers, parts in [(1, 1), (3, 20), (2, 0)]:
        with sw.local_cluster(servers) as local, local.connect() as cluster:
            graph, ids = cluster.graph("g"), np.arange(3000) % 2100
            for part in np.array_split(random.permutation(50_000), parts) if parts else []:
                graph.add_edges(sources[part], targets[part], weights[part])
            cluster.save(tmp_path) if parts else cluster.restore(tmp_path)
            for via in (None, servers - 1):
                found = [
                    graph.sample_neighbors(
                        ids, 5, weighted=weighted, replace=replace, seed=8, via=via
                    )
                    for weighted, replace in product([False, True], repeat=2)
                ]
                arrays = [it for each in found for it in (each.offsets, each.ids, each.weights)]
                arrays += [graph.sample_subgraph(ids[:50], [3, 3], seed=8, via=via).edge_index]
                arrays += [
                    graph.random_walks(ids, 5, q=2, seed=8).ids,
                    graph.sample_nodes(99, seed=8),
                ]
                answers.append([it.tobytes() for it in arrays])
            assert graph.sample_neighbors(ids, 5).ids.tobytes() != answers[0][1]
    assert all(it == answers[0] for it in answers)

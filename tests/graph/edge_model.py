"""A plain list of edges with ids, times and features, to change beside a graph and compare."""

from dataclasses import dataclass

import numpy as np

KIND = ("node", "to", "node")


@dataclass
class Edge:
    src: int
    dst: int
    weight: float
    time: int
    id: int


class Model:
    def __init__(self, graph, seed, nodes=30, most=60):
        self.graph, self.random = graph, np.random.default_rng(seed)
        self.nodes, self.most = nodes, most
        self.edges, self.values, self.next_id = [], {}, 0
        self.add()

    def change(self):
        changes = [self.add] * 4 + [
            self.cut,
            self.remove_ids,
            self.expire,
            self.remove_nodes,
            self.set,
        ]
        changes[self.random.integers(len(changes))]()
        alive = {it.id for it in self.edges}
        self.values = {id: it for id, it in self.values.items() if id in alive}

    def features(self, ids):
        x = self.random.random((len(ids), 12), np.float32)
        text = ["é" * self.random.integers(40) for _ in ids]
        self.values |= {id: (row.tolist(), it) for id, row, it in zip(ids, x, text, strict=True)}
        return {"x": x, "text": text}

    def add(self):
        count, (is_given, is_weighted, undirected) = (
            self.random.integers(1, self.most),
            self.random.random(3) < 0.3,
        )
        src, dst = self.random.integers(self.nodes, size=(2, count)).tolist()
        times = self.random.integers(-5, 40, count).tolist()
        weights = self.random.integers(3, size=count).tolist() if is_weighted else [1] * count
        ids = (
            self.next_id + (3 * self.random.permutation(count) if is_given else np.arange(count))
        ).tolist()
        self.graph.add_edges(
            src,
            dst,
            weights if is_weighted else None,
            times=times,
            features=self.features(ids),
            edge_ids=ids if is_given else None,
            undirected=undirected,
        )
        new = [Edge(*it) for it in zip(src, dst, weights, times, ids, strict=True)]
        mirrored = [
            Edge(it.dst, it.src, it.weight, it.time, it.id) for it in new if it.src != it.dst
        ]
        self.edges += new + (mirrored if undirected else [])
        self.next_id = max(ids) + 1

    def some(self):
        return [it for it in self.edges if self.random.random() < 0.1]

    def cut(self):
        pairs = {(it.src, it.dst) for it in self.some()} | {(-1, -1)}
        self.graph.remove_edges(*zip(*pairs, strict=True))
        self.edges = [it for it in self.edges if (it.src, it.dst) not in pairs]

    def remove_ids(self):
        ids = {it.id for it in self.some()} | {-1}
        self.graph.remove_edges(edge_ids=list(ids))
        self.edges = [it for it in self.edges if it.id not in ids]

    def expire(self):
        self.graph.remove_edges(before=(before := self.random.integers(-6, 8)))
        self.edges = [it for it in self.edges if it.time >= before]

    def remove_nodes(self):
        self.graph.remove_nodes(nodes := self.random.integers(self.nodes, size=2).tolist())
        self.edges = [it for it in self.edges if it.src not in nodes and it.dst not in nodes]

    def set(self):
        ids = list({it.id for it in self.some()})
        self.graph.set_features(self.features(ids), ids, edge_type=KIND)

    def check(self, graph=None, directions=("out", "in")):
        graph = graph or self.graph
        expected = sorted((it.src, it.dst, it.weight, it.time, it.id) for it in self.edges)
        assert all_edges(graph) == expected
        nodes = np.arange(self.nodes)
        for direction in directions:
            found = graph.sample_neighbors(nodes, -1, direction=direction)
            ends = (nodes.repeat(np.diff(found.offsets)), found.ids)[
                :: 1 if direction == "out" else -1
            ]
            assert rows(*ends, found.weights, found.times, found.edge_ids) == expected
        ids = range(self.next_id)
        found = graph.features(["x", "text"], ids, edge_type=KIND, default={"x": -1, "text": "?"})
        gone = [-1] * 12, "?"
        assert list(zip(found["x"].tolist(), found["text"], strict=True)) == [
            self.values.get(it, gone) for it in ids
        ]


def rows(*columns):
    return sorted(zip(*(it.tolist() for it in columns if it is not None), strict=True))


def all_edges(graph, edge_type=KIND):
    """Each as its source, target and weight, and its time and id if it has them."""
    return sorted(it for batch in graph.edges(edge_type=edge_type) for it in rows(*batch))

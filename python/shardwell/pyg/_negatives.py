"""What PyG's sampler of links asks about nodes, for a graph whose ids are not positions."""

from __future__ import annotations

from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch_geometric.sampler import NegativeSampling

from .._arrays import Ids
from .._errors import InvalidInputError
from .._graph import Graph
from .._graph_checks import EdgeType

_NEVER = np.iinfo(np.int64).max


def seed() -> int:
    return int(torch.randint(2**62, ()))


def ids_along(graph: Graph, node_type: str, length: int, what: str, is_converted: bool) -> Ids:
    """The ids that an array with an entry for each node stands for.

    Its positions are the ids if the graph came from PyG's data, or if all ids are among them.
    Otherwise they are the ids' ascending order.
    """
    nodes = graph.nodes(node_type=node_type)
    if not len(nodes) or 0 <= nodes[0] <= nodes[-1] < length:
        return np.arange(length)
    if is_converted and length <= nodes[-1]:
        raise InvalidInputError(f"{what} has {length} entries, for nodes up to {nodes[-1]}")
    if len(nodes) != length:
        raise InvalidInputError(f"{what} has {length} entries, for {len(nodes)} nodes")
    return nodes


class Negatives(NegativeSampling):  # type: ignore[misc]
    """Draws ids of the types at the ends of some links."""

    def __init__(
        self, given: NegativeSampling, graph: Graph, kind: EdgeType, is_converted: bool
    ) -> None:
        super().__init__(given.mode, given.amount, given.src_weight, given.dst_weight)
        self._graph, self._types = graph, {"src": kind[0], "dst": kind[2]}
        self._weighted = {
            end: torch.from_numpy(
                ids_along(graph, self._types[end], len(weights), f"{end}_weight", is_converted)
            )
            for end, weights in [("src", given.src_weight), ("dst", given.dst_weight)]
            if weights is not None
        }

    def sample(self, num_samples: int, endpoint: str, num_nodes: int | None = None) -> Any:
        if endpoint in self._weighted:
            return self._weighted[endpoint][super().sample(num_samples, endpoint)]
        kind = self._types[endpoint]
        drawn = self._graph.sample_nodes(num_samples, node_type=kind, replace=True, seed=seed())
        return torch.from_numpy(drawn)


class NodeTimes:
    """Stands for a tensor of one type's times, by id. A node without one is later than any time."""

    def __init__(self, graph: Graph, node_type: str, name: str) -> None:
        self._graph, self._type, self._name = graph, node_type, name

    def __getitem__(self, ids: Any) -> torch.Tensor:
        times = self._graph.features(self._name, ids, node_type=self._type, default=_NEVER)
        return torch.from_numpy(times).reshape(ids.shape)

    def argmin(self) -> int:
        return self._earliest

    @cached_property
    def _earliest(self) -> int:
        nodes = self._graph.nodes(node_type=self._type)
        return int(nodes[self[nodes].argmin()])

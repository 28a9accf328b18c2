"""Samples the edges along which messages reach a batch's nodes."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch_geometric import sampler
from torch_geometric.sampler import EdgeSamplerInput, NegativeSampling, NodeSamplerInput

from .._arrays import Ids, as_ids
from .._errors import InvalidInputError
from .._graph import Graph
from .._graph_checks import EDGE_TYPE, EdgeType
from .._samples import Subgraph
from ._stores import is_homogeneous

Fanouts = Sequence[int] | Mapping[EdgeType, Sequence[int]]


class Sampler(sampler.BaseSampler):  # type: ignore[misc]
    """Samples with `Graph.sample_subgraph`, seeded from PyTorch's generator.

    With `exclude_seed_edges`, a batch of links leaves out those links, in either direction. That
    holds for their own type, and for `reverse_edge_type` if it is given.
    """

    def __init__(
        self,
        graph: Graph,
        num_neighbors: Fanouts,
        *,
        weighted: bool = False,
        replace: bool = False,
        exclude_seed_edges: bool = False,
        reverse_edge_type: EdgeType | None = None,
    ) -> None:
        self._graph, self._homogeneous = graph, is_homogeneous(graph)
        self._options: dict[str, Any] = {
            "direction": "in",
            "weighted": weighted,
            "replace": replace,
        }
        self._exclude, self._reverse = exclude_seed_edges, reverse_edge_type
        types = list(graph._edge_types()) or [EDGE_TYPE]
        self._fanouts = (
            dict(num_neighbors)
            if isinstance(num_neighbors, Mapping)
            else dict.fromkeys(types, num_neighbors)
        )
        if reverse_edge_type is not None and (
            not exclude_seed_edges or reverse_edge_type not in self._fanouts
        ):
            raise InvalidInputError("reverse_edge_type needs exclude_seed_edges, and to be sampled")
        # What is wrong shows now, and not inside a loader's worker.
        graph.sample_subgraph({}, self._fanouts, **self._options)

    def sample_from_nodes(self, index: NodeSamplerInput, **_: Any) -> Any:
        """The subgraph around some nodes, which come first in it."""
        if index.time is not None:
            raise InvalidInputError("the graph has no times to sample by")
        seeds = {index.input_type or self._only_type()[2]: index.node}
        return self._output(self._sample(seeds), (index.input_id, None))

    def sample_from_edges(
        self, index: EdgeSamplerInput, neg_sampling: NegativeSampling | None = None
    ) -> Any:
        """The subgraph around the ends of some links, and of negative ones that it draws."""
        if index.time is not None:
            raise InvalidInputError("the graph has no times to sample by")
        kind, count, label = index.input_type or self._only_type(), len(index.row), index.label
        links = as_ids(index.row), as_ids(index.col)
        sources, targets = links
        if neg_sampling is not None:
            if neg_sampling.src_weight is not None or neg_sampling.dst_weight is not None:
                raise InvalidInputError("negatives are drawn uniformly, without weights")
            more = math.ceil(count * neg_sampling.amount)
            targets = np.append(targets, self._draw(more, kind[2]))
            if neg_sampling.is_binary():
                sources = np.append(sources, self._draw(more, kind[0]))
                label = torch.ones(count) if label is None else label
                label = torch.cat([label, label.new_zeros(more, *label.shape[1:])])
        ends = {kind[0]: sources, kind[2]: targets}
        ends[kind[0]] = np.append(sources, targets) if kind[0] == kind[2] else sources
        seeds = {name: np.unique(ids) for name, ids in ends.items()}
        row, col = (
            torch.from_numpy(seeds[name].searchsorted(ids))
            for name, ids in [(kind[0], sources), (kind[2], targets)]
        )
        found = self._sample(seeds)
        if self._exclude:
            self._leave_out(found, kind, row[:count].numpy(), col[:count].numpy())
        if neg_sampling is None or neg_sampling.is_binary():
            return self._output(found, (index.input_id, torch.stack([row, col]), label, None))
        negatives = col[count:].view(count, -1).squeeze(-1)
        return self._output(found, (index.input_id, row, col[:count], negatives, None))

    def _only_type(self) -> EdgeType:
        if not self._homogeneous:
            raise InvalidInputError("the graph has several types, so give the input as (type, ids)")
        return next(iter(self._fanouts))

    def _draw(self, count: int, node_type: str) -> Ids:
        return self._graph.sample_nodes(count, node_type=node_type, replace=True, seed=_seed())

    def _sample(self, seeds: Mapping[str, Any]) -> Subgraph:
        return self._graph.sample_subgraph(seeds, self._fanouts, seed=_seed(), **self._options)

    def _leave_out(self, found: Subgraph, kind: EdgeType, row: Ids, col: Ids) -> None:
        backwards = [self._reverse, kind if kind[0] == kind[2] else None]
        for each, (sources, targets) in [
            (kind, (row, col)),
            *((it, (col, row)) for it in backwards),
        ]:
            if each in found.edge_index:
                edges = found.edge_index[each]
                found.edge_index[each] = edges[
                    :, ~np.isin(edges[0] << 32 | edges[1], sources << 32 | targets)
                ]

    def _output(self, found: Subgraph, metadata: tuple[Any, ...]) -> Any:
        nodes = {name: torch.from_numpy(ids) for name, ids in found.nodes.items()}
        rows, cols = (
            {kind: torch.from_numpy(ends[at]) for kind, ends in found.edge_index.items()}
            for at in (0, 1)
        )
        if self._homogeneous:
            return sampler.SamplerOutput(
                *nodes.values(), *rows.values(), *cols.values(), None, metadata=metadata
            )
        return sampler.HeteroSamplerOutput(
            nodes, rows, cols, dict.fromkeys(rows), metadata=metadata
        )


def _seed() -> int:
    return int(torch.randint(2**62, ()))

"""A graph's types and features, as they were at one time."""

from __future__ import annotations

import json
from dataclasses import dataclass
from typing import Any

from ._graph_checks import EdgeType, Owner

# A feature as the extension describes it.
Described = dict[str, Any]


@dataclass(frozen=True)
class FeatureType:
    """What a feature holds. `dtype` is NumPy's name, `"str"` or `"bytes"`.

    A value has the `shape`, or if `ragged` is a list of any length.
    """

    dtype: str
    shape: tuple[int, ...]
    ragged: bool


@dataclass(frozen=True)
class EdgeSet:
    undirected: bool
    has_ids: bool
    has_times: bool
    weighted: bool
    blank: bool
    dated: bool


def _triple(named: dict[str, str]) -> EdgeType:
    return named["source"], named["relation"], named["target"]


class Schema:
    def __init__(self, text: str) -> None:
        schema = json.loads(text)
        self.node_types: list[str] = schema["node_types"]
        self.edges: dict[EdgeType, EdgeSet] = {}
        for edges in schema["edges"]:
            edge_type = _triple(edges.pop("edge_type"))
            self.edges[edge_type] = EdgeSet(**edges)
        self._features: dict[Owner, dict[str, Described]] = {}
        for feature in schema["features"]:
            owner = feature["node_type"] or _triple(feature["edge_type"])
            self._features.setdefault(owner, {})[feature["name"]] = feature

    def features(self, owner: Owner) -> dict[str, Described]:
        return self._features.get(owner, {})

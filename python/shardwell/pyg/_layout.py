"""Which attributes a graph's batches have, and where each comes from."""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import Any

from .._errors import InvalidInputError, NotFoundError
from .._graph import Graph
from .._graph_checks import EDGE_TYPE, NODE_TYPE, EdgeType, Owner
from .._graph_sampling import NODE_TIME, OWN
from .._graph_schema import Described
from ._note import Note

# For each type, the features that are its attributes, by the attribute's name.
Attributes = dict[Owner, dict[str, Described]]

WEIGHT = "edge_weight"


class Layout:
    """A graph's types and features as PyG names them, at the time that it was made."""

    def __init__(self, graph: Graph) -> None:
        self._name = graph.name
        note = Note.read(graph)
        if note is not None and not note.digest:
            raise InvalidInputError(f"from_data has not finished making graph {graph.name!r}")
        self.is_converted = note is not None
        self.note = note or Note()
        self.schema = graph._schema()
        self.node_types = self.schema.node_types or [NODE_TYPE]
        self.edge_types = list(self.schema.edges) or ([] if self.schema.node_types else [EDGE_TYPE])
        self.is_hetero = self.note.is_hetero or max(len(self.node_types), len(self.edge_types)) > 1
        self.owners: list[Owner] = [*self.node_types, *self.edge_types]

    def every_attribute(self) -> Attributes:
        return {owner: dict(self.schema.features(owner)) for owner in self.owners}

    def attributes(self, features: Mapping[Any, Any] | None) -> Attributes:
        """`features` is the loaders' argument."""
        if features is None:
            usual = ("x", "y", NODE_TIME)
            return {
                owner: {
                    name: feature
                    for name, feature in own.items()
                    if self.is_converted or name in usual or not isinstance(owner, str)
                }
                for owner, own in self.every_attribute().items()
            }
        if not isinstance(features, Mapping):
            raise InvalidInputError(
                f'features must be a dict such as {{"x": "words"}}, not {features!r}'
            )
        chosen: Attributes = {owner: {} for owner in self.owners}
        for key, value in features.items():
            owners = [key] if isinstance(value, Mapping) else self.owners
            for attribute, name in (value if isinstance(value, Mapping) else {key: value}).items():
                having = [it for it in owners if name in self.schema.features(it)]
                if not having:
                    known = [(it, name) for it in self.owners for name in self.schema.features(it)]
                    raise NotFoundError(
                        f"graph {self._name!r} has no feature {name!r}, only {known}"
                    )
                for owner in having:
                    chosen[owner][attribute] = self.schema.features(owner)[name]
        return chosen

    def time_name(self, edge_type: EdgeType, time_attr: str | None = None) -> str | None:
        """The attribute that the edges' own times are, if they have any."""
        edges = self.schema.edges.get(edge_type)
        if edges is None or not edges.has_times:
            return None
        is_taken = any(NODE_TIME in self.schema.features(it) for it in self.owners)
        usual = "edge_time" if is_taken or time_attr == "edge_time" else "time"
        return self.note.time_names.get(edge_type, usual)

    def times(self, name: str) -> tuple[dict[EdgeType, str], dict[str, Described]]:
        """For `time_attr`: each edge type's time for the extension, and the nodes' features."""
        of_edges = self._of_edges(
            name, [it for it in self.edge_types if self.time_name(it, name) == name]
        )
        of_nodes = {
            it: own[name] for it in self.node_types if name in (own := self.schema.features(it))
        }
        if of_edges and of_nodes:
            raise InvalidInputError(f"time_attr {name!r} is an attribute of both nodes and edges")
        if not of_edges and not of_nodes:
            raise InvalidInputError(
                f"time_attr {name!r} is an attribute of neither nodes nor edges"
            )
        of_sources = {
            it: json.dumps(of_nodes[it[0]]) for it in self.edge_types if it[0] in of_nodes
        }
        return of_edges | of_sources, of_nodes

    def weights(self, name: str) -> dict[EdgeType, str]:
        """For `weight_attr`: each edge type's weight for the extension."""
        # Edges without ids may come from a release that did not note whether they have weights.
        own = [it for it, its in self.schema.edges.items() if its.weighted or not its.has_ids]
        if not (found := self._of_edges(name, own if name == WEIGHT else [])):
            raise InvalidInputError(f"weight_attr {name!r} is no attribute of edges")
        return found

    def _of_edges(self, name: str, own: list[EdgeType]) -> dict[EdgeType, str]:
        """A feature of that name, or else the column of the types in `own`."""
        features = {it: self.schema.features(it).get(name) for it in self.edge_types}
        return dict.fromkeys(own, OWN) | {
            it: json.dumps(its) for it, its in features.items() if its
        }

    def edge_type(self, given: Any) -> EdgeType:
        """From any of PyG's ways to name one: three names, the two ends, or the relation."""
        names = tuple(given.split("__")) if isinstance(given, str) else tuple(given)
        if len(names) == 3:
            return names[0], names[1], names[2]
        found = [it for it in self.edge_types if names in (it[1:2], it[::2])]
        if len(found) != 1:
            raise InvalidInputError(f"{given!r} does not name one of {self.edge_types}")
        return found[0]

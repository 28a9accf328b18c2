"""What a `Data` or a `HeteroData` has beside its graph, which `from_data` keeps with the graph."""

from __future__ import annotations

import io
import pickle
from dataclasses import dataclass, field
from typing import Any

import torch

from .._errors import InvalidInputError
from .._graph import Graph
from .._graph_checks import EdgeType, Owner

NAME = "pyg"
VERSION = 1


@dataclass
class Note:
    is_hetero: bool = False
    # Of the data, once all of it is there. Until then, `progress` counts the writes.
    digest: str = ""
    progress: int = 0
    # For each edge type that has times, the attribute that they were.
    time_names: dict[EdgeType, str] = field(default_factory=dict)
    # The node types that had a `num_nodes` of their own.
    counted: list[str] = field(default_factory=list)
    # Attributes whose nodes or edges were along their last axis, and those that were bfloat16.
    transposed: list[tuple[Owner, str]] = field(default_factory=list)
    bfloat16: list[tuple[Owner, str]] = field(default_factory=list)
    # The attributes that are not of nodes or edges, by type. `None` has those of the whole.
    others: dict[Owner | None, dict[str, Any]] = field(default_factory=dict)

    @classmethod
    def read(cls, graph: Graph) -> Note | None:
        if not (stored := graph._native.note(NAME)):
            return None
        fields = torch.load(io.BytesIO(stored), weights_only=True)
        if (version := fields.pop("version")) > VERSION:
            raise InvalidInputError(
                f"graph {graph.name!r} has PyG's attributes in version {version}, and this "
                f"Shardwell reads up to {VERSION}; upgrade it"
            )
        return cls(**fields)

    def write(self, graph: Graph) -> None:
        graph._native.set_note(NAME, _saved({"version": VERSION, **vars(self)}))

    def check_others(self) -> None:
        """Reading a note must never run code, so it can hold only plain values."""
        for name, value in (it for own in self.others.values() for it in own.items()):
            try:
                torch.load(io.BytesIO(_saved(value)), weights_only=True)
            except (pickle.PickleError, TypeError, AttributeError):
                raise InvalidInputError(
                    f"the attribute {name!r} must be made of tensors, numbers, text, lists and "
                    f"dicts, and is a {type(value).__name__}; delete it from the data"
                ) from None


def _saved(value: Any) -> bytes:
    torch.save(value, file := io.BytesIO())
    return file.getvalue()

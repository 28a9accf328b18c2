"""Which of a checkpoint's tables a model's restore takes, and in whose places."""

from typing import Any, NamedTuple

import torch

from .._checkpoints import Checkpoint, Target, as_names, is_unnamed
from .._cluster import Cluster
from .._errors import InvalidInputError
from ._binding import Binding
from ._names import plain_name, some
from ._served import Served
from ._weight import Weight


class Plan(NamedTuple):
    targets: list[Target]
    # Tables that come back under their own names, as they were saved.
    others: list[str]
    # See `Binding.token`.
    tokens: dict[Binding, int | None]


def bindings_by_path(model: torch.nn.Module) -> dict[str, Binding]:
    named = model.named_parameters(remove_duplicate=False)
    return {plain_name(model, name): it._binding for name, it in named if isinstance(it, Weight)}


def plan_restore(
    cluster: Cluster,
    found: Checkpoint,
    state: dict[str, Any],
    model: torch.nn.Module,
    is_warm: bool,
    served: Served | None = None,
    tables: Any = None,
) -> Plan:
    """`tables`, if given, are the only ones to restore, by their live or saved names."""
    chosen, bindings = as_names(tables), bindings_by_path(model)
    records = state.get("tables")
    if records is None:
        records = _by_name(cluster, found, bindings, is_checked=chosen is None)
    if differing := sorted(set(records) ^ set(bindings)):
        raise InvalidInputError(f"only one of them has a table at {some(differing)}")
    sources: dict[Binding, str] = {}
    for path, binding in bindings.items():
        if sources.setdefault(binding, records[path]["name"]) != records[path]["name"]:
            raise InvalidInputError(
                f"the weight at {path} is tied in the model, but was not saved so"
            )
    targets = {
        binding.table.name: Target(source, binding.table.name, is_warm, not binding.adopts)
        for binding, source in sources.items()
        # A table that `save` was told to leave out stays as it is.
        if source in found.tables
        and (chosen is None or binding.is_temporary or {source, binding.table.name} & set(chosen))
    }
    taken = {*sources.values(), *(binding.table.name for binding in sources)}
    if chosen is not None:
        others = [name for name in chosen if name not in taken]
    else:
        dense = _dense_of(found, state)
        ours = list(served.stored_names(found.tables).values()) if served else []
        if served and dense and not ours:
            raise InvalidInputError(f"its dense tables have another name=, as in {min(dense)!r}")
        passed = taken | dense | set(ours) | _holding_rows(cluster)
        others = ours + [it for it in found.tables if it not in passed and not is_unnamed(it)]
    restored = {path: it for path, it in bindings.items() if it.table.name in targets}
    tokens = {} if is_warm else {it: records[path]["token"] for path, it in restored.items()}
    return Plan(list(targets.values()), others, tokens)


def _by_name(
    cluster: Cluster, found: Checkpoint, bindings: dict[str, Binding], is_checked: bool
) -> dict[str, Any]:
    """Version 1 does not say which module had which table."""
    lacking = {binding.table.name for binding in bindings.values()} - set(found.tables)
    unclaimed = set(found.tables) - set(cluster.tables())
    if lacking and unclaimed and is_checked:
        raise InvalidInputError(
            f"it has no table {min(lacking)!r}, but has {some(sorted(map(repr, unclaimed)))}. Use "
            "the names that it was saved with, or choose what to restore with tables="
        )
    return {path: {"name": it.table.name, "token": None} for path, it in bindings.items()}


def _dense_of(found: Checkpoint, state: dict[str, Any]) -> set[str]:
    """The saved model's dense tables, whose values its state has too."""
    if "dense" in state:
        return set(state["dense"]) & set(found.tables)
    return {
        name for name in found.tables if "/" in name and name.rpartition("/")[2] in state["model"]
    }


def _holding_rows(cluster: Cluster) -> set[str]:
    tables = [it for it in cluster.status()["tables"] if not it["lost_slots"]]
    return {it["name"] for it in tables if it["rows"] or it["edges"] or it["shape"] is not None}

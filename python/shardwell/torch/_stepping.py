"""A step of some tables: whose state their rows hold, and what is sent."""

from __future__ import annotations

import secrets
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch

from .. import _native
from .._errors import InvalidInputError, MemoryFullError
from . import _contents, _rules
from ._binding import refit
from ._names import some
from ._ranks import Ranks, on_leader
from ._replicas import Replicas, replicas_of
from ._state_entry import TOKEN, StateEntry
from ._weight import Weight


class Stepping(NamedTuple):
    """One table's part in a step."""

    weight: Weight
    # The rule that the table is to take on, unless it has its own.
    adopted: _rules.Rule | None
    sent: _native.Rule
    # The optimizer's `state`. A weight's entry holds a state that was loaded until the next step.
    states: dict[torch.Tensor, Any]


def has_rows(state: dict[str, Any]) -> bool:
    """Whether it is a loaded state, and not a token or the empty sum that Adagrad starts with."""
    tensors = [it for it in state.values() if type(it) is torch.Tensor and it.ndim == 2]
    return any(map(len, tensors))


def claim(steppings: Iterable[Stepping], ranks: Ranks | None, may_reset: bool = True) -> None:
    """Gives the rows the optimizer's kind of state, and any that it has loaded.

    With `ranks`, all of them call this for the same tables.
    """
    changes = []
    for stepping in steppings:
        weight, adopted, _, states = stepping
        binding, state = weight._binding, states.get(weight, {})
        own = binding.table._settings["optimizer"]
        if has_rows(state):
            changes.append((stepping, adopted or own, True))
        elif adopted is not None:
            is_owner = state.get(TOKEN) == binding.token is not None
            if not is_owner or _rules.layout(adopted) != _rules.layout(own):
                changes.append((stepping, adopted, _resets(stepping, adopted, state.get(TOKEN))))
            elif type(state) is not StateEntry:
                states[weight] = StateEntry(binding.token)
    if not changes:
        return

    def change() -> None:
        try:
            refit([(it.weight._binding, rule, resets) for it, rule, resets in changes])
        except MemoryFullError:
            names = some([repr(stepping.weight.table.name) for stepping, _, _ in changes])
            raise MemoryFullError(
                f"the servers have no memory to add the optimizer's state to table {names}, which "
                "takes a second copy of its rows for a moment. Give the table its optimizer from "
                "the start, as with convert(..., optimizer=shardwell.Adagrad()), or add memory"
            ) from None
        for (weight, _, _, states), _, _ in changes:
            if has_rows(state := states.get(weight, {})):
                _contents.write_state(weight._binding, state)

    # A change that resets nothing is made once, however many ranks ask for it.
    if not any(resets for _, _, resets in changes):
        change()
    elif may_reset:
        on_leader(ranks, change)
    else:
        raise InvalidInputError(
            "each rank of a geo job keeps the rows' state to itself, so it cannot be loaded or "
            "reset. Keep one optimizer for the job, and resume with shardwell.torch.restore"
        )
    for (weight, adopted, _, states), _, _ in changes:
        weight._binding.reopen()
        if adopted is not None:
            weight._binding.token = secrets.randbits(62)
        states[weight] = StateEntry(None if adopted is None else weight._binding.token)


def _resets(stepping: Stepping, adopted: _rules.Rule, token: int | None) -> bool:
    """A new optimizer starts afresh, unless no other in this process has stepped the table."""
    binding = stepping.weight._binding
    has_state = bool(_contents.state_layout(adopted, 1)[0])
    if token is None or binding.token is None or not has_state:
        return has_state and token is None and binding.token is not None
    if token != binding.token:
        raise InvalidInputError(
            f"another optimizer has stepped table {binding.table.name!r} since this one did, and "
            "its rows hold the state of only one. Step it with one optimizer, or give it its own "
            "with convert(..., optimizer=shardwell.Adam())"
        )
    if adopted["kind"] != "Sgd":
        raise InvalidInputError(
            f"the rows of table {binding.table.name!r} hold another state than {adopted} needs. "
            "Make a new optimizer"
        )
    return False


def active_replicas(weights: Iterable[Weight]) -> list[Replicas]:
    found = (replicas_of(weight) for weight in weights if weight._binding.replicas)
    return list(dict.fromkeys(it for it in found if it is not None and it.is_active))


def state_of(weight: Weight, state: dict[str, Any]) -> dict[str, Any] | None:
    """A table's entry in an optimizer's `state_dict`, from that in its `state`."""
    binding = weight._binding
    if has_rows(state):
        return state
    token = state.get(TOKEN)
    if _contents.is_left_out(binding):
        return None if token is None else {"step": torch.zeros(()), TOKEN: token}
    if binding.adopts and token is None:
        return None
    if binding.adopts and binding.token not in (None, token):
        raise InvalidInputError(
            f"another optimizer has stepped table {binding.table.name!r} since this one did, so "
            "this one's state for it is gone. Take its state_dict() before the other's first step"
        )
    return _contents.read_state(binding) or None


def check_loaded(weight: Weight, state: dict[str, Any], adopted: _rules.Rule | None) -> None:
    if has_rows(state):
        rule = adopted or weight.table._settings["optimizer"]
        try:
            _contents.check_state(state, rule, weight.table.dim)
        except InvalidInputError as error:
            raise InvalidInputError(
                f"the state does not fit table {weight.table.name!r}: {error}"
            ) from None


def own_copy(state: dict[str, Any]) -> dict[str, Any]:
    """A loaded state waits for the next step, and its owner may go on changing the original."""
    return {
        name: it.detach().to("cpu", copy=True) if isinstance(it, torch.Tensor) else it
        for name, it in state.items()
    }

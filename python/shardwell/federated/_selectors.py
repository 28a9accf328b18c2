"""Who takes part in a round."""

import json
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass
from functools import partial
from typing import Any

from .. import _checks
from .._errors import InvalidInputError
from .._settings import Normalized
from ._values import as_json


@dataclass(frozen=True, init=False)
class Join:
    """Has a client train, with these settings on top of the federation's `config`."""

    config: dict[str, Any]

    def __init__(self, /, **config: Any) -> None:
        object.__setattr__(self, "config", json.loads(as_json("a client's config", config)))


@dataclass(frozen=True)
class Wait:
    """Has a client sit this round out."""


@dataclass(frozen=True)
class Finish:
    """Ends a client's `tasks()`, for good."""


@dataclass(frozen=True)
class Random(Normalized):
    """Chooses uniformly. The same seed, round and clients give the same choice."""

    seed: int = 0


@dataclass(frozen=True)
class Oort(Normalized):
    """Prefers quick clients with many examples and a high metric `loss` (Lai et al., 2021).

    The share `exploration` of a round, which falls by `decay` to `min_exploration`, goes to new
    clients by their `compute_capacity`. `alpha` is the exponent of the penalty for being slow.
    """

    seed: int = 0
    exploration: float = 0.9
    decay: float = 0.98
    min_exploration: float = 0.2
    alpha: float = 2.0

    def __post_init__(self) -> None:
        super().__post_init__()
        shares = self.exploration, self.decay, self.min_exploration
        if self.alpha < 0 or not all(0 <= it <= 1 for it in shares):
            raise InvalidInputError(f"alpha is at least 0, and the shares from 0 to 1: {self}")


Choose = Callable[[int, dict[str, dict[str, Any]]], Mapping[str, Join | Wait | Finish]]
Selector = Random | Oort | Choose


def to_wire(selector: Selector | None) -> Callable[[str], tuple[str, str]] | str | None:
    """A function from an offer to a choice, or a built-in selector as JSON."""
    if selector is None:
        return None
    if isinstance(selector, Random | Oort):
        return json.dumps({"Oort" if isinstance(selector, Oort) else "Random": asdict(selector)})
    if not callable(selector) or isinstance(selector, type):
        raise InvalidInputError(
            f"selector must be Random(), Oort() or a function, not {selector!r}"
        )
    return partial(_choose, selector)


def _choose(selector: Any, offered: str) -> tuple[str, str]:
    offer, has_state = json.loads(offered), hasattr(selector, "state_dict")
    if has_state and offer["state"]:
        selector.load_state_dict(json.loads(offer["state"]))
    chosen = selector(offer["round"], offer["reports"])
    if not isinstance(chosen, Mapping):
        raise InvalidInputError(f"a selector gives a dict by client, not {type(chosen).__name__}")
    told = {_checks.text("a client's name", name): _spell(it) for name, it in chosen.items()}
    return json.dumps(told), as_json(
        "the selector's state", selector.state_dict()
    ) if has_state else ""


def _spell(instruction: object) -> object:
    if isinstance(instruction, Join):
        return {"Join": instruction.config}
    if not isinstance(instruction, Wait | Finish):
        raise InvalidInputError(f"a selector gives Join(), Wait() or Finish(), not {instruction!r}")
    return "Wait" if isinstance(instruction, Wait) else "Finish"

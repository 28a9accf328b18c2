"""The side that runs the rounds."""

from __future__ import annotations

import contextlib
import json
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

from .. import _checks, _native
from .._errors import InvalidInputError, ShardwellError, UnavailableError
from . import _options, _selectors
from ._custom import Runner
from ._model import Form, Model
from ._privacy import Release
from ._values import as_json, pack

if TYPE_CHECKING:
    from .._cluster import Cluster

# The same for each round, or a function of its number.
_MOST_BARREN = 3
PerRound = Mapping[str, Any] | Callable[[int], Mapping[str, Any]] | None


class Score(NamedTuple):
    """What one client has said of a round or of an evaluation."""

    examples: int
    metrics: dict[str, float]


@dataclass(frozen=True)
class Round:
    """A round that has ended, or an evaluation after so many rounds.

    `joined` got a task, and the answers of `counted` were used. `reasons` says why each of
    `dropped` was given up. `absent` are enrolled, and had not reported. `metrics` are means,
    weighted by examples. `results` has each client's own, unless `secure` or `privacy` is on.
    """

    number: int
    joined: list[str]
    counted: list[str]
    dropped: list[str]
    reasons: dict[str, str]
    metrics: dict[str, float]
    absent: list[str] = field(default_factory=list)
    results: dict[str, Score] = field(default_factory=dict, compare=False, repr=False)
    # Of all counted clients, unless there is privacy. Then `epsilon` is what has been spent.
    examples: int | None = field(default=None, compare=False)
    epsilon: float | None = None


def _round(wire: _native.Round) -> Round:
    text, epsilon, results = wire
    scores = {name: Score(*it) for name, it in results.items()}
    return Round(**json.loads(text) | {"epsilon": epsilon, "results": scores})


def _at(given: PerRound, round: int) -> Any:
    return given(round) if callable(given) else {} if given is None else given


def _briefing(config: Any, extra: Any) -> tuple[str, bytes]:
    return as_json("config", config), pack("extra", extra)


class Federation:
    """A model that clients train in rounds, from `Cluster.federation`."""

    def __init__(
        self, cluster: Cluster, name: str, selector: Any = None, strategy: Any = None
    ) -> None:
        self._name, self._cluster, self._given = name, cluster, (selector, strategy)
        self._selector = _selectors.to_wire(selector)
        self._runner = Runner(strategy) if _options.is_custom(strategy) else None

    @cached_property
    def _native(self) -> _native.Federation:
        """A copy in another process connects when it is first used."""
        return _native.Federation(self._cluster._native, self.name, None)

    @property
    def name(self) -> str:
        """The federation's name."""
        return self._name

    @property
    def epsilon(self) -> float | None:
        """With privacy, what all rounds and evaluations so far have cost, at its `delta`."""
        return None if (spent := self._native.spending()) is None else spent[0]

    @property
    def clip_norm(self) -> float | None:
        """With privacy, the norm that the next round's changes are scaled down to."""
        return None if (spent := self._native.spending()) is None else spent[1]

    @property
    def releases(self) -> list[Release]:
        """What `epsilon` is made of, for another accountant."""
        return [Release(*it) for it in spent[2]] if (spent := self._native.spending()) else []

    def enroll(self, client_name: str) -> str:
        """Gives a client's token: the same one each time, until it is revoked."""
        return self._native.enroll(_checks.text("a client's name", client_name))

    def revoke(self, client_name: str) -> None:
        """Ends a client's token and its connections. An update of its that has counted stays."""
        self._native.revoke(_checks.text("a client's name", client_name))

    def rounds(
        self, *, config: PerRound = None, extra: PerRound = None, finish: bool = True
    ) -> Iterator[Round]:
        """Runs the rounds that remain, each when it is asked for.

        One that stays below `min_clients` raises `UnavailableError`; a new call goes on with it.
        `config` goes on top of the federation's, and `extra` is arrays for `task.extra`. Each may
        be a function of the round's number. At the end, the clients are told to `finish`.
        """
        if self._native.is_custom() and self._runner is None:
            raise InvalidInputError(
                f"federation {self.name!r} has a strategy of your own; give it again as strategy="
            )

        def brief(round: int) -> tuple[str, bytes]:
            arrays = _at(extra, round)
            if self._runner and isinstance(arrays, Mapping):
                arrays = {**self._runner.extra(self._native, round), **arrays}
            return _briefing(_at(config, round), arrays)

        barren = 0
        while (step := self._native.step(self._selector, brief, not finish)) is not None:
            if isinstance(step, _native.Updates):
                assert self._runner is not None
                self._runner.aggregate(self._native, step)
                continue
            try:
                yield (round := _round(step))
            except GeneratorExit:
                # A loop that breaks off at the last round has still ended the run.
                if finish and self._native.is_complete():
                    with contextlib.suppress(ShardwellError):
                        self._native.finish()
                raise
            # A drawn round is released whatever came, so a bug could spend all epsilon on noise.
            is_refused = any("refused" in it for it in round.reasons.values())
            barren = 0 if round.counted else barren + is_refused
            if barren == _MOST_BARREN:
                raise UnavailableError(
                    f"every update of {barren} rounds was refused; the clients have been told why"
                )

    def evaluate(
        self,
        *,
        clients: Iterable[str] | None = None,
        config: Mapping[str, Any] | None = None,
        extra: Mapping[str, Any] | None = None,
        bounds: Mapping[str, tuple[float, float]] | None = None,
        noise_multiplier: float | None = None,
    ) -> Round:
        """Has `clients`, by default all that report, score the model. Nothing moves.

        With privacy, only the metrics in `bounds` are released, with noise that `epsilon` counts.
        """
        if isinstance(clients, str):
            raise InvalidInputError(f"clients must be a list of names, not {clients!r}")
        options = {
            "clients": None
            if clients is None
            else [_checks.text("a client's name", it) for it in clients],
            "bounds": _bounds(bounds),
            "noise_multiplier": None
            if noise_multiplier is None
            else _checks.real("noise_multiplier", noise_multiplier),
        }
        briefing = _briefing({} if config is None else config, {} if extra is None else extra)
        return _round(self._native.evaluate(json.dumps(options), briefing))

    def model(self) -> Model:
        """As the latest round has left it."""
        return Form.unwrap(self._native.model(True))[1]

    def set_model(self, model: Mapping[str, Any]) -> None:
        """Replaces some or all of the model's tensors, and saves them. Moments stay."""
        form, current = Form.unwrap(self._native.model(True))
        given = current | dict(model) if isinstance(model, Mapping) else model
        tensors = form.shared(given, rounds=True)
        if name := form.changed("frozen", model) or form.changed("personal", model):
            raise InvalidInputError(
                f"{name!r} is {form.roles[name].kind}, so the federation's copy cannot change"
            )
        self._native.set_model(tensors)

    def close(self) -> None:
        """Tells the clients to finish, and discards the federation. Only a `checkpoint` stays."""
        self._native.close()

    def __repr__(self) -> str:
        return f"Federation({self.name!r})"

    def __reduce__(self) -> tuple[Any, ...]:
        return Federation, (self._cluster, self.name, *self._given)


def _bounds(given: Any) -> dict[str, list[float]]:
    pairs = json.loads(as_json("bounds", {} if given is None else given))
    if not all(isinstance(it, list) and len(it) == 2 for it in pairs.values()):
        raise InvalidInputError(f"bounds must have a (low, high) for each metric, not {given!r}")
    return {name: [_checks.real("a bound", it) for it in pair] for name, pair in pairs.items()}


def open_federation(cluster: Cluster, name: str, initial: Any, named: dict[str, Any]) -> Federation:
    """`named` has the settings that the caller has given."""
    name = _checks.text("a federation's name", name)
    federation, wire = Federation(cluster, name, named.get("selector"), named.get("strategy")), None
    if initial is not None:
        roles = (named.get(it) for it in ("buffers", "frozen", "personal"))
        wire = Form.first(initial, *roles), _options.to_wire(named)
    elif named.keys() - {"selector", "strategy" if federation._runner else ""}:
        raise InvalidInputError(
            "settings need the initial model; the name alone opens a federation"
        )
    federation._native = _native.Federation(cluster._native, name, wire)
    if federation._runner and not federation._native.is_custom():
        raise InvalidInputError(f"federation {name!r} has a built-in strategy")
    if isinstance(named.get("selector"), _selectors.Oort) and federation._native.is_secret():
        raise InvalidInputError(f"Oort needs each client's loss, which federation {name!r} hides")
    return federation

"""Strategies that are written in Python, and run on the driver."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from functools import cached_property
from typing import Any

from .. import _native
from .._errors import InvalidInputError
from ._model import Form, Model
from ._values import Arrays, pack, unpack


class Update:
    """What `client` has sent: its `model`, its `examples`, its `metrics` and its `extra` arrays.

    The first two are within `max_norm` and `max_examples`.
    """

    def __init__(
        self,
        client: str,
        model: _native.Model,
        examples: int,
        metrics: dict[str, float],
        extra: bytes,
    ) -> None:
        self.client, self.examples, self.metrics, self._extra = client, examples, metrics, extra
        self.model = Form.unwrap(model)[1]

    @cached_property
    def extra(self) -> Arrays:
        """Nothing has checked their names, shapes or values."""
        return unpack(f"the extra arrays of {self.client!r}", self._extra)

    def __repr__(self) -> str:
        return f"Update({self.client!r}, examples={self.examples})"


class Strategy(ABC):
    """The base of your own strategies. Their models lack the frozen and personal tensors."""

    @abstractmethod
    def aggregate(self, round: int, model: Model, updates: Iterator[Update]) -> Mapping[str, Any]:
        """Gives the model that follows `model`. Each update is fetched when it is asked for."""

    def extra(self, round: int, model: Model) -> Mapping[str, Any]:
        """The arrays that the round's clients find in `task.extra`."""
        return {}

    def state_dict(self) -> Mapping[str, Any]:
        """Arrays that are saved with each round."""
        return {}

    def load_state_dict(self, state: Arrays) -> None:
        """Takes those back, when the federation resumes or a round is made again."""
        if state:
            raise InvalidInputError("a strategy with a state_dict needs a load_state_dict too")


Aggregate = Callable[[int, Model, Iterator[Update]], Mapping[str, Any]]


class _Function(Strategy):
    def __init__(self, function: Aggregate) -> None:
        self._function = function

    def aggregate(self, round: int, model: Model, updates: Iterator[Update]) -> Mapping[str, Any]:
        return self._function(round, model, updates)


class _BegunAnew(BaseException):
    """It passes through a strategy's own `except Exception`."""


class _Once(Iterator[Update]):
    """A second loop would find no updates, and so leave the model as it was."""

    def __init__(self, updates: Iterator[Update]) -> None:
        self._updates, self._is_spent = updates, False

    def __iter__(self) -> _Once:
        if self._is_spent:
            raise InvalidInputError("a strategy can loop over its updates once; use list(updates)")
        return self

    def __next__(self) -> Update:
        if (update := next(self._updates, None)) is None:
            self._is_spent = True
            raise StopIteration
        return update


class Runner:
    """Keeps a strategy's state in step with the federation's rounds."""

    def __init__(self, strategy: Strategy | Aggregate) -> None:
        self._strategy = strategy if isinstance(strategy, Strategy) else _Function(strategy)
        self._first = self._packed()
        # The round that its state is for.
        self._round: int | None = None

    def extra(self, federation: _native.Federation, round: int) -> Mapping[str, Any]:
        if type(self._strategy).extra is Strategy.extra:
            return {}
        self._turn_to(federation, round)
        return self._strategy.extra(round, Form.unwrap(federation.model(False))[1])

    def aggregate(self, federation: _native.Federation, waiting: _native.Updates) -> None:
        round, count, wire = waiting.describe()
        form, model = Form.unwrap(wire)

        def fetch(position: int) -> Update:
            if (found := waiting.get(position)) is None:
                raise _BegunAnew
            return Update(*found)

        self._turn_to(federation, round)
        self._round = None
        try:
            new = self._strategy.aggregate(round, model, _Once(map(fetch, range(count))))
        except _BegunAnew:
            return
        if not isinstance(new, Mapping):
            raise InvalidInputError(f"a strategy gives the next model, not {type(new).__name__}")
        waiting.conclude(form.shared(new, rounds=True), self._packed())
        self._round = round + 1

    def _packed(self) -> bytes:
        return pack("a strategy's state", self._strategy.state_dict())

    def _turn_to(self, federation: _native.Federation, round: int) -> None:
        if self._round != round:
            saved = federation.strategy_state() if round > 1 else self._first
            self._strategy.load_state_dict(unpack("a strategy's state", saved))
            self._round = round

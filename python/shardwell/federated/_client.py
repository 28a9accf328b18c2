"""The side that trains."""

from __future__ import annotations

import json
import logging
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from .. import _checks, _native, _tls
from .._errors import InvalidInputError
from .._tls import File
from . import _values
from ._model import Form, Model
from ._options import threshold_of
from ._privacy import SecureAggregation
from ._undo import Undo


class Task:
    """What the client named `client` is to do in `round`: train `model` by `config`, and `submit`.

    If it `is_evaluation`, the client is to `score` the model instead. The model's arrays are the
    task's own. `extra` has the driver's other arrays, and `state` is the client's.
    """

    def __init__(self, client: Client, native: _native.Task, model: _native.Model) -> None:
        self.round, self.client, self.is_evaluation, config, extra = native.describe()
        self.config: dict[str, Any] = json.loads(config)
        self.extra = _values.unpack("the driver's extra arrays", extra)
        ticket, last_counted = native.tickets()
        if client._undo and client._undo.ticket != last_counted:
            client._undo.apply()
        client._undo = None
        self._undo = None if self.is_evaluation else Undo(ticket, client.state, client.personal)
        self._owner, self.state = client, client.state
        self._native, self._personal = native, client.personal
        self._form, self.model = Form.unwrap(model)
        self.model.update(self._own(client.personal))
        self._refusal: InvalidInputError | None = None
        self._while_sending: Callable[[], AbstractContextManager[None]] | None = None

    def submit(
        self,
        model: Mapping[str, Any],
        examples: int,
        metrics: Mapping[str, Any] | None = None,
        *,
        extra: Mapping[str, Any] | None = None,
    ) -> bool:
        """Sends the trained model, as arrays or a `state_dict()`. Says whether it counted.

        It does not if the round was begun anew. An update that is unsound or late raises
        `InvalidInputError`; after an unsound one, another may be sent. Under privacy, no change
        has been sent in place of unsound numbers. Frozen and personal tensors are not sent, and may
        be left out. `extra` is arrays for a strategy of your own.
        """
        scored, tensors = _scored(examples, metrics), self._form.shared(model)
        packed = _values.pack("extra", {} if extra is None else extra)
        if why := self._form.tie(model):
            self._send(self._native.refuse, why)
        if name := self._form.changed("frozen", model):
            why = f"{name!r} has changed, and is frozen; a client may change only personal tensors"
            self._send(self._native.refuse, why)
        if not self.is_evaluation:
            self._personal.update(self._own(model))
        if self._while_sending:
            tensors = [(*it[:4], it[4].copy()) for it in tensors]
        if is_counted := self._send(self._native.submit, tensors, *scored, packed):
            self._owner._undo = self._undo
        return is_counted

    def score(self, examples: int, metrics: Mapping[str, Any]) -> bool:
        """Answers an evaluation. Says whether the answer counted."""
        return self._send(self._native.score, *_scored(examples, metrics))

    def __repr__(self) -> str:
        return f"Task(round={self.round})"

    def _own(self, given: Mapping[str, Any]) -> _values.Arrays:
        """Copies of the personal tensors that are given."""
        names = [it for it in self._form.named("personal") if it in given]
        arrays = _values.as_arrays("a model", {it: given[it] for it in names})
        for name, array in arrays.items():
            if array.shape != (shape := self._form.fixed[name].shape):
                raise InvalidInputError(f"{name!r} must have shape {shape}, not {array.shape}")
        return {name: it.astype(self._form.roles[name].dtype) for name, it in arrays.items()}

    def _send(self, call: Callable[..., bool], *arguments: Any) -> bool:
        try:
            with (self._while_sending or nullcontext)():
                return call(*arguments)
        except InvalidInputError as refusal:
            self._refusal = refusal
            raise

    def _run(self, function: Callable[[Task], object]) -> None:
        try:
            if (result := function(self)) is not None and not isinstance(result, bool):
                raise InvalidInputError(
                    "a client's function calls task.submit or task.score, and returns nothing"
                )
        except InvalidInputError as error:
            if error is not self._refusal:
                raise
            logging.getLogger("shardwell").warning("shardwell: client %r: %s", self.client, error)


def _scored(examples: Any, metrics: Any) -> tuple[int, dict[str, float]]:
    if metrics is not None and not isinstance(metrics, Mapping):
        raise InvalidInputError(f"metrics must be a dict, not {type(metrics).__name__}")
    numbers = {
        _checks.text("a metric's name", name): _metric(name, it)
        for name, it in (metrics or {}).items()
    }
    return _checks.integer("examples", examples, 0), numbers


def _metric(name: str, value: Any) -> float:
    try:
        return float((value.detach() if hasattr(value, "detach") else value).__float__())
    except (AttributeError, OverflowError, RuntimeError, TypeError, ValueError):
        raise InvalidInputError(f"the metric {name!r} must be a number, not {value!r}") from None


class Client:
    """One participant in the federation `name`, with its token from `Federation.enroll`.

    It dials out to the coordinator at `address`, which may be one of several with commas, and
    waits for as long as that answers. One that is away is looked for during `timeout` seconds.
    `info` is its first `report`. The TLS options are those of `connect`. It is a context manager.

    With `secure`, it raises at a task without secure aggregation, or with a lower threshold.
    `personal` has its personal tensors as last submitted, and `state` what its tasks keep there.
    """

    def __init__(
        self,
        address: str,
        name: str,
        *,
        token: str,
        info: Mapping[str, Any] | None = None,
        secure: SecureAggregation | None = None,
        tls_ca: File | None = None,
        tls_cert: File | None = None,
        tls_key: File | None = None,
        timeout: float = 60.0,
    ) -> None:
        if not isinstance(token, str):
            raise InvalidInputError(f"token must be text, not {type(token).__name__}")
        self._address, self._name = _checks.text("address", address), _checks.text("name", name)
        self.personal, self.state = Model(), dict[str, Any]()
        self._undo: Undo | None = None
        self._native = _native.FederatedClient(
            address,
            name,
            (
                token.strip().encode(errors="replace").decode(),
                _checks.seconds("timeout", timeout),
                _tls.files(tls_ca, tls_cert, tls_key),
            ),
            _values.as_json("info", {} if info is None else info),
            0 if secure is None else threshold_of(secure),
        )

    def tasks(self) -> Iterator[Task]:
        """Yields a task for each round that it joins, until it is told to finish.

        Going on to the next without a `submit` gives the task up.
        """
        while (found := self._native.next_task(True)) is not None:
            yield Task(self, *found)

    def run(self, function: Callable[[Task], object]) -> None:
        """Calls `function` for each task, as `simulate` does. A refused update is only logged."""
        for task in self.tasks():
            task._run(function)

    def report(self, /, **values: float | str) -> None:
        """Adds numbers or strings to what the selector sees of this client."""
        self._native.report(_values.as_json("a report", values))

    def close(self) -> None:
        """Closes its connections."""
        self._native.close()

    def __enter__(self) -> Client:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"Client({self._address!r}, {self._name!r})"

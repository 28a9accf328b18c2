"""The side that trains."""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping
from typing import Any

from .. import _checks, _native, _tls
from .._errors import InvalidInputError
from .._tls import File
from . import _values


class Task:
    """What a client is to do in `round`: train `model`, a dict of its own arrays, by `config`."""

    def __init__(self, native: _native.Task, round: int, config: str, model: _native.Model) -> None:
        self.round, self.model = round, _values.from_wire(model)
        self.config: dict[str, Any] = json.loads(config)
        self._native, self._buffers = native, {name: it for name, _, it in model[0] if it}

    def submit(
        self, model: Mapping[str, Any], examples: int, metrics: Mapping[str, Any] | None = None
    ) -> bool:
        """Sends the trained model, as arrays or a `state_dict()`. Says whether it counted.

        It does not if the round was begun anew. An update that is unsound or late raises
        `InvalidInputError`; after an unsound one, another may be sent.
        """
        if metrics is not None and not isinstance(metrics, Mapping):
            raise InvalidInputError(f"metrics must be a dict, not {type(metrics).__name__}")
        numbers = {
            _checks.text("a metric's name", name): _metric(name, it)
            for name, it in (metrics or {}).items()
        }
        tensors = _values.to_wire(_values.as_arrays(model), self._buffers)
        return self._native.submit(tensors, _checks.integer("examples", examples, 0), numbers)

    def __repr__(self) -> str:
        return f"Task(round={self.round})"


def _metric(name: str, value: Any) -> float:
    return _checks.real(
        f"the metric {name!r}", value.detach() if hasattr(value, "detach") else value
    )


class Client:
    """One participant in the federation `name`, with its token from `Federation.enroll`.

    It dials out to the coordinator at `address`, which may be one of several with commas, and
    waits for as long as that answers. One that is away is looked for during `timeout` seconds.
    `info` is its first `report`. The TLS options are those of `connect`. It is a context manager.
    """

    def __init__(
        self,
        address: str,
        name: str,
        *,
        token: str,
        info: Mapping[str, Any] | None = None,
        tls_ca: File | None = None,
        tls_cert: File | None = None,
        tls_key: File | None = None,
        timeout: float = 60.0,
    ) -> None:
        if not isinstance(token, str):
            raise InvalidInputError(f"token must be text, not {type(token).__name__}")
        self._address, self._name = _checks.text("address", address), _checks.text("name", name)
        self._native = _native.FederatedClient(
            address,
            name,
            token.strip().encode(errors="replace").decode(),
            _checks.seconds("timeout", timeout),
            _tls.files(tls_ca, tls_cert, tls_key),
            _values.as_json("info", {} if info is None else info),
        )

    def tasks(self) -> Iterator[Task]:
        """Yields a task for each round that it joins, until it is told to finish.

        Going on to the next without a `submit` gives the task up.
        """
        while (found := self._native.next_task()) is not None:
            yield Task(*found)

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

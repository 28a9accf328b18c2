"""The side that runs the rounds."""

from __future__ import annotations

import json
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any, Literal

from .. import _checks, _native
from .._checkpoints import as_url
from .._errors import InvalidInputError
from . import _selectors, _values
from ._strategies import FedAvg, Strategy
from ._values import Model

if TYPE_CHECKING:
    from .._cluster import Cluster

Upload = Literal["float32", "float16", "int8"]


@dataclass(frozen=True)
class Round:
    """A round that has ended.

    `joined` were told to train, and the updates of `counted` went into the model. `reasons` says
    why each of `dropped` was given up. `metrics` are means over the updates, weighted by examples.
    """

    number: int
    joined: list[str]
    counted: list[str]
    dropped: list[str]
    reasons: dict[str, str]
    metrics: dict[str, float]


class Federation:
    """A model that clients train in rounds, from `Cluster.federation`."""

    def __init__(self, cluster: Cluster, name: str, selector: _selectors.Selector) -> None:
        _selectors.to_wire(selector)
        self._name, self._cluster, self._selector = name, cluster, selector

    @cached_property
    def _native(self) -> _native.Federation:
        """A copy in another process connects when it is first used."""
        return _native.Federation(self._cluster._native, self.name, None)

    @property
    def name(self) -> str:
        """The federation's name."""
        return self._name

    def enroll(self, client_name: str) -> str:
        """Gives a client's token: the same one each time, until it is revoked."""
        return self._native.enroll(_checks.text("a client's name", client_name))

    def revoke(self, client_name: str) -> None:
        """Ends a client's token and its connections. An update of its that has counted stays."""
        self._native.revoke(_checks.text("a client's name", client_name))

    def rounds(self) -> Iterator[Round]:
        """Runs the rounds that remain, each when it is asked for.

        One that stays below `min_clients` raises `UnavailableError`; a new call goes on with it.
        """
        while (text := self._native.next_round(*_selectors.to_wire(self._selector))) is not None:
            fields = json.loads(text)
            yield Round(**fields)

    def model(self) -> Model:
        """As the latest round has left it. Floats are float32, and other types are kept."""
        return _values.from_wire(self._native.model())

    def close(self) -> None:
        """Tells the clients to finish, and frees the coordinator's memory. A checkpoint stays."""
        self._native.close()

    def __repr__(self) -> str:
        return f"Federation({self.name!r})"

    def __reduce__(self) -> tuple[Any, ...]:
        return Federation, (self._cluster, self.name, self._selector)


def open_federation(
    cluster: Cluster,
    name: str,
    initial: Any,
    selector: _selectors.Selector,
    buffers: Any,
    **given: Any,
) -> Federation:
    federation, wire = (
        Federation(cluster, _checks.text("a federation's name", name), selector),
        None,
    )
    if initial is not None:
        model = _values.as_arrays(initial)
        wire = _values.to_wire(model, _values.buffers_of(model, buffers)), _options(**given)
    elif buffers is not None or given != {
        it: (cluster.federation.__kwdefaults__ or {})[it] for it in given
    }:
        raise InvalidInputError(
            "settings need the initial model; the name alone opens a federation"
        )
    federation._native = _native.Federation(cluster._native, name, wire)
    return federation


def _options(
    strategy: Any,
    upload: Any,
    deadline: Any,
    max_norm: Any,
    config: Any,
    checkpoint: Any,
    keep: Any,
    **counts: Any,
) -> str:
    if not isinstance(strategy, Strategy):
        raise InvalidInputError(f"strategy must be one such as {FedAvg()}, not {strategy!r}")
    _checks.choice("upload", upload, Upload)
    seconds, nanos = divmod(round(min(_checks.seconds("deadline", deadline), 1e9) * 1e9), 10**9)
    options = {
        **{
            name: _checks.integer(name, it, int(name != "retries"), 2**32 - 1)
            for name, it in counts.items()
        },
        "strategy": strategy._to_wire(),
        "upload": upload,
        "deadline": {"secs": seconds, "nanos": nanos},
        "max_norm": None if max_norm is None else _checks.real("max_norm", max_norm),
        "config": json.loads(_values.as_json("config", {} if config is None else config)),
        "checkpoint": None if checkpoint is None else as_url(checkpoint),
        "keep": None if keep is None else _checks.integer("keep", keep, 1),
    }
    return json.dumps(options)

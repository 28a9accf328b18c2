"""From the arguments of `Cluster.federation` to the extension's."""

from __future__ import annotations

import json
from dataclasses import asdict
from typing import Any, Literal

from .. import _checks
from .._checkpoints import as_url
from .._errors import InvalidInputError
from . import _selectors
from ._custom import Strategy
from ._privacy import Privacy, SecureAggregation
from ._strategies import BuiltIn, FedAvg
from ._values import as_json

Upload = Literal["float32", "float16", "int8"]


def is_custom(strategy: object) -> bool:
    return isinstance(strategy, Strategy) or (callable(strategy) and not isinstance(strategy, type))


def _instance(name: str, value: Any, kind: type) -> Any:
    if not isinstance(value, kind):
        raise InvalidInputError(f"{name} must be a {kind.__name__}(...), not {value!r}")
    return value


def threshold_of(secure: Any) -> int:
    return int(_instance("secure", secure, SecureAggregation).threshold)


def _strategy(strategy: Any) -> dict[str, Any]:
    if is_custom(strategy):
        return {"kind": "Custom"}
    if not isinstance(strategy, BuiltIn):
        raise InvalidInputError(
            f"strategy must be one such as {FedAvg()}, a Strategy or a function, not {strategy!r}"
        )
    return strategy._to_wire()


def _value(name: str, value: Any) -> object:
    match name:
        case "strategy":
            return _strategy(value)
        case "selector":
            return json.loads(wire) if isinstance(wire := _selectors.to_wire(value), str) else None
        case "upload":
            _checks.choice(name, value, Upload)
            return value
        case "deadline":
            seconds, nanos = divmod(round(min(_checks.seconds(name, value), 1e9) * 1e9), 10**9)
            return {"secs": seconds, "nanos": nanos}
        case "config":
            return json.loads(as_json(name, {} if value is None else value))
        case "rounds" | "clients_per_round" | "min_clients" | "retries":
            return _checks.integer(name, value, int(name != "retries"), 2**32 - 1)
        case _ if value is None:
            return None
        case "max_norm":
            return _checks.real(name, value)
        case "checkpoint":
            return as_url(value)
        case "threshold":
            return threshold_of(value)
        case "privacy":
            return asdict(_instance(name, value, Privacy))
        case _:
            return _checks.integer(name, value, 1)


def to_wire(named: dict[str, Any]) -> str:
    """From the settings that the caller has named."""
    fields = {"threshold" if name == "secure" else name: it for name, it in named.items()}
    roles = ("buffers", "frozen", "personal")
    options = {name: _value(name, it) for name, it in fields.items() if name not in roles}
    is_own = callable(_selectors.to_wire(named.get("selector")))
    return json.dumps(options | {"needs_selector": is_own, "named": list(fields)})

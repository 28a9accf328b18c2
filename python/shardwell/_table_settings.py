"""From the arguments of `sparse_table` to the settings that the extension reads."""

from datetime import timedelta
from typing import Any, Literal

from . import _checks, _settings
from ._errors import InvalidInputError

Dtype = Literal["float32", "float16", "bfloat16"]
OnFull = Literal["raise", "drop"]

DEFAULT_INIT = _settings.Normal()
DEFAULT_MAX_WAITING = 7_000_000
_DEFAULTS = {
    "optimizer": None,
    "dtype": "float32",
    "admit_after": 1,
    "max_waiting": DEFAULT_MAX_WAITING,
    "ttl": None,
    "max_rows": None,
    "track_scores": False,
    "drop_when_full": False,
}


def of_optimizer(optimizer: _settings.Optimizer | None) -> dict[str, Any] | None:
    if optimizer is not None and not isinstance(optimizer, _settings.Optimizer):
        raise InvalidInputError(
            f"optimizer must be one of Shardwell's, such as shardwell.Adagrad(), not {optimizer!r}"
        )
    return None if optimizer is None else _settings.to_wire(optimizer)


def given(
    optimizer: _settings.Optimizer | None,
    init: _settings.Init,
    dtype: Dtype,
    admit_after: int,
    max_waiting: int,
    ttl: float | timedelta | None,
    max_rows: int | None,
    track_scores: bool,
    on_full: OnFull,
) -> dict[str, Any]:
    """The settings that differ from their defaults."""
    if not isinstance(init, _settings.Init):
        raise InvalidInputError(f"init must be a Normal, Uniform or Constant, not {init!r}")
    _checks.choice("dtype", dtype, Dtype)
    _checks.choice("on_full", on_full, OnFull)
    seconds = ttl.total_seconds() if isinstance(ttl, timedelta) else ttl
    settings = {
        "optimizer": of_optimizer(optimizer),
        "dtype": dtype,
        "admit_after": _checks.integer("admit_after", admit_after, 1, 2**24 - 1),
        "max_waiting": _checks.integer("max_waiting", max_waiting, 1),
        "ttl": None if seconds is None else _checks.real("ttl", seconds),
        "max_rows": None if max_rows is None else _checks.integer("max_rows", max_rows, 1),
        "track_scores": bool(track_scores),
        "drop_when_full": on_full == "drop",
    }
    changed = {name: value for name, value in settings.items() if value != _DEFAULTS[name]}
    return changed if init is DEFAULT_INIT else {**changed, "init": _settings.to_wire(init)}

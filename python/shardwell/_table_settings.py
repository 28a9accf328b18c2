"""Between the arguments of `sparse_table` and the settings that the extension reads."""

from datetime import timedelta
from typing import Any, Literal

from . import _checks, _settings
from ._errors import InvalidInputError

Dtype = Literal["float32", "float16", "bfloat16"]
OnFull = Literal["raise", "drop"]

# The settings that bound a table's size. A script's own outlast a restore.
LIMITS = ("admit_after", "max_waiting", "ttl", "max_rows", "drop_when_full", "resident")


class _Unnamed:
    def __repr__(self) -> str:
        return "..."


# The default of an argument for which `None` has a meaning of its own.
UNNAMED: Any = _Unnamed()


def of_optimizer(optimizer: _settings.Optimizer | None) -> dict[str, Any] | None:
    if optimizer is not None and not isinstance(optimizer, _settings.Optimizer):
        raise InvalidInputError(
            f"optimizer must be one of Shardwell's, such as shardwell.Adagrad(), not {optimizer!r}"
        )
    return None if optimizer is None else _settings.to_wire(optimizer)


def to_wire(**arguments: Any) -> dict[str, Any]:
    """Checks the arguments that were named, and leaves the others out."""
    named = {name: value for name, value in arguments.items() if value is not UNNAMED}
    return dict(_one_to_wire(name, value) for name, value in named.items())


def _one_to_wire(name: str, value: Any) -> tuple[str, Any]:
    match name:
        case "optimizer":
            return name, of_optimizer(value)
        case "init":
            if not isinstance(value, _settings.Init):
                raise InvalidInputError(
                    f"init must be a Normal, Uniform or Constant, not {value!r}"
                )
            return name, _settings.to_wire(value)
        case "dtype":
            _checks.choice(name, value, Dtype)
            return name, value
        case "admit_after":
            return name, _checks.integer(name, value, 1, 2**24 - 1)
        case "max_waiting":
            return name, _checks.integer(name, value, 1)
        case "ttl":
            seconds = value.total_seconds() if isinstance(value, timedelta) else value
            return name, None if seconds is None else _checks.real(name, seconds)
        case "max_rows":
            return name, None if value is None else _checks.integer(name, value, 1)
        case "track_scores":
            return name, bool(value)
        case "resident":
            return name, True if value else None
        case "on_full":
            _checks.choice(name, value, OnFull)
            return "drop_when_full", value == "drop"
    raise TypeError(f"a table has no setting {name!r}")


def from_wire(settings: dict[str, Any]) -> dict[str, Any]:
    """The arguments of `sparse_table` that give these settings."""
    plain = ("dtype", "admit_after", "max_waiting", "ttl", "max_rows", "track_scores")
    return {
        "dim": settings["dim"],
        "optimizer": settings["optimizer"] and _settings.from_wire(settings["optimizer"]),
        "init": _settings.from_wire(settings["init"]),
        **{name: settings[name] for name in plain},
        "on_full": "drop" if settings["drop_when_full"] else "raise",
        "resident": bool(settings.get("resident")),
    }

"""Optimizers and initializers: frozen values that the servers act on."""

import dataclasses
import json
from dataclasses import KW_ONLY, dataclass
from typing import Any

from . import _checks, _native
from ._errors import InvalidInputError


@dataclass(frozen=True)
class Normalized:
    """Normalizes each field by its type, so that equal settings compare equal."""

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            name, value = field.name, getattr(self, field.name)
            if field.type is bool:
                value = bool(value)
            elif field.type is int:
                value = _checks.integer(name, value, 0, 2**64 - 1)
            elif field.type is float:
                value = _checks.real(name, value)
            elif isinstance(value, tuple | list) and len(value) == 2:
                value = tuple(_checks.real(name, item) for item in value)
            else:
                raise InvalidInputError(f"{name} must be a pair of numbers, not {value!r}")
            object.__setattr__(self, name, value)


@dataclass(frozen=True)
class _Settings(Normalized):
    def __post_init__(self) -> None:
        super().__post_init__()
        check = _native.check_init if isinstance(self, Init) else _native.check_optimizer
        check(json.dumps(to_wire(self)))


@dataclass(frozen=True)
class Init(_Settings):
    """What a row holds before its first write: a function of seed, table name and id alone."""


@dataclass(frozen=True)
class Normal(Init):
    """Rows start normally distributed around zero."""

    std: float = 0.01
    seed: int = 0


@dataclass(frozen=True)
class Uniform(Init):
    """Rows start uniformly distributed from `low` to `high`."""

    low: float = 0.0
    high: float = 1.0
    seed: int = 0


@dataclass(frozen=True)
class Constant(Init):
    """Rows start with `value` throughout."""

    value: float = 0.0


@dataclass(frozen=True)
class Optimizer(_Settings):
    """How a push moves a row. Only pushed rows move, and steps are counted per row."""

    lr: float


@dataclass(frozen=True)
class SGD(Optimizer):
    """`torch.optim.SGD`."""

    lr: float = 1e-3
    momentum: float = 0.0
    dampening: float = 0.0
    weight_decay: float = 0.0
    nesterov: bool = False
    _: KW_ONLY
    maximize: bool = False


@dataclass(frozen=True)
class _Adagrad(Optimizer):
    lr: float = 1e-2
    lr_decay: float = 0.0
    weight_decay: float = 0.0
    initial_accumulator_value: float = 0.0
    eps: float = 1e-10
    _: KW_ONLY
    maximize: bool = False


@dataclass(frozen=True)
class Adagrad(_Adagrad):
    """`torch.optim.Adagrad`."""


@dataclass(frozen=True)
class RowwiseAdagrad(_Adagrad):
    """Adagrad that sums the mean of a row's squared gradients: one number of state per row."""


@dataclass(frozen=True)
class _Adam(Optimizer):
    lr: float = 1e-3
    betas: tuple[float, float] = (0.9, 0.999)
    eps: float = 1e-8
    weight_decay: float = 0.0
    amsgrad: bool = False
    _: KW_ONLY
    maximize: bool = False


@dataclass(frozen=True)
class Adam(_Adam):
    """`torch.optim.Adam`."""


@dataclass(frozen=True)
class AdamW(_Adam):
    """`torch.optim.AdamW`."""

    weight_decay: float = 1e-2


@dataclass(frozen=True)
class Ftrl(Optimizer):
    """FTRL-Proximal (McMahan et al., 2013), with `lr` for alpha. `l1` makes weights exactly 0."""

    lr: float = 1e-2
    l1: float = 0.0
    l2: float = 0.0
    beta: float = 0.0
    initial_accumulator_value: float = 0.0


_KINDS: dict[str, type[_Settings]] = {
    "Normal": Normal,
    "Uniform": Uniform,
    "Constant": Constant,
    "Sgd": SGD,
    "Adagrad": Adagrad,
    "RowwiseAdagrad": RowwiseAdagrad,
    "Adam": Adam,
    "AdamW": AdamW,
    "Ftrl": Ftrl,
}


def to_wire(settings: _Settings) -> dict[str, Any]:
    """The form that the extension reads."""
    fields = dataclasses.asdict(settings)
    if "betas" in fields:
        fields["beta1"], fields["beta2"] = fields.pop("betas")
    kind = next(name for name, kind in _KINDS.items() if isinstance(settings, kind))
    return {"kind": kind, **fields}


def from_wire(wire: dict[str, Any]) -> Any:
    """The optimizer or the initializer that `to_wire` gave this form."""
    fields = dict(wire)
    if "beta1" in fields:
        fields["betas"] = fields.pop("beta1"), fields.pop("beta2")
    return _KINDS[fields.pop("kind")](**fields)

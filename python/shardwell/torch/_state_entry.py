"""`optimizer.state[weight]`, which refuses to pass for the state that the servers hold."""

from __future__ import annotations

from typing import Any

import torch

from .._errors import InvalidInputError
from ._stand_in import CASTS, DESCRIBING, Function, as_plain, name_of

# See `Binding.token`.
TOKEN = "table_token"
_ON_SERVERS = frozenset(["exp_avg", "exp_avg_sq", "max_exp_avg_sq", "momentum_buffer", "sum"])
_ADVICE = (
    "the optimizer's state for a table is on the servers. Read it from optimizer.state_dict(), "
    "change it with optimizer.load_state_dict(), or reset it with optimizer.state.clear(). "
    "If the optimizer is wrapped in another, as in TorchRec, call those of the torch.optim one"
)


class _Step(torch.Tensor):
    """PyTorch's optimizers expect a step in every state, but each row counts its own."""

    @classmethod
    def __torch_function__(
        cls, function: Function, types: Any, arguments: Any = (), keywords: Any = None
    ) -> Any:
        name = name_of(function)
        if name in CASTS or name in ("data", "detach"):
            return arguments[0]
        if name not in DESCRIBING and name not in ("shape", "size", "numel", "_grad", "grad"):
            raise InvalidInputError(_ADVICE)
        with as_plain():
            return function(*arguments, **(keywords or {}))

    def __repr__(self) -> str:  # type: ignore[override]
        return "<counted for each row, on the servers>"


class StateEntry(dict[str, Any]):
    """Holds the token of an optimizer that a table has taken on."""

    def __init__(self, token: int | None) -> None:
        super().__init__(step=torch.zeros(()).as_subclass(_Step))
        if token is not None:
            self[TOKEN] = token

    def __missing__(self, name: str) -> Any:
        raise InvalidInputError(_ADVICE) if name in _ON_SERVERS else KeyError(name)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return dict, ({**self, "step": torch.zeros(())} if self else {},)

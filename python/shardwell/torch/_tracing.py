"""Refuses tracers, which would record the rows of their example as constants."""

import torch

from .._errors import InvalidInputError


def check_not_traced() -> None:
    is_recorded = torch._C._len_torch_dispatch_stack() and (
        torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.PROXY) is not None
    )
    if is_recorded or torch._C._get_tracing_state():
        raise_traced()
    if torch._C._are_functorch_transforms_active():
        raise InvalidInputError(
            "torch.func cannot transform a lookup in a table. Look the rows up outside and pass "
            "them in, or use torch.autograd.grad"
        )


def raise_traced() -> None:
    raise InvalidInputError(
        "a model with tables cannot be traced or exported, since its rows are on the servers. "
        "Use torch.compile, or export shardwell.torch.freeze(model)"
    )

"""Names of parameters and modules, as they would be without `torch.compile` and DDP."""

import torch
from torch.nn.parallel import DataParallel, DistributedDataParallel


def wrappers(model: torch.nn.Module) -> list[DistributedDataParallel]:
    return [it for it in model.modules() if isinstance(it, DistributedDataParallel)]


def plain_name(model: torch.nn.Module, name: str) -> str:
    """For a dotted path from `model`."""
    parts = []
    module: torch.nn.Module | None = model
    for part in name.split("."):
        is_parallel = isinstance(module, DataParallel | DistributedDataParallel)
        if part != "_orig_mod" and not (is_parallel and part == "module"):
            parts.append(part)
        module = None if module is None else module._modules.get(part)
    return ".".join(parts)


def plain_guesses(name: str) -> list[str]:
    """What a stored name may be without wrappers, which can no longer be seen. Likeliest first."""
    parts = [part for part in name.split(".") if part != "_orig_mod"]
    without = [parts[:at] + parts[at + 1 :] for at, part in enumerate(parts) if part == "module"]
    return [".".join(it) for it in [parts, *without]]


def some(names: list[str]) -> str:
    return ", ".join(names[:5]) + (f" and {len(names) - 5} more" if len(names) > 5 else "")

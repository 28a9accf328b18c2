"""Checkpoint hooks for Accelerate, for tables that are too large for a `state_dict`."""

import functools
import os
from collections.abc import Callable
from typing import Any

import torch

from ._beside import all_ranks, restore_tables, save_tables
from ._holders import leave_out_rows, tables_of
from ._ranks import on_leader

__all__ = ["register_table_hooks"]


def register_table_hooks(accelerator: Any, model: torch.nn.Module, folder: str = "tables") -> None:
    """Has `save_state` and `load_state` cover the model's tables, in `folder` of their directory.

    Call it before `accelerator.prepare`. Only those two calls leave the rows out of `state_dict()`.
    """
    tables_of(model)

    def without_rows(method: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(method)
        def wrapper(*arguments: Any, **keywords: Any) -> Any:
            with leave_out_rows(model):
                return method(*arguments, **keywords)

        return wrapper

    def save(models: Any, weights: Any, directory: str) -> None:
        on_leader(all_ranks(), lambda: save_tables(model, os.path.join(directory, folder)).number)

    def load(models: Any, directory: str) -> None:
        restore_tables(model, os.path.join(directory, folder), None)

    accelerator.register_save_state_pre_hook(save)
    accelerator.register_load_state_pre_hook(load)
    # Accelerate takes the model's state before it calls a hook, and calls none afterwards.
    accelerator.save_state = without_rows(accelerator.save_state)
    accelerator.load_state = without_rows(accelerator.load_state)

"""A checkpoint plug-in for Lightning, for tables that are too large for a `state_dict`."""

import copy
import os
from typing import Any

import torch
from lightning.fabric.utilities.cloud_io import get_filesystem
from lightning.pytorch.plugins.io import TorchCheckpointIO

from .._callers import frames, is_inside
from .._errors import InvalidInputError
from . import _contents
from ._beside import restore_tables, save_tables
from ._binding import Binding
from ._holders import tables_of
from ._weight import Weight

__all__ = ["TableCheckpointIO"]

_KEY = "shardwell_tables"
_SUFFIX = ".tables"


class TableCheckpointIO(TorchCheckpointIO):
    """Has the servers save the model's tables in `<checkpoint>.tables`, and restore them from it.

    Pass it as `Trainer(plugins=[TableCheckpointIO(model)])`. Only that trainer's checkpoints
    leave the rows out of `state_dict()`.
    """

    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__()
        tables_of(model)
        self._model = model

    def save_checkpoint(
        self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None
    ) -> None:
        """Saves the tables, and then the file that names them."""
        url = os.fspath(path) + _SUFFIX
        saved = save_tables(self._model, url)
        place = {"folder": os.path.basename(url), "number": saved.number}
        super().save_checkpoint({**checkpoint, _KEY: place}, path, storage_options)

    def load_checkpoint(self, path: Any, *arguments: Any, **keywords: Any) -> dict[str, Any]:
        """Reads the file, and restores the tables that it names."""
        checkpoint: dict[str, Any] = super().load_checkpoint(path, *arguments, **keywords)
        if place := checkpoint.get(_KEY):
            # The name is in the file, so that a link to it, or a renamed one, finds the tables.
            url = os.path.join(os.path.dirname(os.fspath(path)), os.path.basename(place["folder"]))
            restore_tables(self._model, url, place["number"])
            self._fill_in(checkpoint)
        elif lacking := [it for it in self._weights() if it not in checkpoint["state_dict"]]:
            raise InvalidInputError(f"{path} has no rows for {lacking}, and names no tables")
        return checkpoint

    def remove_checkpoint(self, path: Any) -> None:
        """Removes the file, and its tables."""
        super().remove_checkpoint(path)
        files, url = get_filesystem(path), os.fspath(path) + _SUFFIX
        if files.exists(url):
            files.rm(url, recursive=True)

    def _weights(self) -> dict[str, Weight]:
        named = self._model.named_parameters(remove_duplicate=False)
        return {name: weight for name, weight in named if isinstance(weight, Weight)}

    def _fill_in(self, checkpoint: dict[str, Any]) -> None:
        """Completes the checkpoint's states with the restored tables."""
        for name, weight in self._weights().items():
            # Loading a weight into itself leaves its table as it is.
            checkpoint.get("state_dict", {}).setdefault(name, weight)
            # `WeightAveraging` loads the average over the tables, and then this state.
            if (current := checkpoint.get("current_model_state")) is not None:
                current.setdefault(name, copy.deepcopy(weight))


def _saving_strategy() -> Any:
    """The strategy that is taking a state for its plug-in, if any. Lightning has no hook there."""
    for frame in frames():
        if not str(frame.f_globals.get("__name__")).startswith("lightning.pytorch.strategies"):
            continue
        if frame.f_code.co_name == "_collect_rank_zero_results":
            return frame.f_locals["self"]._strategy
        if frame.f_code.co_name in ("lightning_module_state_dict", "optimizer_state"):
            is_saving = is_inside("lightning.pytorch", "dump_checkpoint")
            return frame.f_locals["self"] if is_saving else None
    return None


def _is_saved_by_plugin(binding: Binding) -> bool:
    plugin = _saving_strategy()
    # A plug-in may be wrapped in others.
    while plugin is not None and not isinstance(plugin, TableCheckpointIO):
        plugin = getattr(plugin, "checkpoint_io", None)
    return plugin is not None and binding in tables_of(plugin._model)


_contents.plugin_checks.append(_is_saved_by_plugin)

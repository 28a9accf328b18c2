"""A checkpoint plug-in for Lightning, for tables that are too large for a `state_dict`."""

import os
from typing import Any

import torch
from lightning.fabric.utilities.cloud_io import get_filesystem
from lightning.pytorch.plugins.io import TorchCheckpointIO

from .._errors import InvalidInputError
from ._beside import restore_tables, save_tables
from ._holders import leave_out_rows
from ._matching import bindings_by_path

__all__ = ["TableCheckpointIO"]

_KEY = "shardwell_tables"
_SUFFIX = ".tables"


class TableCheckpointIO(TorchCheckpointIO):
    """Has the servers save the model's tables in `<checkpoint>.tables`, and restore them from it.

    Pass it as `Trainer(plugins=[TableCheckpointIO(model)])`. The rows stay out of `state_dict()`.
    """

    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__()
        leave_out_rows(model)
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
        elif lacking := _lacking_rows(self._model, checkpoint["state_dict"]):
            raise InvalidInputError(f"{path} has no rows for {lacking}, and names no tables")
        return checkpoint

    def remove_checkpoint(self, path: Any) -> None:
        """Removes the file, and its tables."""
        super().remove_checkpoint(path)
        files, url = get_filesystem(path), os.fspath(path) + _SUFFIX
        if files.exists(url):
            files.rm(url, recursive=True)


def _lacking_rows(model: torch.nn.Module, state: dict[str, Any]) -> list[str]:
    return [path for path in bindings_by_path(model) if path not in state]

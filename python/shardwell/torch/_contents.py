"""A whole table's rows and optimizer state, as tensors in this process."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from contextvars import ContextVar
from typing import Any

import numpy as np
import torch

from .. import _native
from .._arrays import Ids, Rows, as_ids
from .._errors import InvalidInputError, MemoryFullError
from .._sparse import SparseTable
from ._binding import Binding

# The most that is brought into this process, or copied, for one table.
MOST_BYTES = 2**30
# The numbers in one call, which bounds the copies that are made on the way.
_CHUNK_NUMBERS = 4 << 20


_is_checkpointing = ContextVar("is_checkpointing", default=False)
# Each says whether a framework is now taking a state whose table a plug-in will save.
plugin_checks: list[Callable[[Binding], bool]] = []


@contextlib.contextmanager
def checkpointing() -> Iterator[None]:
    """Inside, no `state_dict` holds what the servers have, since they save it themselves."""
    token = _is_checkpointing.set(True)
    try:
        yield
    finally:
        _is_checkpointing.reset(token)


def is_left_out(binding: Binding | None = None) -> bool:
    if _is_checkpointing.get():
        return True
    if binding is None:
        return False
    return binding.leaves_out_rows or any(is_saving(binding) for is_saving in plugin_checks)


def check_size(binding: Binding, what: str, width: int) -> None:
    """Refuses to copy a table of which `width` numbers for each row are too many."""
    rows = max(binding.size or 0, len(binding.table))
    if 4 * rows * width > MOST_BYTES:
        raise InvalidInputError(
            f"{what} would copy {4 * rows * width / 2**30:.1f} GiB of table "
            f"{binding.table.name!r}, and the limit is {MOST_BYTES / 2**30:g} GiB. Save it with "
            "shardwell.torch.save, or leave its rows out with shardwell.torch.leave_out_rows(model)"
        )


def chunks(count: int, width: int) -> Iterator[slice]:
    step = max(1, _CHUNK_NUMBERS // width)
    return (slice(start, min(start + step, count)) for start in range(0, count, step))


def scan(table: _native.Table) -> tuple[Ids, Rows]:
    """All ids in ascending order, and their rows."""
    pages = list(table.items(max(1, _CHUNK_NUMBERS // table.dim())))
    ids = np.concatenate([np.empty(0, np.int64), *(ids for ids, _ in pages)])
    rows = np.concatenate([np.empty(0, np.float32), *(rows for _, rows in pages)])
    del pages
    order = ids.argsort()
    return ids[order], rows.reshape(-1, table.dim())[order]


def written_ids(table: SparseTable) -> Ids:
    return np.concatenate([np.empty(0, np.int64), *(ids for ids, _ in table.items())])


def write(table: _native.Table, ids: Ids, rows: torch.Tensor) -> None:
    for chunk in chunks(len(ids), table.dim()):
        values = rows[chunk].detach().to("cpu", torch.float32).contiguous()
        table.assign(np.ascontiguousarray(ids[chunk]), values.numpy().reshape(-1))


def with_unwritten(binding: Binding, ids: Ids) -> Ids:
    """A table with a size has a row for every id below it, written or not."""
    size = binding.size or 0
    return np.concatenate([ids[ids < 0], np.arange(size, dtype=np.int64), ids[ids >= size]])


def _unless_counting(ids: Ids) -> torch.Tensor | None:
    """Ids from 0 without a gap go unsaid, which gives the tensors that `nn.Embedding` has."""
    is_counting = not len(ids) or (ids[0] == 0 and ids[-1] == len(ids) - 1)
    return None if is_counting else torch.from_numpy(ids)


def read_rows(binding: Binding, what: str) -> tuple[torch.Tensor | None, torch.Tensor]:
    """The ids, unless they count from 0, and the rows."""
    check_size(binding, what, binding.table.dim)
    binding.write_edits()
    ids, rows = scan(binding.table._native)
    if len(every := with_unwritten(binding, ids)) > len(ids):
        ids, rows = every, binding.table._exact().pull(every)
    # The copy is an ordinary tensor, whose memory is PyTorch's.
    return _unless_counting(ids), torch.from_numpy(rows).clone()


def check_rows(ids: Any, rows: Any, width: int) -> Ids:
    """Gives the ids of rows that can be loaded, and says what is wrong with others."""
    if not isinstance(rows, torch.Tensor) or rows.ndim != 2 or rows.shape[1] != width:
        found = tuple(rows.shape) if isinstance(rows, torch.Tensor) else type(rows).__name__
        raise InvalidInputError(f"size mismatch: expected rows of {width} numbers, not {found}")
    array = np.arange(len(rows), dtype=np.int64) if ids is None else as_ids(ids)
    if array.shape != (len(rows),):
        raise InvalidInputError(f"size mismatch: {len(rows)} rows, but ids of shape {array.shape}")
    if rows.is_meta:
        raise InvalidInputError("the rows are on the meta device, and have no values")
    if not all(rows[chunk].float().isfinite().all() for chunk in chunks(len(rows), width)):
        raise InvalidInputError("the rows hold a NaN or an infinity")
    return array


def load_rows(binding: Binding, ids: Any, rows: Any) -> None:
    """Makes these the table's only rows. Those that it had before keep their optimizer state.

    The table is never emptied on the way, so several ranks may load the same rows at once.
    """
    array = check_rows(ids, rows, binding.table.dim)
    # More rows are fine, since a table takes ids beyond its size.
    if ids is None and binding.size is not None and len(rows) < binding.size:
        raise InvalidInputError(f"size mismatch: {len(rows)} rows, not {binding.size}")
    binding.write_edits()
    binding.fork()
    replace_rows(binding, array, rows, None)


def replace_rows(binding: Binding, ids: Ids, rows: torch.Tensor, removed: Ids | None) -> None:
    """Writes checked rows, and removes `removed` or else all others. A refusal changes nothing."""
    table, settings = binding.table, binding.table.settings
    if len(rows) > (settings["max_rows"] or len(rows)):
        raise InvalidInputError(f"{len(rows)} rows are over the max_rows of {settings['max_rows']}")
    largest = torch.finfo(getattr(torch, settings["dtype"])).max
    if len(rows) and max(rows.max().item(), -rows.min().item()) > largest:
        raise InvalidInputError(f"the rows hold a number that is too large for {settings['dtype']}")
    old = written_ids(table)
    # New rows go first, since only they can be refused, and they can be taken back.
    is_new = ~np.isin(ids, old)
    try:
        if settings["max_rows"] is None and is_new.any():
            write(table._native, ids[is_new], rows[torch.from_numpy(is_new)])
    except MemoryFullError:
        table.remove(ids[is_new])
        raise MemoryFullError(
            f"the servers have no memory for the rows of table {table.name!r}; it is unchanged"
        ) from None
    try:
        table.remove(old[~np.isin(old, ids)] if removed is None else removed)
        if settings["max_rows"] is not None or not is_new.all():
            write(table._native, ids, rows)
    finally:
        binding.outdate()


def state_layout(rule: Mapping[str, Any] | None, dim: int) -> tuple[dict[str, int], bool]:
    """PyTorch's names for a row's state, with their widths, and whether a step count follows."""
    match rule:
        case {"kind": "Sgd", "momentum": momentum, "dampening": dampening} if momentum:
            return {"momentum_buffer": dim}, bool(dampening)
        case {"kind": "Adagrad" | "RowwiseAdagrad" as kind, "lr_decay": decay}:
            return {"sum": dim if kind == "Adagrad" else 1}, bool(decay)
        case {"kind": "Adam" | "AdamW", "amsgrad": amsgrad}:
            names = ["exp_avg", "exp_avg_sq", *(["max_exp_avg_sq"] if amsgrad else [])]
            return dict.fromkeys(names, dim), True
        case {"kind": "Ftrl"}:
            return {"sum": dim, "linear": dim}, False
    return {}, False


def read_state(binding: Binding) -> dict[str, torch.Tensor]:
    """The rows' optimizer state under PyTorch's names, with `row_steps` and perhaps `ids`."""
    binding.reopen()
    rule = binding.table._settings["optimizer"]
    widths, counts_steps = state_layout(rule, binding.table.dim)
    if not widths:
        return {}
    check_size(binding, "the optimizer's state_dict()", max(widths.values()))
    ids, words = scan(binding.table._native.optimizer_state())
    if len(every := with_unwritten(binding, ids)) > len(ids):
        whole = np.zeros((len(every), words.shape[1]), np.float32)
        whole[:, : widths.get("sum", 0)] = rule.get("initial_accumulator_value", 0)
        whole[every.searchsorted(ids)] = words
        ids, words = every, whole
    columns = torch.split(torch.from_numpy(words), [*widths.values(), int(counts_steps)], dim=1)
    state = {
        name: column.clone(memory_format=torch.contiguous_format)
        for name, column in zip(widths, columns, strict=False)
    }
    state["step"] = torch.zeros(())
    if counts_steps:
        steps = words[:, -1].view(np.uint32).astype(np.int64)
        state |= {
            "row_steps": torch.from_numpy(steps),
            "step": torch.tensor(float(steps.max(initial=0))),
        }
    if (listed := _unless_counting(ids)) is not None:
        state["ids"] = listed
    return state


def check_state(state: Mapping[str, Any], rule: Mapping[str, Any], dim: int) -> Ids:
    """Gives the ids of a state that suits this optimizer."""
    widths, _ = state_layout(rule, dim)
    if lacking := [name for name in widths if state.get(name) is None]:
        raise InvalidInputError(f"its optimizer, {rule['kind']}, needs {lacking} in the state")
    found = [
        check_rows(state.get("ids"), state[name].to_dense(), it) for name, it in widths.items()
    ]
    counted = [*found, *([state["row_steps"]] if "row_steps" in state else [])]
    if len({len(it) for it in counted}) > 1:
        raise InvalidInputError("size mismatch: the state's tensors differ in length")
    return found[0] if found else np.empty(0, np.int64)


def write_state(binding: Binding, state: Mapping[str, Any]) -> None:
    """Takes what `read_state` or a `torch.optim` optimizer gave."""
    rule, dim = binding.table._settings["optimizer"], binding.table.dim
    widths, counts_steps = state_layout(rule, dim)
    if not widths:
        return
    ids = check_state(state, rule, dim)
    columns = [state[name].to_dense().detach().to("cpu", torch.float32) for name in widths]
    if counts_steps:
        # PyTorch's SGD keeps no count, but has taken a step if it has a momentum buffer.
        steps = torch.as_tensor(state.get("row_steps", state.get("step", 1)))
        steps = steps.to("cpu", torch.int32).expand(len(ids)).contiguous()
        columns.append(steps.view(torch.float32)[:, None])
    write(binding.table._native.optimizer_state(), ids, torch.cat(columns, dim=1))

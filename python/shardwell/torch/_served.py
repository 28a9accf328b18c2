"""Trains a model's dense parameters on the servers, and keeps its copies of them in step."""

from __future__ import annotations

import weakref
from typing import Any

import torch
from torch.utils.weak import WeakIdKeyDictionary

from .. import _checks, _native, _settings
from .._arrays import Rows
from .._dense import DenseTable
from .._errors import InvalidInputError
from .._job import Job
from . import _contents, _rules
from ._buffers import buffers_by_table, pack, read_buffer
from ._dense import DEFAULT_NAME, cluster_of, is_plain, parameters_by_table, pull_into
from ._gradients import flat
from ._names import plain_guesses

# Parameters that a warm start has loaded. Their values win over those of tables that exist.
restored_parameters: Any = WeakIdKeyDictionary()


class Served:
    """Takes the place of a dense optimizer.

    A parameter gets its table once it is trainable. Changes made to it here go to the table.
    """

    def __init__(
        self,
        model: torch.nn.Module,
        optimizer: _settings.Optimizer,
        job: Job | None,
        name: str | None,
    ) -> None:
        self._model, self._optimizer, self._job = model, optimizer, job
        self.cluster = cluster_of(model, job)
        self.prefix = DEFAULT_NAME if name is None else _checks.text("name", name)
        self._parameters = parameters_by_table(model, self.prefix)
        self._tables: dict[str, DenseTable] = {}
        # What each parameter was when it last agreed with its table: a checksum, or a copy.
        self._marks: dict[str, Any] = {}
        self._arrays: dict[str, tuple[int, Rows | None]] = {}
        self._rule = _settings.to_wire(optimizer)
        self._tuning = _rules.Tuning(self._rule)
        existing = set(self.cluster.tables())
        self._check_is_own(existing, is_named=name is not None)
        group = {"params": list(self._parameters.values()), **_rules.as_group(self._rule)}
        self.param_groups = [group]
        self._open(
            [at for at, it in self._parameters.items() if it.requires_grad or at in existing]
        )
        for at, table in self._tables.items():
            if restored_parameters.pop(self._parameters[at], False):
                table.assign(self._parameters[at])
        self.pull()
        if not restored_parameters.pop(model, False):
            self._read_buffers(existing)
        self.cluster._mirrors.add(self)

    @property
    def table_names(self) -> list[str]:
        """Those that it has, or may have."""
        return [*self._parameters, *buffers_by_table(self._model, self.prefix)]

    def _check_is_own(self, existing: set[str], is_named: bool) -> None:
        earlier = self.cluster._served.setdefault(self.prefix, {})
        for at, parameter in self._parameters.items():
            if not is_named and at in existing and at in earlier and earlier[at]() is not parameter:
                raise InvalidInputError(
                    f"table {at!r} has another model's weights, which this one would take. Give "
                    f"this Optimizer its own name=, or pass name={self.prefix!r} to share them"
                )
        earlier.update({at: weakref.ref(it) for at, it in self._parameters.items()})

    def _open(self, names: list[str]) -> None:
        for at in names:
            parameter = self._parameters[at]
            self._tables[at] = self.cluster.dense_table(at, parameter, optimizer=self._optimizer)
        self._mark(names)

    def _mark(self, names: list[str]) -> None:
        self._marks |= self._marks_now(names)

    def _marks_now(self, names: list[str]) -> dict[str, Any]:
        arrays = {at: array for at in names if (array := self._array(at)) is not None}
        sums = dict(zip(arrays, _native.checksums(list(arrays.values())), strict=True))
        return {
            at: sums[at] if at in sums else self._parameters[at].detach().clone() for at in names
        }

    def _array(self, at: str) -> Rows | None:
        """The parameter's own memory, if it is plain. Making the array anew each time is slow."""
        parameter = self._parameters[at]
        if not is_plain(parameter):
            return None
        address, array = self._arrays.get(at, (0, None))
        if address != parameter.data_ptr() or array is None or len(array) != parameter.numel():
            address, array = self._arrays[at] = parameter.data_ptr(), flat(parameter)
        return array

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        raise InvalidInputError(
            "parameters on the servers are those of the model when the Optimizer was made"
        )

    def zero_grad(self, set_to_none: bool) -> None:
        for parameter in self._parameters.values():
            if set_to_none:
                parameter.grad = None
            elif parameter.grad is not None:
                parameter.grad = torch.zeros_like(parameter.grad)

    def write_edits(self) -> None:
        """A version counter would miss a change through `.data`, so this goes by the values."""
        for at, mark in self._marks_now(list(self._marks)).items():
            if not _is_same(mark, self._marks[at]):
                self._tables[at].assign(self._parameters[at])
                self._marks[at] = mark

    def write_buffers(self) -> None:
        """As under DDP, one rank's buffers count."""
        buffers, job = buffers_by_table(self._model, self.prefix), self._job
        if not buffers:
            return
        if job is not None and job.rank:
            states = job.workers()
            if any(states[rank] != "lost" for rank in range(job.rank)):
                return
        for at, buffer in buffers.items():
            packed = pack(buffer)
            try:
                self.cluster.dense_table(at, packed).assign(packed)
            except InvalidInputError:  # The buffer has grown.
                self.cluster.drop(at)
                self.cluster.dense_table(at, packed)

    def _read_buffers(self, names: set[str]) -> None:
        for at, buffer in buffers_by_table(self._model, self.prefix).items():
            if at in names:
                read_buffer(self.cluster.dense_table(at), buffer)

    def open_unfrozen(self) -> None:
        if len(self._tables) < len(self._parameters):
            closed = [(at, it) for at, it in self._parameters.items() if at not in self._tables]
            self._open([at for at, it in closed if it.requires_grad])

    def gradients(self) -> list[tuple[_native.Dense, Rows, _native.Rule]]:
        """They belong to the parameters as they are here, so any edits go first."""
        self.write_edits()
        sent = self._tuning.of(self.param_groups[0], self._rule)
        return [
            (table._native, flat(grad.to_dense().float()), sent)
            for at, table in self._tables.items()
            if (grad := self._parameters[at].grad) is not None
        ]

    def pull(self) -> None:
        pull_into(
            self.cluster, [(table, self._parameters[at]) for at, table in self._tables.items()]
        )
        self._mark(list(self._tables))

    def refresh(self) -> None:
        self.write_edits()
        self.pull()

    def stored_names(self, names: list[str]) -> dict[str, str]:
        """For each of its tables, the one among `names`, which may be from under a wrapper."""
        ours, start = set(self.table_names), self.prefix + "/"
        found = {name: name for name in names if name in ours}
        for name in names:
            if name.startswith(start) and name not in ours:
                guesses = [start + it for it in plain_guesses(name.removeprefix(start))]
                for at in [it for it in guesses if it in self._parameters][:1]:
                    found.setdefault(at, name)
        return found

    def follow_restore(self, names: list[str]) -> None:
        """The restored tables win over what has been changed here."""
        stored = self.stored_names(names)
        for at, name in stored.items():
            if at not in self._parameters:
                continue
            table = self.cluster.dense_table(name)
            if name != at:
                self._open([at])
                self._tables[at].assign(table.pull())
                if (state := self._read_state(table)) is not None:
                    self._write_state(self._tables[at], state)
            elif table.shape == self._parameters[at].shape:
                self._tables[at] = table
        self._mark([at for at in stored if at in self._tables])
        self._read_buffers(set(stored))

    def step(self) -> None:
        """Follows the servers' step."""
        self.pull()
        for at in self._tables:
            torch.autograd.graph.increment_version(self._parameters[at])

    def _read_state(self, table: DenseTable) -> torch.Tensor | None:
        """The words of its blocks, in their order."""
        if not _contents.state_layout(self._rule, 1)[0]:
            return None
        _, words = _contents.scan(table._native.optimizer_state())
        return torch.from_numpy(words).view(torch.int32).clone()

    def _write_state(self, table: DenseTable, words: torch.Tensor) -> None:
        native = table._native.optimizer_state()
        ids, old = _contents.scan(native)
        if old.shape != words.shape:
            raise InvalidInputError(f"the optimizer's state does not fit table {table.name!r}")
        _contents.write(native, ids, words.view(torch.float32))

    def state_dict(self) -> dict[str, Any]:
        tables = {} if _contents.is_left_out() else self._tables
        states = {at.removeprefix(self.prefix): self._read_state(it) for at, it in tables.items()}
        return {
            "state": {name: it for name, it in states.items() if it is not None},
            "param_groups": [{**self.param_groups[0], "params": []}],
        }

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        states = {f"{self.prefix}{name}": it for name, it in state_dict["state"].items()}
        if len(state_dict["param_groups"]) != 1 or not set(states) <= set(self._parameters):
            raise InvalidInputError("the state is not that of these dense tables")
        self._open([at for at in states if at not in self._tables])
        for at, words in states.items():
            self._write_state(self._tables[at], words)
        group = self.param_groups[0]
        group.update(state_dict["param_groups"][0], params=group["params"])

    def __reduce_ex__(self, protocol: Any) -> Any:
        raise InvalidInputError(
            "a copy of this Optimizer would train the same dense tables. Copy its state_dict(), "
            "or make another Optimizer with its own name="
        )


def _is_same(left: Any, right: Any) -> bool:
    if isinstance(left, torch.Tensor) and isinstance(right, torch.Tensor):
        return torch.equal(left, right.to(left))
    return isinstance(left, int) and isinstance(right, int) and left == right

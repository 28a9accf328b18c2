"""Models, and what is done with each of their tensors."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping
from fnmatch import fnmatchcase
from typing import Any, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from .. import _checks, _native
from .._checkpoints import Url, as_url
from .._errors import InvalidInputError
from ._values import Arrays, as_arrays

Names = Iterable[str] | Callable[[str], bool]
Module = TypeVar("Module")

_FIXED = ("frozen", "personal")


class Model(dict[str, NDArray[Any]]):
    """A model's NumPy arrays, by name."""

    def load_into(self, module: Module) -> Module:
        """Sets a PyTorch module's state, in its own dtypes and devices. Gives the module."""
        import torch

        target: Any = module
        target.load_state_dict({name: torch.as_tensor(it) for name, it in self.items()})
        return module


def load_model(url: Url, round: int | None = None) -> Model:
    """Reads the model in a federation's `checkpoint`, by default the latest, with no cluster."""
    number = None if round is None else _checks.integer("round", round, 0)
    return Form.unwrap(_native.load_federated_model(as_url(url), number))[1]


class Role(NamedTuple):
    # "weights", "buffer", "frozen" or "personal".
    kind: str
    dtype: str


def _chosen(what: str, given: Names | None, model: Arrays) -> set[str]:
    if callable(given):
        return set(filter(given, model))
    if isinstance(given, str) or not isinstance(given, Iterable | None):
        raise InvalidInputError(f"{what} must be a list of names or patterns, not {given!r}")
    chosen: set[str] = set()
    for pattern in (_checks.text(f"a name in {what}", it) for it in given or ()):
        found = [pattern] if pattern in model else [it for it in model if fnmatchcase(it, pattern)]
        if not found:
            raise InvalidInputError(f"the model has no {pattern!r}, which {what} names")
        chosen.update(found)
    return chosen


def _has_no_mean(array: NDArray[Any], is_buffer: bool) -> bool:
    """As with a mask of infinities, or a seed that float64 would round."""
    if array.dtype.kind == "f":
        return bool(np.isinf(array).any() or (is_buffer and np.isnan(array).any()))
    return array.size > 0 and max(int(array.max()), -int(array.min())) >= 2**53


class Form:
    """Each tensor's role, and the values of the fixed ones."""

    def __init__(self, roles: dict[str, Role], fixed: Arrays) -> None:
        self.roles, self.fixed = roles, fixed

    @classmethod
    def first(
        cls, initial: Any, buffers: Names | None, frozen: Names | None, personal: Names | None
    ) -> list[_native.Tensor]:
        """The tensors of a first model."""
        model = as_arrays("a model", initial)
        usual = {it for it in model if it.rpartition(".")[2] in ("running_mean", "running_var")}
        averaged = usual if buffers is None else _chosen("buffers", buffers, model)
        still, own = _chosen("frozen", frozen, model), _chosen("personal", personal, model)
        if callable(personal) and not own:
            raise InvalidInputError("personal chooses none of the model's tensors")
        roles = {}
        for name, array in model.items():
            is_float = array.dtype.kind == "f"
            is_double = hasattr(initial[name], "dtype") and array.itemsize >= 8
            dtype = ("float64" if is_double else "float32") if is_float else array.dtype.name
            if name in own:
                roles[name] = Role("personal", dtype)
            elif name in still or _has_no_mean(array, name in averaged):
                roles[name] = Role("frozen", dtype)
            else:
                roles[name] = Role(
                    "weights" if is_float and name not in averaged else "buffer", dtype
                )
        if why := (form := cls(roles, {})).tie(initial):
            raise InvalidInputError(why)
        return form._tensors(model)

    @classmethod
    def unwrap(cls, wire: _native.Model) -> tuple[Form, Model]:
        """The weights are views of one array."""
        (tensors, words, fixed), form, model = wire, cls({}, {}), Model()
        sections = [
            "fixed" if kind in _FIXED else kind if kind == "buffer" else dtype
            for _, _, kind, dtype in tensors
        ]
        counts = dict.fromkeys(["buffer", "float64", "float32", "fixed"], 0)
        for section, (_, shape, _, _) in zip(sections, tensors, strict=True):
            counts[section] += math.prod(shape)
        wide = 2 * (counts["buffer"] + counts["float64"])
        starts = {"buffer": 0, "float64": counts["buffer"], "float32": wide, "fixed": 0}
        doubles = words[:wide].view(np.float64)
        for section, (name, shape, kind, dtype) in zip(sections, tensors, strict=True):
            start, size = starts[section], math.prod(shape)
            form.roles[name] = Role(kind, dtype)
            if section == "fixed":
                form.fixed[name] = np.frombuffer(fixed, dtype, size, start).reshape(shape)
                model[name], size = form.fixed[name].copy(), -(-form.fixed[name].nbytes // 8) * 8
            else:
                values = (words if section == "float32" else doubles)[start : start + size]
                model[name] = values.reshape(shape).astype(dtype, copy=False)
            starts[section] += size
        return form, model

    def named(self, kind: str) -> list[str]:
        return [name for name, role in self.roles.items() if role.kind == kind]

    def tie(self, given: Mapping[str, Any]) -> str | None:
        """Says so if a personal tensor is also there under a name that is not personal."""
        if not (own := self.named("personal")):
            return None
        places = {
            name: it.data_ptr()
            for name, it in given.items()
            if hasattr(it, "data_ptr") and it.numel()
        }
        others = {place: name for name, place in places.items() if name not in own}
        for name in (it for it in own if places.get(it) in others):
            return f"{name!r} is personal, and is tied to {others[places[name]]!r}, which is not"
        return None

    def changed(self, kind: str, given: Mapping[str, Any]) -> str | None:
        """A fixed tensor that `given` has with other values than the first model."""
        for name in (it for it in self.named(kind) if it in given):
            first, value = self.fixed[name], given[name]
            if hasattr(value, "new_tensor"):  # A module of 16 bits has rounded it.
                first = as_arrays("a model", {name: value.new_tensor(first)})[name]
            value = as_arrays("a model", {name: value})[name]
            if value.dtype.kind == "f":
                narrow = min(
                    first.dtype, value.dtype, key=lambda it: it.itemsize if it.kind == "f" else 99
                )
                first, value = first.astype(narrow, copy=False), value.astype(narrow, copy=False)
            if not (np.array_equal(first, value) or np.array_equal(first, value, equal_nan=True)):
                return name
        return None

    def shared(self, given: Any, rounds: bool = False) -> list[_native.Tensor]:
        """All but the fixed tensors of a model. It `rounds` what is to be whole, if asked."""
        kept = (
            {it: given[it] for it in given if it not in self.fixed}
            if isinstance(given, Mapping)
            else given
        )
        model = as_arrays("a model", kept)
        for name in model.keys() & self.named("buffer") if rounds else ():
            model[name] = model[name] if "float" in self.roles[name].dtype else np.rint(model[name])
        return self._tensors(model)

    def _tensors(self, model: Arrays) -> list[_native.Tensor]:
        tensors = []
        for name, array in model.items():
            kind, dtype = self.roles.get(name, Role("weights", "float32"))
            # What overflows becomes an infinity, which is refused with its name.
            with np.errstate(over="ignore"):
                held = np.require(array, "float64" if kind == "buffer" else dtype, ["C", "A"])
            tensors.append((name, array.shape, kind, dtype, held.reshape(-1).view(np.uint8)))
        return tensors

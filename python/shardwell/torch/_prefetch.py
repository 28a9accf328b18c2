"""Pulls the rows of coming batches while the current one trains."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from typing import Any, Generic, TypeVar

import torch

from .. import _checks, _native
from .._errors import InvalidInputError
from . import _torchrec
from ._bag_collection import EmbeddingBagCollection
from ._collection import Call, EmbeddingCollection, call_of
from ._modules import TableModule, id_array
from ._plan import Plan

Batch = TypeVar("Batch")
IdsOf = Mapping[Any, Callable[[Any], Any]]


def prefetch(
    batches: Iterable[Batch], ids: Mapping[Any, Callable[[Batch], Any]], /, depth: int = 1
) -> Prefetching[Batch]:
    """Yields the batches, while a thread pulls the rows of the next `depth`.

    `ids` maps each module to a function from a batch to what the module will be called with: the
    ids, a tuple of its arguments, a collection's dict, or a `KeyedJaggedTensor`. A call with other
    ids pulls as usual. Rows that change meanwhile are pulled again, so training gives the same
    bits as without it.
    """
    depth = _checks.integer("depth", depth, 0)
    # `torch.compile` wraps a module in another.
    ids = {getattr(module, "_orig_mod", module): ids_of for module, ids_of in ids.items()}
    for module, ids_of in ids.items():
        is_known = isinstance(module, TableModule | EmbeddingCollection | EmbeddingBagCollection)
        if not is_known or not callable(ids_of):
            raise InvalidInputError(
                "prefetch maps embeddings and their collections to functions of a batch, not a "
                f"{type(module).__name__} to {ids_of!r}"
            )
    return Prefetching(batches, ids, depth)


class Prefetching(Generic[Batch]):
    """It has the batches' length if they have one, and can be looped over again if they can."""

    def __init__(self, batches: Any, ids: IdsOf, depth: int) -> None:
        self._batches, self._ids, self._depth = batches, ids, depth
        # The pass that `next` has begun, which a loop goes on with. An iterator has only this one.
        self._begun: Generator[Batch, None, None] | None = None

    def __iter__(self) -> Iterator[Batch]:
        if self._begun is None and not isinstance(self._batches, Iterator):
            return _prefetch(iter(self._batches), self._ids, self._depth)
        return self._go_on()

    def __next__(self) -> Batch:
        return next(self._pass())

    def _go_on(self) -> Iterator[Batch]:
        # Not `yield from`, which would close the pass when a loop breaks.
        for batch in self._pass():  # noqa: UP028
            yield batch
        if not isinstance(self._batches, Iterator):
            self._begun = None

    def _pass(self) -> Iterator[Batch]:
        self._begun = self._begun or _prefetch(iter(self._batches), self._ids, self._depth)
        return self._begun

    def __len__(self) -> int:
        return len(self._batches)

    def __bool__(self) -> bool:
        return True

    def close(self) -> None:
        """Ends the pass that `next` has begun, and its thread."""
        if self._begun is not None:
            self._begun.close()


def _prefetch(batches: Iterator[Batch], ids: IdsOf, depth: int) -> Generator[Batch, None, None]:
    thread = _native.Prefetcher()
    coming: deque[tuple[Batch, list[_native.Ahead]]] = deque()
    ending: Exception | None = None
    try:
        while True:
            new = []
            while ending is None and len(coming) <= depth:
                intact = [it for it in coming[-1][1] if it.is_intact()] if coming else []
                try:
                    batch = next(batches)
                    if not all(ahead.is_intact() for ahead in intact):
                        coming.clear()
                        raise InvalidInputError(
                            "making a batch has overwritten the one before, which prefetch still "
                            "holds. Give each batch tensors of its own, as with clone()"
                        )
                    coming.append((batch, _lookups_of(batch, ids)))
                    new += coming[-1][1]
                except Exception as error:
                    # The batches before a bad one still train, as they would without prefetch.
                    ending = error
            if not coming:
                break
            batch, offered = coming.popleft()
            # The step waits for this batch, so its changed rows go before later batches.
            for ahead in offered:
                ahead.offer()
            for ahead in new:
                thread.start(ahead)
            for ahead in coming[0][1] if coming else ():
                ahead.expect()
            yield batch
    finally:
        # An error's traceback would keep them.
        del thread, coming
    if ending is not None and not isinstance(ending, StopIteration):
        raise ending


def _lookups_of(batch: Any, ids: IdsOf) -> list[_native.Ahead]:
    """One for each connection."""
    groups: dict[_native.Cluster, tuple[list[_native.Batch], list[_native.Wanted]]] = {}
    for module, ids_of in ids.items():
        found = _calls_of(module, ids_of(batch))
        if isinstance(found, tuple):
            groups.setdefault(found[0].cluster, ([], []))[0].append(found[1])
            continue
        for member, given, named in found:
            array = id_array(member._arguments(*given, **named)[0])
            request = member._request(array, member._weight())
            groups.setdefault(request.table._cluster._native, ([], []))[1].extend(request.wanted())
    # Another rank may write, and then tell this one through PyTorch.
    has_peers = torch.distributed.is_available() and torch.distributed.is_initialized()
    return [_native.Ahead(planned, singles, has_peers) for planned, singles in groups.values()]


def _calls_of(module: Any, given: Any) -> tuple[Plan, _native.Batch] | list[Call]:
    if isinstance(module, EmbeddingCollection):
        return module._planned(given) or list(module._calls(given).values())
    if not isinstance(module, EmbeddingBagCollection):
        return [call_of(module, given)]
    if isinstance(given, tuple | list) and len(given) == 1:
        return _calls_of(module, given[0])
    if isinstance(given, tuple | list):
        packed = module._pack(*given)
    elif isinstance(given, dict):
        packed = module._pack(**given)
    elif (jagged := _torchrec.as_jagged(given)).variable_stride_per_key():
        return _torchrec.uneven_calls(module, jagged)
    else:
        packed = _torchrec.pack(module, jagged)
    return module._planned(packed) or module._calls(packed)

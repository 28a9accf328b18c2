"""Pulls the rows of coming batches while the current one trains."""

import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from queue import SimpleQueue
from typing import Any, Generic, TypeVar

from .. import _checks
from .._errors import InvalidInputError
from ._collection import Call, EmbeddingCollection, call_of
from ._fetch import fetch
from ._modules import Prefetched, TableModule, id_array

Batch = TypeVar("Batch")


def prefetch(
    batches: Iterable[Batch], ids: Mapping[Any, Callable[[Batch], Any]], /, depth: int = 1
) -> Iterator[Batch]:
    """Yields the batches, while a thread pulls the rows of the next `depth`.

    `ids` maps each module to a function from a batch to the ids that the module will be called
    with; for an `EmbeddingCollection`, to the dict. A call with other ids pulls as usual. Rows
    are at most `depth` steps old, so results can differ a little from run to run.
    """
    depth = _checks.integer("depth", depth, 0)
    for module, ids_of in ids.items():
        if not isinstance(module, TableModule | EmbeddingCollection) or not callable(ids_of):
            raise InvalidInputError(
                f"prefetch maps embeddings to functions of a batch, not {module!r} to {ids_of!r}"
            )
    return _prefetch(iter(batches), dict(ids), depth)


class _Pull(Generic[Batch]):
    """The rows of one batch, on their way."""

    def __init__(self, batch: Batch, ids: Mapping[Any, Callable[[Batch], Any]], depth: int) -> None:
        self.batch = batch
        calls: list[Call] = []
        for module, ids_of in ids.items():
            if isinstance(module, EmbeddingCollection):
                calls += module._calls(ids_of(batch)).values()
            else:
                calls.append(call_of(module, ids_of(batch)))
        self._modules = [module for module, _, _ in calls]
        # A copy, since the script may change the batch before it calls the module.
        self._requests = [
            module._request(
                id_array(module._arguments(*given, **named)[0]).copy(), module._weight()
            )
            for module, given, named in calls
        ]
        self._last_steps = [module._weight()._binding.steps + depth for module in self._modules]
        self._error: BaseException | None = None
        self._done = threading.Event()

    def run(self) -> None:
        try:
            self._fetched = fetch(self._requests)
        except BaseException as error:
            self._error = error
        self._done.set()

    def hand_over(self) -> None:
        self._done.wait()  # The client's timeout bounds this.
        if self._error is not None:
            raise self._error
        ahead = map(Prefetched, self._requests, self._fetched, self._last_steps)
        for module, prefetched in zip(self._modules, ahead, strict=True):
            module._hold(prefetched)

    def take_back(self) -> None:
        for module in self._modules:
            module._hold(None)


def _work(pulls: "SimpleQueue[_Pull[Any] | None]") -> None:
    while pull := pulls.get():
        pull.run()


def _prefetch(
    batches: Iterator[Batch], ids: Mapping[Any, Callable[[Batch], Any]], depth: int
) -> Iterator[Batch]:
    queue: SimpleQueue[_Pull[Batch] | None] = SimpleQueue()
    # A daemon, unlike an executor's thread, does not hold up the exit after Ctrl-C.
    threading.Thread(target=_work, args=(queue,), name="shardwell-prefetch", daemon=True).start()
    ahead: deque[_Pull[Batch]] = deque()
    ending: Exception | None = None
    try:
        while True:
            while ending is None and len(ahead) <= depth:
                try:
                    ahead.append(_Pull(next(batches), ids, depth))
                    queue.put(ahead[-1])
                except Exception as error:
                    # The batches before a bad one still train, as they would without prefetch.
                    ending = error
            if not ahead:
                break
            pull = ahead.popleft()
            pull.hand_over()
            try:
                yield pull.batch
            finally:
                pull.take_back()
        if ending is not None and not isinstance(ending, StopIteration):
            raise ending
    finally:
        queue.put(None)

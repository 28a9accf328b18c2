"""A federation and all its clients, in one call."""

from __future__ import annotations

import contextlib
import json
import resource
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

from .. import _checks
from .._errors import InvalidInputError, ShardwellError
from ._client import Client, Task
from ._federation import Federation, PerRound, Round
from ._model import Model
from ._strategies import FedBuff

# Clients take turns, so a deadline would measure the others' work.
_DEADLINE = 1e6


@dataclass(frozen=True)
class Simulation:
    """What came of `simulate`. `epsilon` is `None` without privacy."""

    model: Model
    rounds: list[Round]
    evaluations: list[Round]
    epsilon: float | None


def simulate(
    client_function: Callable[[Task], object],
    initial: Mapping[str, Any],
    *,
    clients: int | Iterable[str],
    config: PerRound = None,
    evaluate_every: int | None = None,
    bounds: Mapping[str, tuple[float, float]] | None = None,
    on_round: Callable[[Round, Federation], object] | None = None,
    workers: int = 1,
    **settings: Any,
) -> Simulation:
    """Runs real rounds on a private server, and calls `client_function(task)` for each task.

    `clients` is their names, or a number for the names `"0"`, `"1"` and so on. `settings` are those
    of `Cluster.federation`, and by default all clients join each round. `evaluate_every` so many
    rounds, and after the last, there is an evaluation with `bounds`. `on_round` is called after
    each round. `workers` calls of the function run at once.
    """
    from .._local import local_cluster

    if not callable(client_function):
        raise InvalidInputError(f"client_function must be a function, not {client_function!r}")
    if isinstance(clients, Iterable) and not isinstance(clients, str):
        names = list(dict.fromkeys(clients))
    else:
        names = [str(it) for it in range(_checks.integer("clients", clients, 1, 2**20))]
    every = None if evaluate_every is None else _checks.integer("evaluate_every", evaluate_every, 1)
    if bounds is not None and every is None:
        raise InvalidInputError("bounds are for evaluations, and so need evaluate_every")
    is_endless = "deadline" not in settings
    settings = {"clients_per_round": len(names), "deadline": _DEADLINE} | settings
    is_async = isinstance(settings.get("strategy"), FedBuff)
    crowd = _Crowd(client_function, _checks.integer("workers", workers, 1), len(names), is_async)
    _allow_files(len(names))
    rounds: list[Round] = []
    evaluations: list[Round] = []
    with local_cluster() as local, local.connect() as cluster:
        federation = cluster.federation("simulation", initial, **settings)
        if is_endless:
            _never_wait(federation, len(names), settings)
        with crowd.attending(local.address, federation, names):
            for round in federation.rounds(config=config, finish=False):
                rounds.append(round)
                if every and (round.number % every == 0 or federation._native.is_complete()):
                    evaluations += _if_affordable(federation, bounds)
                if on_round is not None:
                    on_round(round, federation)
            return Simulation(federation.model(), rounds, evaluations, federation.epsilon)


def _never_wait(federation: Federation, clients: int, settings: dict[str, Any]) -> None:
    """A round with too few would wait for more clients, or other reports, and none can come."""
    secure, choose = settings.get("secure"), federation._selector
    least = max(settings.get("min_clients", 1), secure.threshold if secure else 1)
    if clients < least:
        raise InvalidInputError(f"a round needs {least} clients, and there are {clients}")
    if not callable(choose) or isinstance(settings.get("strategy"), FedBuff):
        return

    def checked(offer: str) -> tuple[str, str]:
        told = list(json.loads((choice := choose(offer))[0]).values())
        joined = sum(isinstance(it, dict) for it in told)
        if joined < least and told.count("Finish") < len(json.loads(offer)["reports"]):
            raise InvalidInputError(
                f"a round needs {least} clients, and the selector chose {joined}"
            )
        return choice

    federation._selector = checked


def _if_affordable(federation: Federation, bounds: Any) -> list[Round]:
    """The end of the privacy budget must not cost the run its result."""
    try:
        return [federation.evaluate(bounds=bounds)]
    except InvalidInputError as error:
        if "over max_epsilon" not in str(error):
            raise
        return []


def _allow_files(clients: int) -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 <= soft < (wanted := 2 * clients + 512):
        resource.setrlimit(
            resource.RLIMIT_NOFILE, (wanted if hard < 0 else min(wanted, hard), hard)
        )


class _Crowd:
    """Each client waits on a thread of its own, and fetches its model when its turn comes."""

    def __init__(
        self, function: Callable[[Task], object], workers: int, clients: int, is_async: bool
    ) -> None:
        self._function, self._is_async = function, is_async
        self._turns = threading.Semaphore(workers)
        # The function runs on few threads, since PyTorch starts a team for each that uses it.
        self._pool = ThreadPoolExecutor(clients if is_async else workers)
        self._errors: list[BaseException] = []
        self._is_over = False

    @contextlib.contextmanager
    def attending(self, address: str, federation: Federation, names: list[str]) -> Iterator[None]:
        """An error of the function's ends the federation, and is the one that is raised."""
        clients: list[Client] = []
        threads = []
        try:
            for name in names:
                client = Client(address, federation.name, token=federation.enroll(name))
                client._native = client._native.beside((clients or [client])[0]._native)
                clients.append(client)
                threads.append(
                    threading.Thread(target=self._attend, args=(client, federation), daemon=True)
                )
                threads[-1].start()
            yield
        except ShardwellError:
            if not self._errors:
                raise
        finally:
            self._is_over = True
            with contextlib.suppress(ShardwellError):
                federation.close()
            for client in clients:
                client.close()
            self._pool.shutdown()
        if self._errors:
            raise self._errors[0]

    def _attend(self, client: Client, federation: Federation) -> None:
        try:
            while client._native.await_task():
                with self._turns:
                    if not (self._is_over or self._errors):
                        self._pool.submit(self._work, client).result()
        except BaseException as error:
            if not self._is_over:
                self._errors.append(error)
                client.close()
                with contextlib.suppress(ShardwellError):
                    federation.close()

    def _work(self, client: Client) -> None:
        if (found := client._native.next_task(False)) is not None:
            task = Task(client, *found)
            task._while_sending = self._out_of_turn if self._is_async else None
            task._run(self._function)

    @contextlib.contextmanager
    def _out_of_turn(self) -> Iterator[None]:
        """An update that has to wait for the next round must not keep the others from working."""
        self._turns.release()
        try:
            yield
        finally:
            self._turns.acquire()

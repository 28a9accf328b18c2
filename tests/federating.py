"""Federations whose clients are threads."""

import contextlib
from concurrent.futures import ThreadPoolExecutor

from shardwell import federated as fl


@contextlib.contextmanager
def clients(address, federation, works, **options):
    """Has each client call its `work(task)` for every task. They must end without an error."""

    def attend(token, work):
        with fl.Client(
            address, federation.name, token=token, **{"timeout": 20, **options}
        ) as client:
            for task in client.tasks():
                task.owner = client
                work(task)

    with ThreadPoolExecutor(max(len(works), 1)) as pool:
        running = [pool.submit(attend, federation.enroll(name), it) for name, it in works.items()]
        try:
            yield pool
        finally:
            federation.close()
            for it in running:
                it.result()


def federate(local, initial, works, **options):
    """All its rounds, and the last model."""
    with local.connect() as cluster:
        options = {"rounds": 1, "clients_per_round": len(works), **options}
        federation = cluster.federation("f", initial, **options)
        with clients(local.address, federation, works):
            return list(federation.rounds()), federation.model()


def sending(value, examples=1, **metrics):
    return lambda task: task.submit({"w": value}, examples, metrics)


def adding(step, examples=1):
    return lambda task: task.submit(
        {"w": task.model["w"] + step}, examples, {"loss": 1 / task.round}
    )

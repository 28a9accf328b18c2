"""Shardwell's side: `MEGABYTES CLIENTS ROUNDS [secure]`. Ten processes share the clients."""

import multiprocessing
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np

import shardwell as sw
from shardwell import federated as fl

from ..driver import allow_many_files, serving
from .workload import draw_model, drops_out, peak_megabytes, report

PROCESSES = 10


def echo(address: str, tokens: list[str], is_secure: bool) -> None:
    def attend(token: str) -> None:
        for task in fl.Client(address, "f", token=token).tasks():
            if not (is_secure and drops_out(int(task.client))):
                task.submit(task.model, examples=1000)
            del task

    with ThreadPoolExecutor(len(tokens)) as pool:
        list(pool.map(attend, tokens))


def main(megabytes: int, clients: int, rounds: int, is_secure: bool) -> None:
    allow_many_files()
    initial, ends = {str(at): it for at, it in enumerate(draw_model(megabytes))}, []
    with serving() as server, sw.connect(server.address) as cluster:
        sizes = {"clients_per_round": clients, "min_clients": clients}
        if is_secure:
            sizes |= {
                "min_clients": clients * 9 // 10,
                "secure": fl.SecureAggregation(clients * 8 // 10),
            }
        federation = cluster.federation("f", initial, rounds=rounds, deadline=300, **sizes)
        tokens = [federation.enroll(str(it)) for it in range(clients)]
        for at in range(PROCESSES):
            given = server.address, tokens[at::PROCESSES], is_secure
            multiprocessing.get_context("fork").Process(
                target=echo, args=given, daemon=True
            ).start()
        ends = [time.perf_counter() for _ in federation.rounds()]
        if not all(np.array_equal(it, initial[name]) for name, it in federation.model().items()):
            raise SystemExit("the model has changed")
        report(ends, peak_megabytes(server.pid))


if __name__ == "__main__":
    main(*map(int, sys.argv[1:4]), sys.argv[4:] == ["secure"])

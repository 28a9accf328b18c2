"""Each workload beside a bare socket that moves the same bytes in the same exchanges."""

import contextlib
import itertools
import mmap
import multiprocessing
import os
import socket
import struct
import time
from collections.abc import Callable, Iterator

import numpy as np
import psutil

import shardwell as sw

from ..driver import measure, table, take_turns
from ..graph.sampler import Sampler
from ..graph.workload import BATCH
from ..table.trainer import Trainer, make_table
from ..table.workload import draw_batches, draw_gradient

# The bytes that are sent, and those that come back.
Exchanges = list[tuple[int, int]]
# What does a number of steps, that number, and a step's exchanges.
Workload = tuple[Callable[[], object], int, Exchanges]

SIZES = struct.Struct("QQ")
# It stays in cache, and is aligned, which the kernel copies faster.
BUFFER = memoryview(mmap.mmap(-1, 512 << 10, mmap.MAP_PRIVATE))


def send(link: socket.socket, size: int, head: bytes = b"") -> None:
    BUFFER[: len(head)] = head
    for start in range(0, size + len(head), len(BUFFER)):
        link.sendall(BUFFER[: size + len(head) - start])


def receive(link: socket.socket, size: int) -> None:
    while size:
        if not (count := link.recv_into(BUFFER[:size])):
            raise ConnectionError("the other end has gone")
        size -= count


def answer(address: tuple[str, int]) -> None:
    with socket.create_connection(address) as link:
        link.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        while head := link.recv(SIZES.size, socket.MSG_WAITALL):
            sent, wanted = SIZES.unpack(head)
            receive(link, sent)
            send(link, wanted)


@contextlib.contextmanager
def bare() -> Iterator[Callable[[Exchanges], None]]:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.settimeout(60)
        spawn = multiprocessing.get_context("spawn")
        spawn.Process(target=answer, args=(listener.getsockname(),), daemon=True).start()
        link, _ = listener.accept()

    def exchange(exchanges: Exchanges) -> None:
        for sent, wanted in exchanges:
            send(link, sent, SIZES.pack(sent, wanted))
            receive(link, wanted)

    with link:
        link.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        yield exchange


def training(cluster: sw.Cluster, dim: int) -> Workload:
    trainer, batches = Trainer(cluster, draw_gradient(dim)), draw_batches()
    trainer.make_rows(np.unique(batches))
    distinct, cycle = len(np.unique(batches[0])), itertools.cycle(batches)
    ids, rows = 8 * distinct, 4 * dim * distinct
    return lambda: trainer.train(itertools.islice(cycle, 26)), 26, [(ids, rows), (ids + rows, 1)]


def sampling(cluster: sw.Cluster) -> Workload:
    sampler = Sampler(cluster)
    first, second = map(int, sampler.sample(100).mean(0))
    hops = [
        (16 * seeds, 4 * seeds + 8 * edges) for seeds, edges in [(BATCH, first), (first, second)]
    ]
    return lambda: sampler.sample(100), 100, hops


def dense(cluster: sw.Cluster) -> Workload:
    values = np.ones(25_000_000, np.float32)
    weights = cluster.dense_table("w", values, optimizer=sw.SGD(lr=0.1))
    exchanges = [(values.nbytes, 1), (1, values.nbytes)]
    return lambda: (weights.push(values), weights.pull()), 1, exchanges


def small(cluster: sw.Cluster) -> Workload:
    rows, ids = make_table(cluster, "ids", 16), np.arange(64)
    return lambda: [rows.pull(ids) for _ in range(1000)], 1000, [(8 * 64, 4 * 16 * 64)]


WORKLOADS: dict[str, Callable[[sw.Cluster], Workload]] = {
    "training, dim 16": lambda cluster: training(cluster, 16),
    "training, dim 64": lambda cluster: training(cluster, 64),
    "two-hop sampling": sampling,
    "a dense push and pull of 100 MB": dense,
    "a pull of 64 ids": small,
}


def line(name: str, exchanges: Exchanges, ours: float, limit: float, *cpu: str) -> list[str]:
    times = (f"{it * 1e3:.3g}" for it in (ours, limit))
    return [name, f"{np.sum(exchanges) / 1e6:.3g}", *times, f"{limit / ours:.0%}", *cpu]


def compare(name: str, exchange: Callable[[Exchanges], None]) -> list[str]:
    with sw.local_cluster() as local, local.connect() as cluster:
        work, steps, exchanges = WORKLOADS[name](cluster)
        server, spent = psutil.Process(local.pids[0]), []

        def clocks() -> np.ndarray:
            return np.array([time.process_time(), sum(server.cpu_times()[:2])])

        def counted() -> None:
            start = clocks()
            work()
            spent.append(clocks() - start)

        ours, limit = take_turns(counted, lambda: exchange(exchanges * steps))
    cpu = (f"{it * 1e3:.3g}" for it in np.mean(spent[1:], 0) / steps)
    return line(name, exchanges, ours / steps, limit / steps, *cpu)


def main() -> None:
    os.environ["SHARDWELL_TRANSPORT"] = "tcp"
    with bare() as exchange:
        lines = [compare(name, exchange) for name in WORKLOADS]
        exchanges = [(1, 10**7), (10**7, 1)] * 10
        ours = measure(None, "federated.ours", 10, 10, 11)["seconds"]
        (limit,) = take_turns(lambda: exchange(exchanges))
        lines.append(line("a round of 10 clients and 10 MB", exchanges, ours, limit, "", ""))
    header = ["", "MB", "ms", "bare, ms", "share of the limit", "client's CPU ms", "server's"]
    table("One step:", header, lines)
    del os.environ["SHARDWELL_TRANSPORT"]

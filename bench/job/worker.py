"""One worker of `steps`. The command line names a function here, and gives its arguments."""

import os
import socket
import statistics
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import numpy as np

import shardwell as sw

from ..table.workload import EPS, IDS_PER_STEP, LR, STEPS, WARMUP, report

DENSE_NUMBERS = 25_000_000


def median_seconds(step: Callable[[], object], count: int) -> float:
    laps = []
    for _ in range(count + count // 5):
        start = time.perf_counter()
        step()
        laps.append(time.perf_counter() - start)
    return statistics.median(laps[-count:])


def dense(cluster: sw.Cluster, rendezvous: str) -> None:
    import torch
    from torch import distributed

    torch.set_num_threads(1)
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    job = cluster.job()
    distributed.init_process_group("gloo", f"file://{rendezvous}", rank=job.rank, world_size=2)
    ours, theirs = torch.zeros(2, DENSE_NUMBERS)
    table = cluster.dense_table("w", ours, optimizer=sw.SGD(lr=1))
    gradient, summed = torch.full((2, DENSE_NUMBERS), 1.0 + 2 * job.rank)

    def with_shardwell() -> None:
        with job.step() as step:
            step.push(table, gradient)
        table.pull(ours)

    def with_gloo() -> None:
        distributed.all_reduce(summed)
        # The sum is in place, so it doubles at every step, and the rate makes up for that.
        theirs.add_(summed, alpha=-2 / summed[0].item())

    figures = {"gloo": median_seconds(with_gloo, 20), "ours": median_seconds(with_shardwell, 20)}
    if not (torch.equal(ours, theirs) and ours[-1] == -48):
        raise SystemExit("the weights are wrong")
    report(**figures)


def sparse(cluster: sw.Cluster, mode: str, dim: str, batches: str) -> None:
    import torch

    from shardwell.torch import Embedding, Optimizer

    torch.set_num_threads(1)
    job, adagrad = cluster.job(mode=mode), sw.Adagrad(lr=LR, eps=EPS)
    table = cluster.sparse_table("ids", int(dim), optimizer=adagrad, init=sw.Constant(0))
    model, all_ids = Embedding(table), np.load(batches)
    optimizer, gradient = Optimizer(model, job=job), torch.ones(IDS_PER_STEP, int(dim))
    mine = torch.from_numpy(all_ids[job.rank :: 2][: (WARMUP + STEPS) // 2])
    for part in (mine[:2], mine[2:]):
        job.barrier()
        start = time.perf_counter()
        for batch in part:
            optimizer.zero_grad()
            model(batch).backward(gradient)
            optimizer.step()
        job.barrier()
    seconds, ids = time.perf_counter() - start, np.unique(all_ids[: 2 * len(mine)])
    if len(table) != len(ids) or table.pull(ids[::100]).max() > -0.99 * LR:
        raise SystemExit("the rows are wrong")
    report(ids_per_s=2 * mine[2:].numel() / seconds)


def empty_step(job: sw.Job) -> None:
    with job.step():
        pass


def empty(cluster: sw.Cluster, port: str) -> None:
    with cluster.job() as job:
        step = median_seconds(lambda: empty_step(job), 5000)
    if job.rank == 0:
        with socket.create_connection(("127.0.0.1", int(port))) as echo:
            echo.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            report(
                step=step, bare=median_seconds(lambda: (echo.send(b"x" * 64), echo.recv(64)), 5000)
            )


def crowd(cluster: sw.Cluster, size: str, steps: str) -> None:
    """Ranks on threads, each with its connection. They stop twice, for a reading."""

    def train(job: sw.Job) -> None:
        for _ in range(int(steps)):
            empty_step(job)

    jobs = [sw.connect().job(rank=rank, size=int(size)) for rank in range(int(size))]
    with ThreadPoolExecutor(len(jobs)) as pool:
        for work in (empty_step, train):
            list(pool.map(work, jobs))
            print(jobs[0].steps, flush=True)
            input()


if __name__ == "__main__":
    with sw.connect() as cluster:
        globals()[sys.argv[1]](cluster, *sys.argv[2:])

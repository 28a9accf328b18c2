"""A small model and its data. As a script it is one worker, which prints its weights' digest."""

import argparse
import hashlib
import os
import signal

import torch
from torch import nn

import shardwell as sw
from shardwell.torch import Embedding, Optimizer, restore, save

ROWS, DIM, STEPS = 200, 4, 12


def initial():
    torch.manual_seed(0)
    return nn.Embedding(ROWS, DIM), nn.Flatten(), nn.Linear(3 * DIM, 8), nn.Tanh(), nn.Linear(8, 1)


def loss(model, step, rank=0, size=1):
    random = torch.Generator().manual_seed(step)
    ids, targets = (
        torch.randint(ROWS, (32, 3), generator=random),
        torch.randn(32, 1, generator=random),
    )
    return nn.functional.mse_loss(model(ids[rank::size]), targets[rank::size])


def train(cluster, job, rows, dense, arguments):
    first, *rest = initial()
    table = cluster.sparse_table(job.name, DIM, optimizer=getattr(sw, rows)(lr=0.1))
    if job.rank == 0:
        table.assign(range(ROWS), first.weight)
    job.barrier()
    model = nn.Sequential(Embedding(table), *rest)
    if dense == "DDP":
        model = nn.parallel.DistributedDataParallel(model)
        optimizer = Optimizer(model, torch.optim.Adam(model.parameters(), lr=0.03), job)
    else:
        optimizer = Optimizer(model, getattr(sw, dense)(lr=0.03), job, name=job.name)
    if arguments.checkpoint:
        restore(job, arguments.checkpoint, model, optimizer, missing_ok=True)
    while job.steps < STEPS:
        optimizer.zero_grad()
        loss(model, job.steps, job.rank, job.size).backward()
        optimizer.step()
        if arguments.checkpoint and job.steps == 5:
            save(job, arguments.checkpoint, model, optimizer)
        if job.steps == arguments.die:
            os.kill(os.getpid(), signal.SIGKILL)
    weight, *others = model.parameters()
    return [weight[:ROWS].detach().clone(), *(it.detach() for it in others)]


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("optimizers", nargs="+", help="for rows and dense weights, as SGD+Adam")
    parser.add_argument("--out")
    parser.add_argument("--checkpoint")
    parser.add_argument("--die", type=int)
    arguments = parser.parse_args()
    if any("DDP" in pair for pair in arguments.optimizers):
        torch.distributed.init_process_group("gloo")
    with sw.connect() as cluster:
        for pair in arguments.optimizers:
            with cluster.job(pair) as job:
                weights = train(cluster, job, *pair.split("+"), arguments)
            print(
                pair, hashlib.sha256(b"".join(it.numpy().tobytes() for it in weights)).hexdigest()
            )
            if arguments.out and job.rank == 0:
                torch.save(weights, f"{arguments.out}/{pair}")

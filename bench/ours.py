"""Shardwell on the sparse workload: one server process, and this one as its client over TCP."""

from collections.abc import Iterable

import numpy as np
import torch

import shardwell as sw
from shardwell.torch import Embedding, Optimizer, prefetch

from .workload import EPS, LR, Ids, Workload, report


def main() -> None:
    work = Workload.from_arguments()
    torch.set_num_threads(1)
    servers, replicas = {"split": (2, 1), "replicated": (2, 2)}.get(work.variant, (1, 1))
    with sw.local_cluster(servers, replicas=replicas) as local, local.connect() as cluster:
        adagrad = sw.Adagrad(lr=LR, eps=EPS)
        table = cluster.sparse_table("ids", work.dim, optimizer=adagrad, init=sw.Constant(0))
        model, gradient = Embedding(table), torch.from_numpy(work.gradient)
        optimizer = Optimizer(model)

        def torch_step(batch: Ids) -> None:
            optimizer.zero_grad()
            model(torch.from_numpy(batch)).backward(gradient)
            optimizer.step()

        def numpy_step(batch: Ids) -> None:
            table.pull(batch)
            table.push(batch, work.gradient)

        def ahead(batches: Ids) -> Iterable[Ids]:
            return prefetch(batches, {model: lambda batch: batch})

        step, feed = {
            "prefetch": (torch_step, ahead),
            "numpy": (numpy_step, iter),
        }.get(work.variant, (torch_step, iter))
        if work.variant == "existing":
            ids = np.unique(work.batches)
            table.assign(ids, np.zeros((len(ids), work.dim), np.float32))
        timing = work.time(step, local.pids[0], feed)
        report(**timing, error=work.adagrad_error(table.pull(work.probes, missing="error")))


if __name__ == "__main__":
    main()

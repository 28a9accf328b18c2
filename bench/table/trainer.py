"""The sparse workload's step through `shardwell.torch`."""

from collections.abc import Iterable

import numpy as np
import torch

import shardwell as sw
from shardwell.torch import Embedding, Optimizer, prefetch

from .workload import EPS, LR, Ids, Rows


def make_table(cluster: sw.Cluster, name: str, dim: int) -> sw.SparseTable:
    adagrad = sw.Adagrad(lr=LR, eps=EPS)
    return cluster.sparse_table(name, dim, optimizer=adagrad, init=sw.Constant(0))


class Trainer:
    """On one table."""

    def __init__(self, cluster: sw.Cluster, gradient: Rows) -> None:
        torch.set_num_threads(1)
        self.table = make_table(cluster, "ids", gradient.shape[1])
        self.model, self.gradient = Embedding(self.table), torch.from_numpy(gradient)
        self.optimizer = Optimizer(self.model)

    def make_rows(self, ids: Ids) -> None:
        for part in np.array_split(ids, 1 + len(ids) // 1_000_000):
            self.table.assign(part, np.zeros((len(part), self.table.dim), np.float32))

    def ahead(self, batches: Iterable[Ids]) -> Iterable[Ids]:
        return prefetch(batches, {self.model: lambda batch: batch})

    def step(self, batch: Ids) -> None:
        self.optimizer.zero_grad()
        self.model(torch.from_numpy(batch)).backward(self.gradient)
        self.optimizer.step()

    def train(self, batches: Iterable[Ids]) -> None:
        for batch in self.ahead(batches):
            self.step(batch)

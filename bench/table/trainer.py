"""The sparse workload's step through `shardwell.torch`."""

from collections.abc import Iterable

import numpy as np
import torch

import shardwell as sw
from shardwell.torch import Embedding, EmbeddingCollection, Optimizer, prefetch

from .workload import EPS, FIELDS, LR, Ids, Rows

Columns = dict[str, torch.Tensor]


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


class WideTrainer:
    """On 26 tables. Each id keeps to one, so there are as many rows as in a single table."""

    def __init__(self, cluster: sw.Cluster, gradient: Rows) -> None:
        torch.set_num_threads(1)
        self.tables = [make_table(cluster, str(at), gradient.shape[1]) for at in range(FIELDS)]
        self.model = EmbeddingCollection({it.name: Embedding(it) for it in self.tables})
        self.optimizer, self.gradient = Optimizer(self.model), torch.from_numpy(gradient)

    def split(self, batch: Ids) -> tuple[Columns, tuple[torch.Tensor, ...]]:
        """Sorts the batch by table, and gives each table's ids and gradient."""
        batch[:] = batch[np.argsort(batch % FIELDS, kind="stable")]
        sizes = np.bincount(batch % FIELDS, minlength=FIELDS).tolist()
        columns = zip(self.tables, torch.from_numpy(batch).split(sizes), strict=True)
        return {table.name: ids for table, ids in columns}, self.gradient.split(sizes)

    def ahead(self, batches: Iterable[tuple]) -> Iterable[tuple]:
        return prefetch(batches, {self.model: lambda batch: batch[0]})

    def step(self, batch: tuple[Columns, tuple[torch.Tensor, ...]]) -> None:
        self.optimizer.zero_grad()
        torch.autograd.backward(list(self.model(batch[0]).values()), batch[1])
        self.optimizer.step()

    def rows(self, ids: Ids) -> Rows:
        return np.array([self.tables[id % FIELDS].pull(id, missing="error") for id in ids])

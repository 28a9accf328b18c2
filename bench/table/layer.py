"""Shardwell on the embedding layer, with one server process on this machine."""

import os
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

import shardwell as sw
from shardwell.torch import (
    EmbeddingBag,
    EmbeddingBagCollection,
    EmbeddingCollection,
    Optimizer,
    convert,
    prefetch,
)

from .shapes import ROWS, Layer
from .trainer import make_table
from .workload import EPS, LR, report


def train(work: Layer, cluster: sw.Cluster, pids: Sequence[int]) -> dict[str, float]:
    """The variant's words say how: `prefetch`, `existing`, and `dict` or `separate`."""
    words, names = work.variant.split("+"), [str(at) for at in range(work.tables)]
    by_table = [list(ids) for ids in torch.from_numpy(work.batches)]
    if "separate" in words:
        plain = [torch.nn.EmbeddingBag(ROWS, work.dim, mode="sum", device="meta") for _ in names]
        model = convert(torch.nn.ModuleList(plain), cluster, init=sw.Constant(0))
        bags, inputs = list(model), by_table
        optimizer = torch.optim.Adagrad(model.parameters(), lr=LR, eps=EPS)
    else:
        bags = [EmbeddingBag(make_table(cluster, name, work.dim), "sum") for name in names]
        kind = EmbeddingCollection if "dict" in words else EmbeddingBagCollection
        model = kind(dict(zip(names, bags, strict=True)))
        optimizer = Optimizer(model)
        if "dict" in words:
            inputs = [dict(zip(names, ids, strict=True)) for ids in by_table]
        else:
            inputs = [tuple(map(torch.from_numpy, batch)) for batch in work.packed()]
    for at, bag in enumerate(bags if "existing" in words else ()):
        ids = np.unique(work.batches[:, at])
        bag.table.assign(ids, np.zeros((len(ids), work.dim), np.float32))
    gradient = torch.from_numpy(work.gradient)

    def forward(batch: Any) -> torch.Tensor:
        if "separate" in words:
            return torch.cat([bag(ids) for bag, ids in zip(bags, batch, strict=True)], 1)
        return torch.cat(list(model(batch).values()), 1) if "dict" in words else model(*batch)

    def step(batch: Any) -> None:
        optimizer.zero_grad()
        forward(batch).backward(gradient)
        optimizer.step()

    def ahead(batches: Any) -> Any:
        return prefetch(batches, {model: lambda batch: batch}, depth=2)

    timing = work.time(step, inputs, ahead if "prefetch" in words else iter, pids)
    return {**timing, "error": work.error(lambda at, ids: bags[at].table.pull(ids))}


def main() -> None:
    work = Layer.from_arguments()
    torch.set_num_threads(1)
    if "tcp" in work.variant:
        os.environ["SHARDWELL_TRANSPORT"] = "tcp"
    if "private" in work.variant:
        with sw.connect() as cluster:
            return report(**train(work, cluster, []))
    with sw.local_cluster() as local, local.connect() as cluster:
        report(**train(work, cluster, local.pids))


if __name__ == "__main__":
    main()

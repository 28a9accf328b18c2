"""The embedding layer on a CUDA device, beside `nn.EmbeddingBag` with its rows on that device."""

import sys
from typing import Any

import torch

import shardwell as sw
from shardwell.torch import EmbeddingBag, EmbeddingBagCollection, Optimizer

from ..driver import table
from .many import DIMS, TOLERANCE
from .shapes import ROWS, SHAPES, Layer
from .trainer import make_table
from .workload import EPS, LR


def rate(work: Layer, device: str, cluster: sw.Cluster | None) -> float:
    """Of Shardwell if there is a cluster, and otherwise of PyTorch."""
    gradient = torch.from_numpy(work.gradient).to(device)
    if cluster:
        names = [str(at) for at in range(work.tables)]
        bags = {name: EmbeddingBag(make_table(cluster, name, work.dim), "sum") for name in names}
        model = EmbeddingBagCollection(bags).to(device)
        optimizer = Optimizer(model)
        inputs = [[torch.from_numpy(it).to(device) for it in batch] for batch in work.packed()]
    else:
        zeros = (torch.zeros(ROWS, work.dim, device=device) for _ in range(work.tables))
        options = {"freeze": False, "mode": "sum", "sparse": True}
        model = torch.nn.ModuleList(
            torch.nn.EmbeddingBag.from_pretrained(it, **options) for it in zeros
        )
        optimizer = torch.optim.Adagrad(model.parameters(), lr=LR, eps=EPS)
        inputs = [list(ids) for ids in torch.from_numpy(work.batches).to(device)]

    def step(batch: Any) -> None:
        optimizer.zero_grad()
        if cluster:
            output = model(*batch)
        else:
            output = torch.cat([bag(ids) for bag, ids in zip(model, batch, strict=True)], 1)
        output.backward(gradient)
        optimizer.step()
        # Reading a number waits for the device.
        output[0, 0].item()

    timing, weights = work.time(step, inputs), list(model.parameters())
    error = work.error(lambda at, ids: weights[at][torch.from_numpy(ids)].detach().cpu().clone())
    if not error < TOLERANCE:
        raise SystemExit(f"the rows are off by {error}")
    return timing["ids_per_s"] / 1e6


def main(device: str = "cuda") -> None:
    rows = []
    for name, shape in SHAPES.items():
        for dim in DIMS:
            work = Layer("", dim, shape.draw())
            with sw.local_cluster() as local, local.connect() as cluster:
                ours, theirs = rate(work, device, cluster), rate(work, device, None)
            rows.append(
                [f"{name}, dim {dim}", f"{ours:.2f}", f"{theirs:.2f}", f"{ours / theirs:.2f}x"]
            )
    table(f"26 tables on {device}, M ids/s:", ["", "Shardwell", "`nn.EmbeddingBag`", "ratio"], rows)


if __name__ == "__main__":
    main(*sys.argv[1:])

"""Runs a habit on `nn.Embedding` and on converted tables, and compares what it gives."""

import copy

import torch
from torch import nn
from torch.testing import assert_close

from shardwell.torch import convert

ROWS, DIM = 6, 4
# Every row is in every batch, so that momentum and weight decay move the same rows on both sides.
IDS = torch.tensor([[0, 1, 2, 3], [4, 5, 1, 1]])


class Net(nn.Module):
    def __init__(self, **options):
        super().__init__()
        self.embedding = nn.Embedding(ROWS, DIM, **options)
        self.out = nn.Linear(DIM, 1)

    def forward(self, ids=IDS):
        return (self.out(self.embedding(ids)) - 1).square().mean()


def train(model, optimizer, steps=3, scheduler=None):
    for _ in range(steps):
        optimizer.zero_grad()
        model().backward()
        optimizer.step()
        if scheduler:
            scheduler.step()
    return copy.deepcopy(model.state_dict())


def compare(cluster, habit, **options):
    """`habit` gets a function that converts a model, or leaves it as it is."""
    results = []
    for prepare in (lambda it: it, lambda it: convert(it, cluster, **options)):
        torch.manual_seed(0)
        results.append(habit(prepare))
    assert results[0] is not None
    assert_close(results[1], results[0], atol=2e-5, rtol=1e-4)

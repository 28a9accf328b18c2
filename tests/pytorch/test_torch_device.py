"""Models on the device that `TEST_DEVICE` names. `make test-gpu` runs these on CUDA."""

import copy
import os

import numpy as np
import pytest
import torch
from test_torch_bags import Oracle, assert_trains_alike, clip, draw
from torch import nn
from torch.testing import assert_close

import shardwell as sw
from shardwell.torch import Optimizer, _device, convert, prefetch

DEVICE = torch.device(os.environ.get("TEST_DEVICE", "cpu"))


def on_device(*tensors):
    return tuple(tensor.to(DEVICE) for tensor in tensors)


def test_arrays_of_any_type_and_size_cross_together():
    arrays = [
        np.arange(3),
        np.ones((5, 3), np.float32),
        np.empty((0, 4), np.float32),
        np.arange(99),
    ]
    moved = _device.to_device(arrays, DEVICE)
    assert {tensor.device.type for tensor in moved} == {DEVICE.type}
    assert_close([it.cpu() for it in moved], list(map(torch.from_numpy, arrays)))
    assert_close(_device.to_host(moved[1:3]), [torch.ones(15), torch.ones(0)])


@pytest.mark.parametrize("modes", [("sum", "mean", "sum", "mean"), ("max", "sum", "max", "mean")])
@pytest.mark.parametrize("padding", [None, 3])
def test_a_collection_trains_as_pytorchs_bags_do(single, modes, padding):
    theirs = Oracle(modes=modes, padding=padding)
    ours = theirs.converted(single).to(DEVICE)
    batches = [on_device(*draw(seed)) for seed in range(4)] + [on_device(*draw(0, sizes=(0, 1)))]
    assert ours(*batches[0]).device.type == DEVICE.type
    assert_trains_alike(ours, theirs.to(DEVICE), batches, clip)


def test_so_does_an_embedding_with_learned_weights_beside_it(single):
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.rows, self.bags = nn.Embedding(9, 4, 2), nn.EmbeddingBag(9, 4, mode="sum")
            self.weights = nn.Parameter(torch.rand(2, 3))

        def forward(self, ids):
            return self.rows(ids).sum(1) * self.bags(ids, per_sample_weights=self.weights)

    theirs = Model()
    ours = convert(copy.deepcopy(theirs), single).to(DEVICE)
    batches = [on_device(torch.tensor([[1, 2, 1], [0, 8, step]])) for step in range(3)]
    assert_trains_alike(ours, theirs.to(DEVICE), batches)


def test_prefetching_while_the_device_is_busy_changes_nothing(single):
    def train(feed):
        model = Oracle().converted(single, optimizer=sw.SGD(lr=1)).to(DEVICE)
        optimizer, busy = Optimizer(model), torch.eye(256, device=DEVICE)
        for batch in feed(model, [on_device(*draw(seed)) for seed in range(10)]):
            for _ in range(20):
                busy = busy @ busy
            (model(*batch) * busy[0, 0]).sum().backward()
            optimizer.step()
        return model.state_dict()

    ahead = train(lambda model, batches: prefetch(batches, {model: tuple}, depth=2))
    assert_close(ahead, train(lambda _, batches: batches))

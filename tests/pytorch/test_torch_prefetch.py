import threading

import pytest
import torch
from proxy import Proxy
from support import counter, wait_for
from torch import tensor

import shardwell as sw
from shardwell.torch import Embedding, EmbeddingBag, EmbeddingCollection, Optimizer, prefetch


def itself(batch):
    return batch


@pytest.mark.parametrize("depth", [0, 1, 3])
@pytest.mark.parametrize("steps_a_batch", [1, 3])
def test_rows_are_at_most_depth_steps_old_and_no_step_is_lost(cluster, depth, steps_a_batch):
    model, steps = Embedding(counter(cluster)), 0
    optimizer = Optimizer(model)
    for ids in prefetch([tensor([7])] * 30, {model: itself}, depth=depth):
        for _ in range(steps_a_batch):
            output = model(ids)
            assert steps - depth <= -output.item() <= steps
            output.sum().backward()
            optimizer.step()
            steps += 1
    assert model.table.pull([7]) == -30 * steps_a_batch


def test_the_next_batch_is_pulled_meanwhile_and_not_again(serve):
    with Proxy(serve().address) as proxy, sw.connect(proxy.address) as cluster:
        table = counter(cluster)
        table.assign(range(5), torch.arange(5)[:, None])
        model = EmbeddingCollection({"one": Embedding(table), "bag": EmbeddingBag(table, "sum")})
        batches = [{"one": tensor([n]), "bag": [tensor([n, n]), tensor([0])]} for n in range(5)]
        proxy.sent.clear()
        for n, batch in enumerate(prefetch(batches, {model: itself})):
            wait_for(lambda n=n: proxy.requests == min(n + 2, 5))
            assert [output.item() for output in model(batch).values()] == [n, 2 * n]
        assert proxy.requests == 5


def test_other_ids_or_another_mode_pull_as_usual(make):
    model = Embedding(make())
    model.table.assign([2], [[5]])
    for ids in prefetch([tensor([1])], {model: itself}):
        assert model.eval()(ids) == 0
        assert model.train()(ids.add_(1)) == 5


def test_errors_come_in_their_turn_and_the_thread_ends(make):
    def batches():
        yield from (tensor([1]), tensor([2]))
        raise KeyError("the loader's own")

    model, seen = Embedding(make()), []
    with pytest.raises(KeyError, match="own"):
        seen.extend(prefetch(batches(), {model: itself}, depth=5))
    model.missing = "error"
    model.table.assign([1], [[1]])
    with pytest.raises(sw.NotFoundError, match="id 2"):
        seen.extend(prefetch(batches(), {model: itself}))
    assert seen == [1, 2, 1]
    wait_for(lambda: all("prefetch" not in thread.name for thread in threading.enumerate()))


def test_bad_arguments_are_refused_at_once(make):
    with pytest.raises(sw.InvalidInputError, match="depth"):
        prefetch([], {}, depth=-1)
    with pytest.raises(sw.InvalidInputError, match="functions of a batch"):
        prefetch([], {Embedding(make()): "ids"})

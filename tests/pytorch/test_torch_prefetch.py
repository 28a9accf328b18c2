"""`prefetch` changes when rows are pulled, and never what they are."""

import os
import re

import numpy as np
import psutil
import pytest
import torch
from proxy import Proxy
from support import as_ranks, contents, counter, fetch, kill, stopped, wait_for
from torch import tensor

import shardwell as sw
from shardwell.torch import (
    Embedding,
    EmbeddingBag,
    EmbeddingBagCollection,
    EmbeddingCollection,
    Optimizer,
    prefetch,
)

STEPS = 12


def itself(batch):
    return batch


def pulls_served(server):
    metrics = fetch(f"{server.page}/metrics")[1]
    return sum(
        map(int, re.findall(r'duration_seconds_count{[^}]*kind="pull"[^}]*} (\d+)', metrics))
    )


def train(cluster, name, depth, job=None, between=lambda step, tables: None, **settings):
    """A model of every kind of module, in which each step depends on the rows. Gives its bits."""
    settings = {"optimizer": sw.Adagrad(0.3), "init": sw.Constant(0.5), **settings}
    tables = [cluster.sparse_table(f"{name}/{at}", 4 + at, **settings) for at in range(3)]
    model = torch.nn.ModuleList(
        [
            EmbeddingBagCollection({"a": EmbeddingBag(tables[0]), "b": EmbeddingBag(tables[1])}),
            EmbeddingCollection({"a": EmbeddingBag(tables[0], "max"), "c": Embedding(tables[2])}),
            Embedding(tables[2], padding_idx=1),
        ]
    )
    random = np.random.default_rng(job.rank if job else 0)
    batches = [tensor(random.zipf(1.3, (20, 6)) % 500) for _ in range(STEPS)]
    inputs = {
        model[0]: lambda ids: (ids.flatten(), torch.arange(0, 121, 3)),
        model[1]: lambda ids: {"a": ids[:, :2], "c": ids[:, 3]},
        model[2]: lambda ids: ids[:, 5],
    }
    optimizer, seen = Optimizer(model, job=job), []
    for step, ids in enumerate(batches if depth is None else prefetch(batches, inputs, depth)):
        outputs = [model[0](*inputs[model[0]](ids)), *model[1](inputs[model[1]](ids)).values()]
        output = torch.cat([*outputs, model[2](ids[:, 5])], 1)
        seen.append(output.detach().numpy().tobytes())
        output.sin().sum().backward()
        optimizer.step()
        between(step, tables)
    if job:
        job.barrier()
    return seen, [contents(table) for table in tables]


@pytest.mark.parametrize("settings", [{}, {"admit_after": 3}, {"dtype": "bfloat16"}], ids=str)
def test_it_gives_the_same_bits_at_any_depth(cluster, settings):
    expected = train(cluster, "plain", None, **settings)
    for depth in 0, 1, 3, 2 * STEPS:
        assert train(cluster, str(depth), depth, **settings) == expected


def test_and_while_rows_are_evicted(single):
    assert train(single, "ahead", 2, max_rows=40) == train(single, "plain", None, max_rows=40)


@pytest.mark.parametrize("wire_dtype", ["float16", "bfloat16"])
def test_and_with_16_bits_on_the_wire(local, cluster, wire_dtype):
    with local.connect(wire_dtype=wire_dtype) as narrow:
        assert train(narrow, "ahead", 2) == train(narrow, "plain", None)


@pytest.mark.parametrize("depth", [1, 3])
def test_and_in_a_sync_job(local, cluster, depth):
    def as_job(name, depth):
        return as_ranks(local, 3, lambda cluster, job: train(cluster, name, depth, job))

    assert as_job("ahead", depth) == as_job("plain", None)


def test_and_across_restores_and_other_writes(local, cluster, tmp_path):
    def between(step, tables):
        names = [table.name for table in tables]
        url = tmp_path / names[0]
        with local.connect() as other:
            match step:
                case 2:
                    cluster.save(url, tables=names)
                case 4:
                    other.restore(url, tables=names)
                case 5:
                    tables[0].push(range(50), np.ones((50, 4)), wait=False)
                case 6:
                    other.sparse_table(names[1]).remove(range(20))
                case 7:
                    tables[2].assign([1], [[3] * 6])
                case 8:
                    tables[0].clear()
                case 9:
                    cluster.restore(url, tables=names)

    assert train(cluster, "ahead", 3, between=between) == train(
        cluster, "plain", None, between=between
    )


def test_and_while_servers_come_and_go():
    with sw.local_cluster(3, replicas=2) as local, local.connect() as cluster:
        changes = {
            2: local.add_server,
            5: lambda: local.drain_server(0),
            8: lambda: kill(local.pids[1]),
        }
        expected = train(cluster, "plain", None)
        assert (
            train(cluster, "ahead", 2, between=lambda step, _: changes.get(step, int)()) == expected
        )


def test_a_write_between_two_lookups_of_a_batch_is_seen(cluster):
    first, second = Embedding(counter(cluster)), Embedding(counter(cluster))
    batches = prefetch([tensor([7])] * 5, {first: itself, second: itself}, depth=2)
    for step, ids in enumerate(batches):
        assert first(ids) == -step
        first.table.push([7], [[1]])
        assert [second(ids), first(ids)] == [-step - 1] * 2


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


def test_after_a_step_only_the_rows_that_it_changed_travel_again(serve):
    with Proxy(serve().address) as proxy, sw.connect(proxy.address) as cluster:
        model, count, dim = Embedding(counter(cluster, dim=256)), 1000, 256
        optimizer = Optimizer(model)
        # Each batch shares a tenth of its ids with the one before.
        batches = [torch.arange(count) + 900 * step for step in range(20)]
        for step, ids in enumerate(prefetch(batches, {model: itself})):
            output = model(ids)
            assert output.sum() == (-100 * dim if step else 0)
            output.sum().backward()
            optimizer.step()
        assert proxy.received_bytes < 1.4 * len(batches) * count * dim * 4


def test_they_come_back_with_the_push_so_that_the_next_batch_needs_no_server(serve):
    server = serve("--http", "127.0.0.1:0")
    with sw.connect(server.address, timeout=5) as cluster:
        model = Embedding(counter(cluster))
        optimizer = Optimizer(model)
        batches = prefetch([tensor([7])] * 3, {model: itself}, depth=2)
        model(next(batches)).sum().backward()
        # The thread pulls in order, so the second batch has come once the third is asked for.
        wait_for(lambda: pulls_served(server) == 3)
        optimizer.step()
        with stopped(server.pid):
            assert model(next(batches)) == -1


def test_a_push_succeeds_though_the_next_batchs_rows_are_refused(serve):
    with sw.connect((server := serve("--http", "127.0.0.1:0")).address) as cluster:
        model = Embedding(
            cluster.sparse_table("t", 1, optimizer=sw.SGD(), max_rows=2), missing="error"
        )
        model.table.assign([1, 2], [[0], [0]])
        optimizer = Optimizer(model)
        batches = prefetch([tensor([1]), tensor([2]), tensor([2])], {model: itself}, depth=2)
        model(next(batches))
        wait_for(lambda: pulls_served(server) == 3)
        model.missing = "init"
        model(tensor([3, 4])).sum().backward()
        optimizer.step()
        with pytest.raises(sw.NotFoundError, match="id 2"):
            next(batches)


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

    def threads():
        tasks = (psutil.Process(it.id) for it in psutil.Process().threads())
        try:
            return [it for it in tasks if it.name() == "shardwell-ahead"]
        except psutil.NoSuchProcess:
            return True

    model, seen = Embedding(make()), []
    with pytest.raises(KeyError, match="own"):
        seen.extend(prefetch(batches(), {model: itself}, depth=5))
    model.missing = "error"
    model.table.assign([1], [[1]])
    with pytest.raises(sw.NotFoundError, match="id 2"):
        seen.extend(prefetch(batches(), {model: itself}))
    assert seen == [1, 2, 1]
    wait_for(lambda: not threads())


def test_a_row_that_is_made_before_its_turn_is_no_error(make):
    model = Embedding(make(), missing="error")
    model.table.assign([0], [[0]])
    for ids in prefetch([tensor([n]) for n in range(5)], {model: itself}, depth=3):
        assert model(ids) == ids
        model.table.assign(ids + 1, ids[None] + 1)


def test_it_has_the_batches_length_and_goes_on_in_a_fork(make):
    model = Embedding(make())
    assert list(prefetch(iter([]), {model: itself})) == []
    batches = prefetch([tensor([n]) for n in range(4)], {model: itself})
    assert (len(batches), next(batches)) == (4, 0)
    if not (child := os.fork()):
        os._exit(sum(int(model(ids)) for ids in batches))
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 3
    assert [int(model(ids)) for ids in batches] == [1] * 3


def test_each_loop_is_a_new_pass_unless_the_batches_have_only_one(make):
    ids, batches = {torch.compile(Embedding(make())): itself}, [tensor([n]) for n in range(4)]
    again, once = prefetch(batches, ids), prefetch(iter(batches), ids, depth=2)
    assert [next(iter(again)), next(iter(once))] == [0, 0]
    assert [list(again), list(again), list(once), list(once)] == [batches, batches, batches[1:], []]
    assert [next(again), list(again), list(again)] == [0, batches[1:], batches]


def test_a_loader_that_overwrites_its_batch_is_an_error(make):
    model, buffer = Embedding(make()), tensor([0])
    with pytest.raises(sw.InvalidInputError, match="overwritten"):
        next(prefetch((buffer.fill_(n) for n in range(4)), {model: itself}))


def test_a_row_that_expires_before_its_turn_is_gone(make):
    model = Embedding(make(ttl=0.5))
    model.table.assign([7], [[5]])
    for ids in prefetch([tensor([7])] * 2, {model: itself}):
        wait_for(lambda: len(model.table) == 0)
        assert model(ids) == 1


def test_bad_arguments_are_refused_at_once(make):
    with pytest.raises(sw.InvalidInputError, match="depth"):
        prefetch([], {}, depth=-1)
    with pytest.raises(sw.InvalidInputError, match="functions of a batch"):
        prefetch([], {Embedding(make()): "ids"})

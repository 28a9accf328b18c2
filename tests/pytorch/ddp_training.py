"""One rank under DDP. Each habit runs on `nn.Embedding` and on tables, and the two must agree."""

import copy
import math

import pytest
import torch
from habits import DIM, IDS, ROWS, Net
from torch import distributed, nn, optim, tensor
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

import shardwell as sw
from shardwell.torch import Embedding, Optimizer, convert


def loop(model, optimizer, clips=True):
    rank, norms = distributed.get_rank(), []
    scaler = torch.amp.GradScaler("cpu")
    for step in range(4):
        optimizer.zero_grad()
        with model.no_sync():
            scaler.scale(model(IDS[rank])).backward()
        overflow = math.inf if (step, rank) == (1, 1) else 1
        scaler.scale(model(IDS[rank, :2]) * overflow).backward()
        if clips:
            scaler.unscale_(optimizer)
            norms.append(nn.utils.clip_grad_norm_(model.parameters(), 0.3).nan_to_num(0, 0))
        scaler.step(optimizer)
        scaler.update()
    return norms, scaler.get_scale(), copy.deepcopy(model.state_dict())


def resumed(prepare, wrap, clips=True):
    model = DistributedDataParallel(prepare(Net()))
    optimizer = wrap(model, optim.Adam(model.parameters(), 0.1))
    first, state = loop(model, optimizer, clips), copy.deepcopy(optimizer.state_dict())
    loop(model, optimizer, clips)
    if isinstance(optimizer, Optimizer) and optimizer._job is not None:
        distributed.barrier()
    model.load_state_dict(first[-1])
    optimizer.load_state_dict(state)
    return first, loop(model, optimizer, clips)


def loads_early(prepare, wrap):
    """Each rank in turn loads before the other has evaluated, and then one loads alone."""
    rank, net, seen = distributed.get_rank(), prepare(Net()), []
    model = DistributedDataParallel(net)
    optimizer = wrap(model, optim.Adam(model.parameters(), 0.1))
    best = loop(model, optimizer)[-1]
    for early in (0, 1):
        loop(model, optimizer)
        for turn in (early, 1 - early):
            if rank == turn:
                seen.append(net())
                model.load_state_dict(best)
                seen.append(net())
            distributed.barrier()
    for alone in (0, 1):
        last = loop(model, optimizer)[-1]
        if rank == alone:
            model.load_state_dict(best)
            seen.append(net())
            model.load_state_dict(last)
    return seen, loop(model, optimizer)


class Either(nn.Module):
    """Each rank uses one of its tables, and the second rank sometimes none."""

    def __init__(self):
        super().__init__()
        self.tables = nn.ModuleList(nn.Embedding(ROWS, DIM) for _ in range(2))
        self.bias = nn.Parameter(torch.ones(()))

    def forward(self, ids):
        rank = distributed.get_rank()
        rows = 1 if rank and len(ids) == 2 else self.tables[rank](ids)
        return (self.bias * rows).square().mean()


def partly_used(prepare, wrap):
    model = DistributedDataParallel(prepare(Either()), find_unused_parameters=True)
    return loop(model, wrap(model, optim.SGD(model.parameters(), 0.1)))


def only_tables(prepare, wrap):
    model = DistributedDataParallel(prepare(nn.Embedding(ROWS, DIM)))
    optimizer = wrap(model, optim.Adagrad(model.parameters(), 0.1))
    for _ in range(2):
        optimizer.zero_grad()
        model(IDS[distributed.get_rank()]).square().sum().backward()
        optimizer.step()
    return model.state_dict()


def compare(cluster, habit, wrap):
    results = []
    sides = [(lambda it: it, lambda _, it: it), (lambda it: convert(it, cluster), wrap)]
    for side in sides:
        torch.manual_seed(distributed.get_rank())
        results.append(habit(*side))
        distributed.barrier()
    assert_close(results[1], results[0], atol=2e-5, rtol=1e-4)


def refusals(cluster):
    model = DistributedDataParallel(convert(Net(), cluster))
    optimizer = optim.SGD(model.parameters(), 0.1)
    (model() * [1, math.nan][distributed.get_rank()]).backward()
    with pytest.raises(sw.InvalidInputError, match="NaN"):
        optimizer.step()
    with pytest.raises(sw.InvalidInputError, match="all ranks share"):
        model.module.embedding.weight.data.mul_(0.5)
    model.state_dict()["module.embedding.weight"].mul_(0.5)
    with pytest.raises(sw.InvalidInputError, match="all ranks share"):
        model.module()
    with pytest.raises(sw.InvalidInputError, match="before it is wrapped"):
        convert(DistributedDataParallel(Net()), cluster)
    with pytest.raises(sw.InvalidInputError, match="rank 1 has table 't1'"):
        DistributedDataParallel(Embedding(cluster.sparse_table(f"t{distributed.get_rank()}", 1)))


def counts(cluster):
    table = cluster.sparse_table("counted", 1, optimizer=sw.SGD(1), admit_after=5)
    model = DistributedDataParallel(Embedding(table))
    optimizer = optim.SGD(model.parameters())
    for _ in range(2):
        model(tensor([1, 2, 2])).sum().backward()
    optimizer.step()
    assert table.contains([1, 2]).tolist() == [False, True]


if __name__ == "__main__":
    distributed.init_process_group("gloo")
    with sw.connect() as cluster:
        for habit in (resumed, partly_used, only_tables):
            compare(cluster, habit, lambda _, plain: plain)
            compare(cluster, habit, Optimizer)
            for mode in ("sync", "async"):
                with cluster.job(f"{habit.__name__} {mode}", mode=mode) as job:
                    compare(cluster, habit, lambda *it, job=job: Optimizer(*it, job))
        compare(cluster, loads_early, lambda _, plain: plain)
        compare(cluster, loads_early, Optimizer)
        with cluster.job("unclipped") as job:
            compare(cluster, lambda *it: resumed(*it, False), lambda *it: Optimizer(*it, job))
        compare(cluster, resumed, lambda model, _: Optimizer(model, sw.Adam(0.1)))
        refusals(cluster)
        counts(cluster)
        distributed.barrier()
    print("agreed")

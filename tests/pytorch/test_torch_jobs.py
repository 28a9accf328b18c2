"""`shardwell.torch.Optimizer` with a job, and with dense parameters on the servers."""

import copy
import math
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import sync_training
import torch
from support import as_ranks, counter, shardwell
from torch import nn, tensor
from torch.testing import assert_close

import shardwell as sw
from shardwell.torch import Embedding, Optimizer, convert, restore, save

PAIRS = ["SGD+SGD", "Adagrad+Adagrad", "Adagrad+Adam", "Adagrad+DDP"]


def launch(*arguments):
    return shardwell("run", "--servers", 3, "--workers", 4, sync_training.__file__, *arguments)


def digests(done):
    assert done.returncode == 0, done.stderr
    return {line.split(maxsplit=1)[1] for line in done.stdout.splitlines()}


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("trained")
    return folder, digests(launch(*PAIRS, "--out", folder))


@pytest.mark.parametrize("pair", PAIRS)
def test_four_workers_equal_pytorch_on_the_joined_batch(trained, pair):
    model, (rows, dense) = (
        nn.Sequential(*sync_training.initial()),
        pair.replace("DDP", "Adam").split("+"),
    )
    optimizers = [
        getattr(torch.optim, rows)(model[0].parameters(), lr=0.1),
        getattr(torch.optim, dense)(model[1:].parameters(), lr=0.03),
    ]
    for step in range(sync_training.STEPS):
        model.zero_grad()
        sync_training.loss(model, step).backward()
        for optimizer in optimizers:
            optimizer.step()
    assert_close(torch.load(trained[0] / pair), list(model.parameters()), atol=1e-5, rtol=0)


def test_all_ranks_have_the_same_bits_and_so_has_a_run_that_was_killed_and_resumed(
    trained, tmp_path
):
    assert len(trained[1]) == len(PAIRS)
    assert launch("Adagrad+Adam", "--checkpoint", tmp_path, "--die", 8).returncode == 137
    assert [it.exact for it in sw.checkpoints(tmp_path)] == [True]
    [resumed] = digests(launch("Adagrad+Adam", "--checkpoint", tmp_path))
    assert resumed in trained[1]
    assert len(sw.checkpoints(tmp_path)) == 1


def scalar(cluster, job, **options):
    """Its output is a row plus a weight, both of which count."""
    model = nn.Sequential(Embedding(counter(cluster)), nn.Linear(1, 1))
    model[1].weight.requires_grad_(False).fill_(1)
    nn.init.constant_(model[1].bias, job.rank if job else 0)
    return model, Optimizer(model, dense=sw.SGD(lr=1), job=job, **options)


def test_an_overflow_on_one_rank_skips_the_step_on_all(local, cluster):
    def work(cluster, job):
        (model, optimizer), scaler = scalar(cluster, job), torch.amp.GradScaler("cpu")
        start = model[1].bias.item()
        for factor in (1, [1, math.inf][job.rank], 1):
            optimizer.zero_grad()
            scaler.scale(model(tensor([7])).sum() * factor).backward()
            scaler.step(optimizer)
            scaler.update()
        return (
            job.steps,
            model[0].table.pull([7]).item(),
            model[1].bias.item() - start,
            scaler.get_scale(),
        )

    assert as_ranks(local, 2, work) == [(2, -2, -2, 2**15)] * 2


def test_all_ranks_clip_by_the_largest_norm(local, cluster):
    def work(cluster, job):
        model, optimizer = scalar(cluster, job)
        (model(tensor([job.rank])).sum() * [1, 4][job.rank]).backward()
        norm = optimizer.clip_grad_norm_(2**0.5)
        optimizer.step()
        return [norm.item(), *model[0].table.pull([0, 1]).ravel()]

    assert as_ranks(local, 2, work) == [pytest.approx([32**0.5, -1 / 8, -1 / 2])] * 2


@pytest.mark.parametrize("mode", ["sync", "async", sw.Bounded(1), sw.Geo(2)], ids=str)
def test_every_rank_ends_with_the_servers_parameters(local, cluster, mode):
    def work(cluster, job):
        model, optimizer = scalar(cluster, job)
        for _ in range(2 + 3 * job.rank):
            optimizer.zero_grad()
            model(tensor([7])).sum().backward()
            optimizer.step()
        job.finish()
        job.barrier()
        return model[1].bias.item()

    biases = as_ranks(local, 2, work, mode=mode)
    assert biases == [cluster.dense_table("dense/1.bias").pull().item()] * 2
    assert biases[0] <= -2.5


def test_served_parameters_without_a_job_follow_pytorch_and_a_restore(cluster, make, tmp_path):
    torch.manual_seed(0)
    ours = nn.Sequential(Embedding(make(4), freeze=True), nn.Linear(4, 3), nn.Linear(3, 1))
    ours[1].weight.data = ours[1].weight.data.T.contiguous().T
    theirs = copy.deepcopy(ours)
    optimizers = Optimizer(ours, dense=sw.Adam(0.1)), torch.optim.Adam(theirs.parameters(), 0.1)
    before = copy.deepcopy(ours.state_dict())
    cluster.save(tmp_path)
    for model, optimizer in zip((ours, theirs), optimizers, strict=True):
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
        for _ in range(5):
            optimizer.zero_grad()
            model(tensor([1])).square().sum().backward()
            optimizer.step()
            scheduler.step()
    assert_close(ours.state_dict(), theirs.state_dict())
    with pytest.raises(sw.InvalidInputError, match="the same dense tables"):
        copy.deepcopy((ours, optimizers[0]))
    cluster.restore(tmp_path)
    assert_close(ours.state_dict(), before)


def test_local_parameters_must_not_drift_apart(local, cluster):
    def work(cluster, job):
        model = nn.Sequential(Embedding(counter(cluster)), nn.Linear(1, 1))
        with pytest.raises(
            sw.InvalidInputError, match=r"own 1\.weight, 1\.bias.*DistributedDataParallel"
        ):
            Optimizer(model, torch.optim.SGD(model.parameters()), job)

    as_ranks(local, 2, work)


def test_two_ranks_under_ddp_equal_pytorchs():
    done = shardwell(
        "run", "--servers", 2, "--workers", 2, Path(__file__).with_name("ddp_training.py")
    )
    assert (done.returncode, done.stdout.count("agreed")) == (0, 2), done.stderr


@pytest.mark.parametrize("mode", ["sync", "async", sw.Geo(1)], ids=str)
def test_the_ranks_of_a_job_share_converted_tables(local, cluster, tmp_path, mode):
    def work(cluster, job):
        found = []
        for start in (1 + job.rank, 9):
            plain = nn.Embedding.from_pretrained(torch.full((2, 1), float(start)), freeze=False)
            model = convert(plain, cluster)
            optimizer = Optimizer(model, torch.optim.Adagrad(model.parameters(), 0.25), job)
            if not restore(job, tmp_path, model, optimizer, missing_ok=True):
                model(tensor([job.rank])).backward()
                optimizer.step()
                save(job, tmp_path, model, optimizer)
            found.append((model.table.name, model.weight.flatten().tolist()))
        model(tensor([0])).backward()
        with pytest.raises(sw.InvalidInputError, match="must step together"):
            torch.optim.SGD(model.parameters()).step()
        return found

    first, second = as_ranks(local, 2, work, mode=mode)
    assert first == second
    assert [rows for _, rows in first] == [[0.875 if mode == sw.Geo(1) else 0.75] * 2] * 2
    assert cluster.tables() == []


def test_tables_that_were_converted_before_the_job_are_shared_and_outlive_their_maker(local):
    with local.connect() as first, local.connect() as second, ThreadPoolExecutor() as pool:

        def work(rank, cluster):
            model = Embedding.from_pretrained(torch.full((1, 1), 5.0 + rank), cluster, freeze=False)
            with cluster.job("late", rank=rank, size=2) as job:
                optimizer = Optimizer(model, sw.SGD(1), job)
                (model(tensor([0])) * (1 + 2 * rank)).backward()
                optimizer.step()
            return model

        models = list(pool.map(work, range(2), (first, second)))
        first.close()
        assert (models[1].weight.item(), len(second.tables())) == (3, 1)

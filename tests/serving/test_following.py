"""What a follower serves, and what it refuses."""

import pickle

import numpy as np
import pytest
import torch
from browser import chromium
from following import HTTP, IDS, catches_up, metric, problems, random_table, status, watched
from support import contents, fetch, free_address, shardwell, wait_for

import shardwell as sw
from shardwell.torch import EmbeddingBag, convert, prefetch


def test_it_reads_as_its_source_does(trainer, source, follow, connect):
    tables = [
        random_table(trainer, optimizer=sw.Adam()),
        random_table(trainer, "half", 5, dtype="float16", init=sw.Uniform(1, 2)),
        random_table(trainer, "brain", 3, dtype="bfloat16"),
        random_table(trainer, "shy", admit_after=3, optimizer=sw.SGD()),
    ]
    tables[3].push([-1], np.ones((1, 8)))
    dense = trainer.dense_table("w", np.arange(50_001.0), optimizer=sw.SGD(lr=1))
    trainer.graph("g").add_edges([1], [2])
    follower = follow(source)
    copy = connect(follower)
    assert copy.tables() == ["brain", "half", "shy", "t", "w"]
    ids = np.arange(-50, 6000).reshape(2, -1)
    for table in tables:
        served = pickle.loads(pickle.dumps(copy.sparse_table(table.name)))
        assert (len(served), contents(served)) == (len(table), contents(table))
        assert (served.contains(ids) == table.contains(ids)).all()
        for missing in ("init", "zeros"):
            assert (served.pull(ids, missing=missing) == table.pull(ids, missing=missing)).all()
        with pytest.raises(sw.NotFoundError, match="no row for id -1"):
            served.pull([1, -1], missing="error")
    narrow = [connect(it, wire_dtype="float16").sparse_table("t") for it in (source, follower)]
    assert (narrow[0].pull(ids) == narrow[1].pull(ids)).all()
    dense.push(np.ones(50_001))
    wait_for(lambda: (copy.dense_table("w", np.zeros(50_001)).pull() == dense.pull()).all())
    sizes = [{it["name"]: it["bytes"] for it in at.status()["tables"]} for at in (trainer, copy)]
    assert sizes[1]["t"] < sizes[0]["t"]


def test_it_gets_every_kind_of_change(trainer, source, follow, connect):
    copy = connect(follow(source))
    table = random_table(trainer, optimizer=sw.Adagrad(), track_scores=True)
    ones = np.ones((1000, 8))

    def step():
        with trainer.job() as job, job.step() as step:
            step.push(table, IDS[:1000], ones)

    changes = [
        lambda: table.push(np.repeat(IDS[::10], 2), ones),
        step,
        lambda: table.add(IDS[-1000:] + 500, ones),
        lambda: table.remove(IDS[::3]),
        lambda: table.shrink(min_score=0.05),
        table.clear,
        lambda: table.assign(IDS[:1000], ones),
        lambda: trainer.sparse_table("t", max_rows=100),
        lambda: trainer.sparse_table("t", ttl=0.01) and wait_for(lambda: len(table) == 0),
    ]
    for change in changes:
        before = contents(catches_up(copy, table))
        change()
        assert contents(catches_up(copy, table)) != before
    old = copy.sparse_table("t")
    catches_up(copy, random_table(trainer, dim=3, replace=True))
    with pytest.raises(sw.InvalidInputError, match="open it again"):
        old.pull([1])
    trainer.drop("t")
    wait_for(lambda: copy.tables() == [])


def test_random_changes_arrive_through_a_chain_of_split_followers(serve, connect, split, follow):
    first = serve("--in-memory", "--servers", 2)
    serve("--in-memory", "--join", first.address)
    trainer = connect(first)
    tables = [trainer.sparse_table(name, 4) for name in "ab"]
    middle = split(first, 3)
    copies = [connect(middle[1]), connect(split(middle[2], 2)[0])]
    random = np.random.default_rng(0)
    for turn in range(200):
        # The large ones overrun the source's ring of changed ids.
        ids = random.integers(-9000, 9000, random.choice([3, 100, 20_000]))
        table = tables[random.integers(2)]
        if random.random() < 0.4:
            table.remove(ids)
        else:
            table.add(ids, random.random((len(ids), 4)))
        if turn % 50 == 49:
            for copy in copies:
                assert [len(catches_up(copy, it)) for it in tables] == [len(it) for it in tables]
    rows = [it["rows"] for it in copies[0].status()["servers"]]
    assert (len(rows), sum(rows)) == (3, sum(map(len, tables)))
    assert min(rows) > max(rows) * 0.8


def test_no_row_is_torn_or_older_than_before(trainer, source, follow, connect):
    with watched(trainer, connect(follow(follow(source)))) as go_on:
        for _ in range(3):
            go_on()


@pytest.mark.parametrize("dtype", ["float16", "int8"])
def test_a_dtype_rounds_sparse_rows_once(trainer, source, follow, connect, dtype):
    tables = [random_table(trainer, f"dim-{dim}", dim) for dim in (64, 7, 1)]
    weights = np.random.default_rng(0).random(100, np.float32)
    trainer.dense_table("w", weights)
    first = follow(source, "--dtype", dtype)
    copy = connect(first)
    for table in tables:
        rows = torch.from_numpy(table.pull(IDS))
        if table.dim > 1 and dtype == "int8":
            packed = torch.ops.quantized.embedding_bag_byte_prepack(rows)
            rows = torch.ops.quantized.embedding_bag_byte_unpack(packed)
        elif table.dim > 1:
            rows = rows.half().float()
        served = copy.sparse_table(table.name)
        np.testing.assert_allclose(served.pull(IDS), rows, atol=1e-6)
        assert (served.pull([-1]) == table.pull([-1])).all()
    assert (copy.dense_table("w").pull() == weights).all()
    second = connect(follow(first))
    catches_up(second, copy.sparse_table("dim-7"))
    dtypes = {it["name"]: it["dtype"] for it in second.status()["tables"]}
    assert dtypes == {"dim-1": "float32", "dim-64": dtype, "dim-7": dtype, "w": "float32"}


@pytest.mark.parametrize("flags", [(), ("--dtype", "int8")], ids=["exact", "int8"])
def test_it_searches_the_rows_that_it_has(trainer, source, split, connect, flags):
    random_table(trainer, dim=19)
    reader = connect(split(source, 2, *flags)[0], token=trainer.create_token("a", tables=["t"]))
    served = reader.sparse_table("t")
    same = trainer.sparse_table("same", 19)
    same.assign(IDS, served.pull(IDS))
    queries = same.pull(IDS[:40])
    for metric_name in ("dot", "cosine", "l2"):
        found = [it.search(queries, 7, metric_name, exclude=[3]) for it in (served, same)]
        np.testing.assert_equal(*found)


def test_a_model_reads_from_it_unchanged(trainer, source, follow, connect):
    def model(cluster):
        table = cluster.sparse_table("bags", 4, optimizer=sw.Adagrad(lr=0.1))
        plain = torch.nn.Embedding(100, 4)
        return EmbeddingBag(table), convert(plain, cluster, name="plain", if_exists="open")

    batches = list(torch.arange(60).reshape(3, 4, 5))
    trained = model(trainer)
    optimizer = sw.torch.Optimizer(trained[0])
    trained[0](batches[0]).sum().backward()
    optimizer.step()
    copy = connect(follow(source))
    for ours, theirs in zip(model(copy), trained, strict=True):
        for batch in prefetch(batches, {ours.eval(): lambda batch: batch}):
            assert torch.equal(ours(batch), theirs.eval()(batch))
    with pytest.raises(sw.InvalidInputError, match="read-only follower"):
        convert(torch.nn.Embedding(3, 4), copy)
    served = model(copy)[0]
    optimizer = sw.torch.Optimizer(served)
    served(batches[0]).sum().backward()
    with pytest.raises(sw.InvalidInputError, match='push on table "bags" is refused'):
        optimizer.step()


def test_writes_are_refused_by_name(trainer, source, follow, connect, tmp_path):
    table = random_table(trainer, dim=1, optimizer=sw.SGD())
    copy = connect(follow(source))
    served = copy.sparse_table("t")
    calls = {
        'push on table "t"': lambda: served.push([1], [[1]]),
        'assign on table "t"': lambda: served.assign([1], [[1]]),
        'add on table "t"': lambda: served.add([1], [[1]]),
        'remove on table "t"': lambda: served.remove([1]),
        'clear on table "t"': served.clear,
        "dropping a table": lambda: copy.drop("t"),
        'no table "u", and creating it': lambda: copy.sparse_table("u", 1),
        'replacing table "t"': lambda: copy.sparse_table("t", 1, replace=True),
        'changing the limits of table "t"': lambda: copy.sparse_table("t", max_rows=5),
        "save": lambda: copy.save(tmp_path / "saved"),
        "restore": lambda: copy.restore(tmp_path / "saved"),
        "joining a job": copy.job,
        "creating a token": lambda: copy.create_token("a"),
    }
    for name, call in calls.items():
        with pytest.raises(sw.InvalidInputError, match=f"{name} is refused: .* {source.address}"):
            call()
    with pytest.raises(sw.InvalidInputError, match="dim 1, not 2"):
        copy.sparse_table("t", 2)
    with pytest.raises(sw.NotFoundError):
        copy.sparse_table("u")
    assert contents(served) == contents(table)


def test_it_is_not_ready_until_it_has_its_tables(serve, follow, connect):
    address = free_address()
    follower = follow(address, "--tables", "a,b", *HTTP)
    wait_for(lambda: f"cannot follow {address}" in problems(follower))
    trainer = connect(serve("--in-memory", listen=address))
    tables = [random_table(trainer, name) for name in "ac"]
    wait_for(lambda: 'no sparse or dense table "b"' in problems(follower))
    assert (fetch(f"{follower.page}/readyz")[0], fetch(f"{follower.page}/healthz")[0]) == (503, 200)
    assert (status(follower)["ready"], metric(follower, "follower_ready")) == (False, 0)
    with pytest.raises(sw.UnavailableError, match="does not have all its tables yet"):
        connect(follower, timeout=0.1)

    trainer.sparse_table("b", 1)
    copy = connect(follower)
    assert (copy.tables(), contents(copy.sparse_table("a"))) == (["a", "b"], contents(tables[0]))
    assert (fetch(f"{follower.page}/readyz")[0], metric(follower, "follower_ready")) == (200, 1)
    assert metric(follower, "follower_lag_seconds") > 0
    [server] = copy.status()["servers"]
    assert (server["role"], server["problems"], server["pid"]) == ("follower", [], follower.pid)
    text = shardwell("status", "--address", follower.address).stdout
    assert text.startswith(f"ready: a read-only copy of {address}")
    assert "LAG" in text
    page = chromium(follower.page, "--dump-dom", "--virtual-time-budget=2000")
    assert f"follows {address} · lag " in page
    assert shardwell("stop", "--address", follower.address).returncode == 0
    assert (follower.process.wait(), trainer.tables()) == (0, ["a", "b", "c"])


def test_a_table_without_memory_is_named_and_holds_no_other_up(trainer, source, follow, connect):
    small, large = random_table(trainer), random_table(trainer, "large", 1024, IDS[:10])
    follower = follow(source, "--max-memory", "16MiB")
    copy = connect(follower)
    large.assign(IDS, np.ones((len(IDS), 1024)))
    wait_for(lambda: 'no memory for table "large"' in problems(follower))
    served = copy.sparse_table("large")
    for read in (served.pull, served.contains, lambda _: served.search(np.ones((1, 1024)), 1)):
        with pytest.raises(sw.MemoryFullError, match='no memory for table "large"'):
            read(IDS[:10])
    small.remove(IDS[::2])
    catches_up(copy, small)
    large.remove(IDS[100:])
    wait_for(lambda: not problems(follower))
    catches_up(copy, large)


@pytest.mark.parametrize("flags", [("--dtype", "int8"), ("--tables", "t"), ()])
def test_split_followers_whose_flags_differ_are_not_mixed(
    trainer, source, serve, follow, connect, flags
):
    other = source if flags else serve("--in-memory")
    random_table(trainer)
    random_table(connect(other))
    addresses = [free_address() for _ in range(2)]
    first = follow(source, "--split", ",".join(addresses), listen=addresses[0])
    connect(follow(other, "--split", ",".join(addresses), *flags, listen=addresses[1]))
    connect(first)
    with pytest.raises(sw.UnavailableError, match="differs from the other followers"):
        connect(first, timeout=2).sparse_table("t").pull(IDS)


@pytest.mark.parametrize(
    ("flags", "why"),
    [
        (["--tables", "a"], "--follow"),
        (["--resp", "127.0.0.1:0"], "--follow"),
        (["--follow", "127.0.0.1:99999"], "HOST:PORT"),
        (["--follow", "ftp://a/b"], "no place for checkpoints"),
        (["--follow", "saved", "--data", "folder"], "--data"),
        (["--follow", "saved", "--dtype", "int2"], "float16"),
        (["--follow", "saved", "--tables", "a,,b"], "1 to 255 bytes"),
        (["--follow", "saved", "--split", "127.0.0.1:1,127.0.0.1:2"], "does not list this"),
        (["--follow", "saved", "--split", "127.0.0.1:1,127.0.0.1:1"], "twice"),
        (["--follow", "saved", "--resp", "0.0.0.0:0"], "without a token"),
    ],
)
def test_wrong_flags_are_named(flags, why, tmp_path):
    done = shardwell("serve", "--listen", "127.0.0.1:0", *flags, cwd=tmp_path)
    assert (done.returncode, why in done.stderr) == (2, True), done.stderr


def test_a_wrong_token_ends_it(source, follow):
    follower = follow(source, env={"SHARDWELL_TOKEN": "other"})
    assert (follower.process.wait(), "token is wrong" in follower.log.read_text()) == (1, True)

"""Tokens that can only read."""

import numpy as np
import pytest
from following import IDS, catches_up, problems, random_table
from support import contents, free_address, shardwell, wait_for

import shardwell as sw


def is_refused(call):
    try:
        call()
    except sw.UnauthorizedError as error:
        return "revoked" in str(error)


def test_it_reads_its_tables_and_does_nothing_else(serve, connect, tmp_path):
    first = serve("--in-memory", "--servers", 2, "--storage", tmp_path)
    serve("--in-memory", "--join", first.address)
    owner = connect(first)
    table = random_table(owner, dim=1, optimizer=sw.SGD(lr=0.5))
    before = contents(table)
    random_table(owner, "secret")
    owner.dense_table("w", [1, 2])
    owner.graph("g").add_edges([1], [2])
    owner.create_token("other")
    token = owner.create_token("ranker", tables=[table, "w", "g", "later"])
    reader = connect(first, token=token)

    served = reader.sparse_table("t", 1, optimizer=sw.SGD(lr=9))
    assert (contents(served), len(served), served.contains([1]).item()) == (before, len(IDS), True)
    assert owner.sparse_table("t").settings == table.settings
    assert reader.dense_table("w", [0, 0]).pull().tolist() == [1, 2]
    assert reader.graph("g").sample_neighbors([1], -1).ids.tolist() == [2]
    assert reader.tables() == [it["name"] for it in reader.status()["tables"]] == ["g", "t", "w"]
    assert reader.tokens() == {"ranker": ["t", "w", "g", "later"]}

    calls = [
        lambda: served.push([1], [[1]]),
        lambda: served.assign([1], [[1]]),
        served.clear,
        lambda: reader.dense_table("w").add([1, 1]),
        lambda: reader.graph("g").add_edges([5], [6]),
        lambda: reader.drop("t"),
        lambda: reader.sparse_table("later", 1),
        lambda: reader.sparse_table("t", ttl=1),
        lambda: reader.sparse_table("t", 1, replace=True),
        lambda: reader.save(tmp_path / "saved"),
        lambda: reader.restore(tmp_path / "saved"),
        reader.job,
        lambda: reader.create_token("more"),
        lambda: reader.revoke_token("ranker"),
    ]
    for call in calls:
        with pytest.raises(sw.UnauthorizedError, match='refused: the token "ranker" is read-only'):
            call()
    with pytest.raises(sw.UnauthorizedError, match='may not read table "secret"'):
        reader.sparse_table("secret")
    env = {"SHARDWELL_TOKEN": token, "SHARDWELL_ADDRESS": first.address}
    for command in (["stop"], ["drain", 1], ["serve", "--join", first.address, "--in-memory"]):
        done = shardwell(*command, env={**env, "SHARDWELL_LISTEN": "127.0.0.1:0"})
        assert (done.returncode > 0, "read-only" in done.stderr) == (True, True), done.stderr
    assert (contents(table), owner.status()["ready"]) == (before, True)


def test_a_narrower_token_of_the_same_name_reaches_no_old_handle(trainer, source, connect):
    random_table(trainer)
    old = trainer.create_token("a")
    served = connect(source, token=old).sparse_table("t")
    with pytest.raises(sw.InvalidInputError, match="exists"):
        trainer.create_token("a")
    trainer.revoke_token("a")
    new = trainer.create_token("a", tables=["u"])
    assert is_refused(lambda: served.pull([1]))
    for token in (old, new[:-1] + ("0" if new[-1] != "0" else "1")):
        assert is_refused(lambda: connect(source, token=token))  # noqa: B023
    with pytest.raises(sw.NotFoundError, match='no token "b"'):
        trainer.revoke_token("b")
    for name, tables in ("", None), ("b", []), ("b", "t"), ("b", ["\n"]):
        with pytest.raises(sw.InvalidInputError):
            trainer.create_token(name, tables=tables)
    assert trainer.tokens() == {"a": ["u"]}


def test_the_command_and_a_restart(serve, connect, tmp_path):
    address, flags = free_address(), ("--data", tmp_path / "data")
    server = serve(*flags, listen=address)
    table = random_table(connect(server))

    def token(*words):
        done = shardwell("token", *words, "--address", address)
        assert done.returncode == 0, done.stderr
        return done.stdout.strip()

    kept, gone = token("create", "kept", "--tables", "t,u"), token("create", "gone", "--follower")
    listed = ["gone follower all", "kept client t,u"]
    assert [" ".join(it.split()) for it in token("list").splitlines()[1:]] == listed
    served = connect(server, token=kept).sparse_table("t")
    token("revoke", "gone")
    server.kill()
    assert kept.encode()[-32:] not in (tmp_path / "data/state").read_bytes()
    server = serve(*flags, listen=address)
    assert (served.pull(IDS) == table.pull(IDS)).all()
    assert is_refused(lambda: connect(server, token=gone))


def test_followers_need_only_such_a_token_and_hear_of_revocations(
    trainer, source, follow, split, connect
):
    table = random_table(trainer)
    random_table(trainer, "secret")
    own = trainer.create_token("followers", tables=["t"], follower=True)
    first = follow(source, env={"SHARDWELL_TOKEN": own})
    second = follow(first, env={"SHARDWELL_TOKEN": own})
    assert connect(second, token=own).tables() == ["t"]
    token = trainer.create_token("ranker")
    wait_for(lambda: "ranker" in connect(second, token=own).tokens())
    served = [catches_up(connect(it, token=token), table) for it in (first, second)]
    assert shardwell("stop", "--address", first.address, env={"SHARDWELL_TOKEN": own}).returncode
    with pytest.raises(sw.UnauthorizedError, match="only read-only tokens"):
        connect(first)

    trainer.revoke_token("ranker")
    wait_for(lambda: all(is_refused(lambda it=it: it.pull([1])) for it in served))
    trainer.revoke_token("followers")
    assert (wait_for(first.process.poll), "revoked" in first.log.read_text()) == (1, True)


def test_tokens_of_a_source_that_lost_its_data_read_only_what_is_left_of_it(
    trainer, source, serve, follow, connect
):
    rows = random_table(trainer).pull(IDS)
    follower = follow(source)
    reader = connect(follower, token=trainer.create_token("ranker"))
    served = reader.sparse_table("t")
    source.kill()
    trainer = connect(serve("--in-memory", listen=source.address))
    catches_up(connect(follower), random_table(trainer, "new"))
    wait_for(lambda: 'without the tokens ["ranker"]' in problems(follower))
    assert (served.pull(IDS) == rows).all()
    with pytest.raises(sw.UnauthorizedError, match='may not read table "new"'):
        reader.sparse_table("new")
    again = trainer.create_token("ranker")
    wait_for(lambda: is_refused(lambda: served.pull([1])))
    assert (connect(follower, token=again).sparse_table("t").pull(IDS) == rows).all()


def test_a_follower_keeps_tokens_to_their_tables(trainer, source, follow, connect):
    random_table(trainer)
    random_table(trainer, "secret")
    follower = follow(source)
    reader = connect(follower, token=trainer.create_token("ranker", tables=["t"]))
    assert (reader.tables(), problems(follower)) == (["t"], "")
    with pytest.raises(sw.UnauthorizedError, match='may not read table "secret"'):
        reader.sparse_table("secret")
    with pytest.raises(sw.UnauthorizedError, match="read-only"):
        reader.sparse_table("t").add([1], np.ones((1, 8)))

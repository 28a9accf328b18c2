"""The Redis protocol, with Redis's own clients."""

import sys

import numpy as np
import pytest
import redis
from following import IDS, random_table
from network import network
from support import certificates, dial, free_address, run, service, wait_for

RESP = ("--resp", "127.0.0.1:0")
TOKEN = "s3cret"


@pytest.fixture(autouse=True)
def _token(monkeypatch):
    monkeypatch.setenv("SHARDWELL_TOKEN", TOKEN)


@pytest.fixture
def table(trainer):
    return random_table(trainer, "a:b", ids=np.concatenate([IDS, [-1, 2**63 - 1]]))


@pytest.fixture
def follower(table, source, follow, connect):
    follower = follow(source, *RESP)
    connect(follower)
    return follower


@pytest.fixture
def client(exits):
    def client(follower, password=TOKEN, **options):
        host, port = follower.resp.split(":")
        made = redis.Redis(host, int(port), password=password, retry=None, **options)
        return exits.enter_context(made)

    return client


def exchange(follower, sent):
    """All that comes back until the connection ends."""
    with dial(follower.resp) as socket, socket.makefile("rb") as replies:
        socket.sendall(sent)
        return replies.read()


@pytest.mark.parametrize("protocol", [2, 3])
def test_redis_py_reads_rows(trainer, table, follower, client, protocol):
    store = client(follower, protocol=protocol, client_name="ranker")
    keys = ["a:b:7", "a:b:-2", "a:b:-1", f"a:b:{2**64 - 1}", "a:b:0007", f"a:b:{2**63 - 1}"]
    rows = [row.tobytes() for row in table.pull([7, 0, -1, -1, 7, 2**63 - 1])]
    rows[1] = None
    assert (store.ping(), store.mget(keys), [store.get(it) for it in keys]) == (True, rows, rows)
    pipeline = store.pipeline(transaction=False)
    for id in IDS:
        pipeline.get(f"a:b:{id}")
    assert b"".join(pipeline.execute()) == table.pull(IDS).tobytes()
    table.remove([7])
    wait_for(lambda: store.get("a:b:7") is None)


def test_each_refusal_names_its_cause(trainer, table, source, follow, connect, client):
    trainer.dense_table("w", [1])
    trainer.sparse_table("wide", 65_536)
    connect(follower := follow(source, *RESP))
    store = client(follower)
    for key, why in ("a:b:x", "64-bit id"), ("c\r\n:1", "no table"), ("w:0", "dense"):
        with pytest.raises(redis.ResponseError, match=why):
            store.mget("a:b:1", key)
    with pytest.raises(redis.ResponseError, match="over the limit"):
        store.mget(["wide:1"] * 65)
    with pytest.raises(redis.ReadOnlyError, match="SET is refused"):
        store.set("a:b:1", b"x")
    with pytest.raises(redis.ResponseError, match="unknown command"):
        store.keys()
    for password in (None, "wrong"):
        with pytest.raises(redis.AuthenticationError):
            client(follower, password).get("a:b:1")

    limited = client(follower, trainer.create_token("ranker", tables=[table]))
    assert limited.get("a:b:1") == store.get("a:b:1") == table.pull(1).tobytes()
    with pytest.raises(redis.exceptions.NoPermissionError, match="may not read"):
        limited.get("wide:1")
    trainer.revoke_token("ranker")
    wait_for(lambda: not connect(follower).tokens())
    with pytest.raises(redis.exceptions.NoPermissionError, match="revoked"):
        limited.get("a:b:1")
    with pytest.raises(redis.BusyLoadingError, match="not ready"):
        client(follow(free_address(), *RESP)).get("a:b:1")


def test_a_malformed_frame_ends_only_its_connection(follower, client):
    cases = {
        b"*1\r\n" * 1000: "expected '$', not '*'",
        b"*2000000000\r\n": "limit is 131072 arguments",
        b"*1\r\n$-1\r\n": "number of bytes",
        b"*1\r\n$2\r\nGET\r\n": "not as long as it says",
    }
    for sent, why in cases.items():
        answer = exchange(follower, sent).decode()
        assert (answer.startswith("-ERR Protocol error"), why in answer) == (True, True), answer
    answers = exchange(follower, b"GET a:b:1\r\nauth s3cret\r\n\r\nGET\r\nPING\r\nQUIT\r\n")
    codes = [line.split()[0] for line in answers.splitlines()]
    assert codes == [b"-NOAUTH", b"+OK", b"-ERR", b"+PONG", b"+OK"]
    assert client(follower).get("a:b:1")


def test_redis_cli_and_redis_benchmark(table, follower):
    where = ["-p", follower.resp.split(":")[1], "-h", "127.0.0.1", "-a", TOKEN]
    for version in ("-2", "-3"):
        done = run(service("redis-cli"), *where, version, "MGET", "a:b:3", "a:b:-5", text=False)
        assert done.stdout == table.pull(3).tobytes() + b"\n\n"
    load = ["-n", 2000, "-c", 4, "-P", 4, "-r", 6000, "--csv", "MGET", *["a:b:__rand_int__"] * 5]
    done = run(service("redis-benchmark"), *where, *load)
    assert (done.returncode, '"MGET' in done.stdout) == (0, True), done.stderr


def test_any_of_the_followers_that_split_the_rows_answers_for_all(
    trainer, table, source, split, connect, client
):
    other = random_table(trainer, "other", 3)
    parts = split(source, 3, *RESP)
    copy = connect(parts[0])
    wait_for(lambda: copy.status()["ready"])
    asked = [(it, id) for id in range(4900, 5100) for it in (table, other)]
    rows = [it.pull(id).tobytes() if id < 5000 else None for it, id in asked]
    keys = [f"{it.name}:{id}" for it, id in asked]
    assert [client(part).mget(keys) for part in parts] == [rows] * 3
    parts[1].kill()
    with pytest.raises(redis.ResponseError, match=f"the follower at {parts[1].address}"):
        client(parts[0]).mget(keys)


def test_it_honours_the_certificate(serve, follow, connect, client, tmp_path, monkeypatch):
    ca, cert, key = certificates(tmp_path)
    monkeypatch.setenv("SHARDWELL_TLS_CA", str(ca))
    tls = ("--tls-cert", cert, "--tls-key", key)
    source = serve("--in-memory", *tls)
    table = random_table(connect(source))
    connect(follower := follow(source, *RESP, *tls))
    assert client(follower, ssl=True, ssl_ca_certs=ca).get("t:1") == table.pull(1).tobytes()
    with pytest.raises(redis.RedisError):
        client(follower).get("t:1")


def test_off_loopback_without_tls_it_takes_only_read_only_tokens(serve, follow):
    with network(2) as net:
        source = serve("--in-memory", under=net.on(0))
        make = (
            "import shardwell as sw; c = sw.connect(); "
            "c.sparse_table('t', 1).assign([1], [[781.0352]]); print(c.create_token('a'))"
        )
        env = {"SHARDWELL_ADDRESS": source.address}
        token = run(*net.on(0), sys.executable, "-c", make, env=env).stdout.strip()
        host, port = follow(source, "--resp", f"{net.address(0)}:0", under=net.on(0)).resp.split(
            ":"
        )

        def get(token):
            command = [*net.on(1), service("redis-cli"), "-h", host, "-p", port, "-a", token]
            return run(*command, "GET", "t:1")

        wait_for(lambda: get(token).stdout == "ABCD\n")
        assert "only read-only tokens" in get(TOKEN).stderr

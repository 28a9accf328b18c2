"""Bad updates, flaky clients, stolen tokens, and a coordinator that is killed."""

import re
import shutil
import signal
import struct
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from federating import adding, clients, federate, sending
from frames import Raw, frame, message, pull
from proxy import Proxy
from support import ROOT, background, certificates, counter, etcd, free_address, shardwell, wait_for

import shardwell as sw
from shardwell import federated as fl

W = {"w": [0.0]}
MODEL = {"first": np.zeros(5000, "f4"), "w": np.zeros(2), "n": np.uint8(0)}


def errand(payload=b"", **wish):
    return frame(message(f45=message(**wish)), len(payload)) + payload


def ticket_of(raw):
    """Asks until it has a task."""
    ask = errand(f1=message(f2=b"f", f3=b"{}", f6=1000))
    return struct.unpack(
        "<Q", wait_for(lambda: re.search(rb"\x09(.{8})\x10\x01", raw.ask(ask), re.S))[1]
    )[0]


@pytest.mark.parametrize("upload", ["float32", "int8"])
@pytest.mark.parametrize(
    ("change", "examples", "named"),
    [
        ({"w": [1, np.nan]}, 1, '"w" holds a NaN'),
        ({"first": np.full(5000, 1e39)}, 1, '"first" holds an infinity'),
        ({"n": 256}, 1, '"n" holds 2.56e2'),
        ({"w": [[1, 1]]}, 1, r"shape \[2\], not \[1, 2\]"),
        ({"w": None, "v": [1, 1]}, 1, 'lacks "w", and the model has no "v"'),
        ({}, 0, "examples must be"),
    ],
)
def test_an_unsound_update_is_refused_with_its_reason(hub, upload, change, examples, named):
    def bad(task):
        with pytest.raises(sw.InvalidInputError, match=named):
            task.submit(
                {name: it for name, it in {**MODEL, **change}.items() if it is not None}, examples
            )

    works = {"bad": bad, "good": lambda task: task.submit({**MODEL, "w": [127, 0]}, 1)}
    [round], model = federate(hub, MODEL, works, upload=upload)
    assert (round.counted, round.dropped, model["w"].tolist()) == (["good"], ["bad"], [127, 0])
    assert re.search(named, round.reasons["bad"])


def test_a_sound_update_can_follow_and_counts_once(hub):
    def persistent(task):
        for model, metrics in [({"w": [np.nan]}, {}), (W, {"loss": "low"}), (W, {"loss": 1e300})]:
            with pytest.raises(sw.InvalidInputError):
                task.submit(model, 1, metrics)
        assert task.submit({"w": [1]}, 1)
        with pytest.raises(sw.InvalidInputError, match="counted already"):
            task.submit({"w": [1]}, 1)

    assert federate(hub, W, {"a": persistent, "b": sending([5], 3)})[1]["w"] == 4


def test_the_coordinator_does_not_rely_on_the_clients_checks(hub):
    with hub.connect() as cluster:
        federation = cluster.federation("f", W, rounds=1, clients_per_round=1)
        with (
            Raw(hub.address, federation.enroll("a")) as raw,
            clients(hub.address, federation, {}) as pool,
        ):
            round, ticket = pool.submit(next, federation.rounds()), ticket_of(raw)
            for payload, fields, named in [
                (bytes(4), {"f5": 0}, b"examples"),
                (bytes(8), {}, b"larger"),
                (bytes(4), {"f4": 2**64 - 1}, b"larger"),
                (bytes(4), {"f2": 9}, b"round 1 is"),
            ]:
                assert named in raw.ask(
                    errand(payload, f3=message(**{"x1": ticket, "f2": 1, "f5": 1, **fields}))
                )
            assert b"numbers and strings" in raw.ask(errand(f1=message(f2=b"f", f3=b'{"a": []}')))
            assert b"no such block" in raw.ask(errand(f2=message(f2=2**64 - 1, f3=4)))
            for _ in "12":
                raw.ask(errand(struct.pack("<f", 3), f3=message(x1=ticket, f2=1, f5=1)))
            assert (round.result().counted, federation.model()["w"]) == (["a"], 3)
            raw.ask(errand(f1=message(f1=2, f2=b"f", f3=b"{}")))


def test_a_late_client_is_refused_and_takes_part_again(hub):
    late, done = threading.Event(), threading.Event()

    def slow(task):
        if task.round > 1:
            return sending([3])(task)
        late.wait(20)
        with pytest.raises(sw.InvalidInputError, match=r"round 1 .* over"):
            task.submit({"w": [99]}, 1)
        done.set()

    with hub.connect() as cluster:
        federation = cluster.federation("f", W, rounds=2, clients_per_round=2, deadline=1)
        with clients(hub.address, federation, {"quick": sending([1]), "slow": slow}):
            assert next(federation.rounds()).reasons == {"slow": "it missed the deadline"}
            late.set(), done.wait(20)
            federation = cluster.federation("f", W, rounds=2, clients_per_round=2, min_clients=2)
            assert (next(federation.rounds()).counted, federation.model()["w"]) == (
                ["quick", "slow"],
                2,
            )


def test_the_dead_and_the_absent_are_waited_for_once(hub):
    code = """if True:
        import os, sys, shardwell.federated as fl
        for task in fl.Client(sys.argv[1], "f", token=os.environ["T"]).tasks():
            os._exit(9)"""
    with hub.connect() as cluster:
        options = {"rounds": 3, "clients_per_round": 3}
        federation = cluster.federation("f", W, **options, deadline=3, min_clients=1)
        federation.enroll("absent")
        with (
            clients(hub.address, federation, {"a": adding(1)}),
            background(
                sys.executable, "-c", code, hub.address, env={"T": federation.enroll("dies")}
            ),
        ):
            first = next(federation.rounds())
            assert (first.joined, first.dropped) == (["a", "dies"], ["dies"])
            assert [
                it.joined for it in cluster.federation("f", W, **options, deadline=1e6).rounds()
            ] == [["a"], ["a"]]


def test_a_round_below_min_clients_is_tried_again_and_then_fails(hub):
    tried = []

    def reluctant(task):
        tried.append(task.round)
        len(tried) > 3 and task.submit({"w": [3]}, 1)

    with hub.connect() as cluster:
        federation = cluster.federation("f", W, rounds=1, clients_per_round=2, min_clients=2)
        with clients(hub.address, federation, {"a": sending([0]), "b": reluctant}):
            with pytest.raises(
                sw.UnavailableError, match=r'min_clients=2 in 3 attempts.*"b" was dropped'
            ):
                next(federation.rounds())
            assert (len(list(federation.rounds())), tried, federation.model()["w"]) == (
                1,
                [1] * 4,
                1.5,
            )
        with pytest.raises(sw.UnavailableError, match="0 of the 0 enrolled"):
            next(cluster.federation("g", W, rounds=1, clients_per_round=1, deadline=0.01).rounds())
        cluster.federation("g").close()


@pytest.mark.parametrize("strategy", [fl.FedAvg(), fl.Median()], ids=str)
def test_uploads_that_stop_halfway_hold_nobody_up_and_leave_no_trace(hub, strategy):
    size, cut = 3_000_000, threading.Event()

    def good(task):
        cut.wait(20)
        task.submit({"w": np.arange(size)}, 1)

    with hub.connect() as cluster:
        everyone = {
            "selector": lambda _, reports: dict.fromkeys(reports, fl.Join()),
            "strategy": strategy,
        }
        federation = cluster.federation(
            "f", {"w": np.zeros(size)}, rounds=1, clients_per_round=1, **everyone
        )
        raws = [Raw(hub.address, federation.enroll(name)) for name in "ab"]
        with (
            raws[0],
            raws[1],
            clients(hub.address, federation, {"good": good}) as _,
            ThreadPoolExecutor() as pool,
        ):
            round = pool.submit(next, federation.rounds())
            # They take all the buffers, so the good update goes through a file.
            for raw, ticket in zip(raws, list(pool.map(ticket_of, raws)), strict=True):
                raw.ask(errand(b"\x40" * 1000, f3=message(x1=ticket, f2=1, f5=1)))
                raw.socket.sendall(
                    errand(b"\x40" * 1000, f3=message(x1=ticket, f2=1, f4=1000, f5=1))[:-9]
                )
            cut.set()
            assert round.result().dropped == ["a", "b"]
            assert (federation.model()["w"] == np.arange(size)).all()


def test_a_client_that_is_cut_off_in_mid_upload_is_told_so(hub):
    with hub.connect() as cluster, Proxy(hub.address) as proxy, ThreadPoolExecutor() as pool:
        federation = cluster.federation("f", {"w": np.zeros(10**6)}, rounds=1, clients_per_round=1)
        client = fl.Client(proxy.address, "f", token=federation.enroll("a"), timeout=1)
        round, task = pool.submit(next, federation.rounds()), next(client.tasks())
        proxy.most_sent = 2_000_000
        with pytest.raises(sw.OutcomeUnknownError):
            task.submit({"w": np.ones(10**6)}, 1)
        proxy.most_sent = np.inf
        assert task.submit({"w": np.full(10**6, 2)}, 1)
        assert (round.result().counted, set(federation.model()["w"])) == (["a"], {2})
        pool.submit(federation.close), list(client.tasks())


def test_connections_that_keep_breaking_change_nothing(hub):
    with hub.connect() as cluster, Proxy(hub.address, cuts=0.05) as proxy:
        federation = cluster.federation(
            "f", {"w": np.zeros(700_000)}, rounds=10, clients_per_round=3
        )
        with clients(proxy.address, federation, {"a": adding(1), "b": adding(2), "c": adding(6)}):
            assert [len(it.counted) for it in federation.rounds()] == [3] * 10
            assert set(federation.model()["w"]) == {30}
    assert min(proxy.cut_requests, proxy.cut_replies) > 3


def test_a_connection_that_goes_silent_is_replaced(hub):
    with hub.connect() as cluster, Proxy(hub.address) as proxy:
        federation = cluster.federation("f", W, rounds=2, clients_per_round=1)
        with clients(
            proxy.address,
            federation,
            {"a": lambda task: (proxy.forget(), adding(1)(task))},
            timeout=2,
        ):
            assert (len(list(federation.rounds())), federation.model()["w"]) == (2, 2)


def test_a_client_that_has_left_is_not_waited_for(hub):
    with hub.connect() as cluster:
        federation = cluster.federation("f", W, rounds=1, clients_per_round=2, deadline=1e6)
        fl.Client(hub.address, "f", token=federation.enroll("left")).close()
        with clients(hub.address, federation, {"a": adding(1)}):
            assert next(federation.rounds()).joined == ["a"]


def test_an_old_handle_neither_changes_settings_nor_undoes_a_close(single, tmp_path):
    old, _ = (
        single.federation("f", W, rounds=it, clients_per_round=1, checkpoint=tmp_path)
        for it in (1, 9)
    )
    with pytest.raises(sw.NotFoundError, match="not enrolled"):
        old.revoke("typo")
    assert single.status()["federations"][0]["rounds"] == 9
    old.close()
    with pytest.raises(sw.NotFoundError, match="no federation"):
        old.model()


def test_a_revocation_whose_reply_is_lost_succeeds(serve):
    with Proxy(serve().address) as proxy, sw.connect(proxy.address) as cluster:
        federation = cluster.federation("f", W, rounds=1, clients_per_round=1)
        for name in map(str, range(40)):
            federation.enroll(name)
        proxy.cuts = 0.15
        for name in map(str, range(40)):
            federation.revoke(name)
        proxy.cuts = 0
        assert proxy.cut_replies > 0
        assert cluster.status()["federations"][0]["enrolled"] == 0


def test_a_client_may_train_in_silence_and_lose_its_connection(serve):
    server = serve("--idle-timeout", 2)

    def silent(task):
        with Raw(server.address) as later:
            assert later.reader.read() == b""
        task.submit({"w": [1]}, 1)

    federation = sw.connect(server.address).federation("f", W, rounds=1, clients_per_round=1)
    with clients(server.address, federation, {"a": silent}, timeout=1):
        assert [it.counted for it in federation.rounds()] == [["a"]]


def test_a_clients_token_opens_nothing_else(hub, tmp_path):
    with hub.connect() as cluster:
        counter(cluster, "t")
        federation, other = (
            cluster.federation(it, W, rounds=1, clients_per_round=1, deadline=0.1) for it in "fg"
        )
        token, second = federation.enroll("a"), federation.enroll("b")
        save, enroll = message(f2=bytes(tmp_path)), message(f1=b"f", f3=b"b")
        for call in (
            pull("t", 1, 0),
            message(f14=save),
            message(f5=b""),
            message(f4=b""),
            message(f44=enroll),
        ):
            with Raw(hub.address, token) as raw:
                assert b"only fetches its federation's model" in raw.ask(frame(call))
        with pytest.raises(sw.UnauthorizedError):
            sw.connect(hub.address, token=token)
        assert shardwell("stop", env={**hub.env, "SHARDWELL_TOKEN": token}).returncode == 1
        for name, given in [
            ("b", token),
            ("g", token),
            ("f", second[:32] + token[32:]),
            ("g", other.enroll("a")[:16] + token[16:]),
            ("f", hub.env["SHARDWELL_TOKEN"]),
            ("f", "\ud800"),
        ]:
            with pytest.raises(sw.UnauthorizedError):
                fl.Client(hub.address, name, token=given)
        assert token not in repr(
            [fl.Client(hub.address, "f", token=token), federation, cluster.status()]
        )
        federation.close(), other.close(), cluster.drop("t")


def test_a_ticket_does_not_let_one_client_submit_for_another(hub):
    with hub.connect() as cluster:
        options = {"selector": lambda *_: {"a": fl.Join()}, "deadline": 1}
        federation = cluster.federation("f", W, rounds=1, clients_per_round=1, retries=0, **options)
        a, b = (Raw(hub.address, federation.enroll(it)) for it in "ab")
        with a, b, clients(hub.address, federation, {}) as pool:
            round = pool.submit(next, federation.rounds())
            assert b"refused" in b.ask(errand(bytes(4), f3=message(x1=ticket_of(a), f2=1, f5=1)))
            assert "0 updates came" in str(round.exception())


def test_a_revoked_client_can_do_nothing(hub):
    with hub.connect() as cluster:
        federation = cluster.federation("f", W, rounds=1, clients_per_round=2)
        client = fl.Client(hub.address, "f", token=(token := federation.enroll("bad")))
        with clients(hub.address, federation, {"good": sending([1])}), ThreadPoolExecutor() as pool:
            round, task = pool.submit(next, federation.rounds()), next(client.tasks())
            federation.revoke("bad")
            assert round.result().reasons == {"bad": "it was revoked"}
            assert federation.enroll("bad") != token
            for call in (lambda: task.submit(W, 1), client.report, lambda: next(client.tasks())):
                with pytest.raises(sw.UnauthorizedError, match="revoked"):
                    call()
            federation.revoke("bad")


def test_it_works_over_tls(serve, tmp_path):
    ca, cert, key = certificates(tmp_path)
    server = serve("--tls-cert", cert, "--tls-key", key, env={"SHARDWELL_TOKEN": "s3cret"})
    cluster = sw.connect(server.address, token="s3cret", tls_ca=ca)
    federation = cluster.federation("f", {"w": np.zeros(10**6)}, rounds=2, clients_per_round=1)
    with clients(server.address, federation, {"a": adding(1)}, tls_ca=ca):
        assert (len(list(federation.rounds())), set(federation.model()["w"])) == (2, {2})


class Rotating:
    turn = 0

    def __call__(self, round, reports):
        self.turn += 1
        return {name: fl.Join() for name in reports if name != "abc"[self.turn % 3]}

    def state_dict(self):
        return {"turn": self.turn}

    def load_state_dict(self, state):
        self.turn = state["turn"]


def pulling(target):
    return lambda task: task.submit({"w": (task.model["w"] + np.arange(3) * target) / 2}, target)


WORKS, START = {"a": pulling(1), "b": pulling(5), "c": pulling(9)}, {"w": np.ones(3)}
RESUMED = {"rounds": 6, "clients_per_round": 2, "strategy": fl.FedAdam(lr=0.5)}


@pytest.mark.parametrize("selector", [lambda: fl.Random(3), Rotating], ids=["random", "own"])
@pytest.mark.parametrize("driver", ["survives", "dies too"])
def test_a_killed_coordinator_resumes_and_ends_with_the_same_model(
    hub, serve, tmp_path, selector, driver
):
    expected, address = federate(hub, START, WORKS, **RESUMED, selector=selector()), free_address()

    def start(token):
        return serve("--storage", tmp_path, listen=address, env={"SHARDWELL_TOKEN": token})

    def drive(token):
        return sw.connect(address, token=token).federation(
            "f", START, **RESUMED, selector=selector(), checkpoint=tmp_path / "run"
        )

    server, federation = start("old"), drive("old")
    revoked = federation.enroll("gone")
    with clients(address, federation, WORKS):
        federation.revoke("gone")
        rounds = [next(federation.rounds()) for _ in range(3)]
        server.kill()
        server, going_on = (
            (start("old"), federation) if driver == "survives" else (start("new"), drive("new"))
        )
        token = going_on.enroll("a")
        assert [*rounds, *going_on.rounds()] == expected[0]
        np.testing.assert_allclose(going_on.model()["w"], expected[1]["w"], atol=1e-6)
        with pytest.raises(sw.UnauthorizedError):
            fl.Client(address, "f", token=revoked)
        federation._native = going_on._native
    assert [it.number for it in sw.checkpoints(tmp_path / "run/rounds")] == [6, 7]
    assert not [
        it for it in tmp_path.rglob("*") if it.is_file() and token[32:].encode() in it.read_bytes()
    ]


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP])
def test_with_etcd_another_server_takes_over_in_mid_round(hub, serve, tmp_path, number):
    expected, killed = federate(hub, START, WORKS, **RESUMED), threading.Lock()
    with etcd(tmp_path) as store:
        servers = [
            serve("--etcd", store.url, "--servers", 3, "--replicas", 2, "--storage", tmp_path)
            for _ in range(3)
        ]
        cluster = sw.connect(address := ",".join(it.address for it in servers), timeout=20)
        leader = next(it for it in servers if it.address == cluster.status()["coordinator"])

        def killing(work):
            return lambda task: (
                task.round == 4 and killed.acquire(False) and leader.process.send_signal(number),
                work(task),
            )

        federation = cluster.federation("f", START, **RESUMED, checkpoint=tmp_path / "run")
        with clients(address, federation, {name: killing(it) for name, it in WORKS.items()}):
            assert (list(federation.rounds()), killed.locked()) == (expected[0], True)
            np.testing.assert_allclose(federation.model()["w"], expected[1]["w"], atol=1e-6)


def test_without_a_checkpoint_a_dead_coordinator_is_an_error(in_memory, serve):
    server = serve()
    federation = sw.connect(server.address).federation("f", W, rounds=1, clients_per_round=1)
    client = fl.Client(server.address, "f", token=federation.enroll("a"), timeout=1)
    server.kill()
    for waiting in (federation.rounds(), client.tasks()):
        with pytest.raises(sw.UnavailableError, match=server.address):
            next(waiting)


def test_a_round_that_cannot_be_saved_is_undone(hub, tmp_path):
    with hub.connect() as cluster:
        federation = cluster.federation(
            "f", W, rounds=1, clients_per_round=1, strategy=fl.FedAvgM(), checkpoint=tmp_path
        )
        with clients(hub.address, federation, {"a": adding(1)}):
            shutil.rmtree(tmp_path / "rounds")
            (tmp_path / "rounds").touch()
            with pytest.raises(sw.ShardwellError, match="round 1 was undone"):
                next(federation.rounds())
            (tmp_path / "rounds").unlink()
            assert (
                federation.model()["w"],
                len(list(federation.rounds())),
                federation.model()["w"],
            ) == (0, 1, 1)


def test_the_golden_federation_goes_on(hub, tmp_path):
    """It is round 1 of this, in which "a" added 2."""
    folder = shutil.copytree(ROOT / "tests/golden/federation-1", tmp_path / "run")
    initial, options = (
        {"w": [0.0], "n": 0},
        {"rounds": 2, "clients_per_round": 1, "checkpoint": folder},
    )
    with hub.connect() as cluster, ThreadPoolExecutor() as pool:
        with pytest.raises(sw.InvalidInputError, match='of federation "golden"'):
            cluster.federation("other", initial, **options)
        federation = cluster.federation(
            "golden", initial, **options, strategy=fl.FedAvgM(momentum=0.5)
        )
        client, rounds = (
            fl.Client(hub.address, "golden", token=(folder / "token").read_text()),
            pool.submit(list, federation.rounds()),
        )
        for task in client.tasks():
            assert (task.round, task.model) == (2, {"w": 2, "n": 7})
            task.submit(task.model, 1)
        assert (len(rounds.result()), federation.model()["w"]) == (1, 3)
        federation.close()
        [*_, latest] = sorted(folder.glob("rounds/*/extra"))
        latest.write_bytes(latest.read_bytes()[:-1] + b"x")
        with pytest.raises(sw.CorruptCheckpointError, match="extra"):
            cluster.federation("golden", initial, **options, strategy=fl.FedAvgM())

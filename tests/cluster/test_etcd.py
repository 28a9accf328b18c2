"""Clusters whose state is in a real etcd, so that any process may die."""

import contextlib
import http.server
import itertools
import json
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPConnection

import numpy as np
import pytest
from fleet import IDS, Fleet, count_to_100, load, settled
from network import network
from support import (
    PATIENCE,
    ROOT,
    as_ranks,
    certificates,
    counter,
    etcd,
    fill,
    free_address,
    run,
    script,
    service,
    shardwell,
    stopped,
    wait_for,
)

import shardwell as sw


@pytest.fixture
def fleet(tmp_path):
    with contextlib.ExitStack() as exits:
        yield Fleet(tmp_path, exits)


def etcdctl(url, *arguments, **options):
    done = run(service("etcdctl"), "--endpoints", url, *arguments, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.parametrize("role", ["server", "coordinator"])
def test_one_is_killed_at_the_50th_push(fleet, role):
    with load(fleet.connect):
        count_to_100(fleet.cluster, fleet.with_role(role).kill)
    assert "counter" in fleet.cluster.tables()
    counter(fleet.cluster, "new").push([1], [[1]])
    settled(fleet.cluster, 2)


def test_a_paused_coordinator_is_replaced_and_changes_nothing_afterwards(fleet):
    old = fleet.with_role("coordinator")
    with load(fleet.connect) as (go_on, _), contextlib.ExitStack() as pause:
        table = count_to_100(fleet.cluster, lambda: pause.enter_context(stopped(old.pid)))
        counter(fleet.cluster, "new")
        pause.close()
        assert settled(fleet.cluster, 3)["coordinator"] != old.address
        go_on()
    assert (table.pull(IDS) == -100).all()
    assert "new" in sw.connect(old.address).tables()


def test_a_new_coordinator_is_sent_the_whole_lease(fleet):
    native = fleet.cluster._native
    for name in "ab":
        native.hold(name)
        fleet.cluster._open(name, {"dim": 1}, temporary=True)
    fleet.with_role("coordinator").kill()
    native.hold("c")
    fleet.cluster._open("c", {"dim": 1}, temporary=True)
    assert fleet.cluster.tables() == ["a", "b", "c"]
    native.release("c")
    assert fleet.cluster.tables() == ["a", "b"]


def test_training_goes_on_through_an_outage_of_etcd(fleet):
    def outage():
        fleet.etcd.kill()
        wait_for(lambda: "etcd cannot be reached" in fleet.with_role("server").log.read_text())

    def work(cluster, job):
        for _ in range(5):
            with job.step() as step:
                step.push(counter(cluster), IDS, np.ones((len(IDS), 1)))

    with load(fleet.connect) as (go_on, _), ThreadPoolExecutor() as pool:
        table = count_to_100(fleet.cluster, outage)
        as_ranks(fleet, 2, work)
        creating = pool.submit(counter, fleet.cluster, "new")
        fleet.restart_etcd()
        creating.result()
        fleet.with_role("coordinator").kill()
        go_on()
    assert (table.pull(IDS) == -105).all()


def test_a_rolling_restart_keeps_the_only_copies_and_an_idle_client(tmp_path):
    with contextlib.ExitStack() as exits:
        fleet = Fleet(tmp_path, exits, replicas=1)
        idle = count_to_100(fleet.cluster, lambda: None)
        with load(fleet.connect) as (go_on, _):
            for server in fleet.living():
                server.process.send_signal(signal.SIGTERM)
                assert server.process.wait(PATIENCE) == 0
                fleet.start(listen=server.address)
                go_on()
        assert (idle.pull(IDS) == -100).all()


def test_a_save_outlives_its_coordinator(fleet, single, tmp_path):
    table, folder = counter(fleet.cluster, dim=64), tmp_path / "saved"
    fill(table, 100_000)
    coordinator = fleet.with_role("coordinator")
    with ThreadPoolExecutor() as pool:
        with stopped(fleet.with_role("server").pid):
            saving = pool.submit(fleet.cluster.save, folder)
            wait_for(lambda: any(it.is_file() for it in folder.rglob("*")))
            coordinator.kill()
        assert saving.result().rows == 100_000
    single.restore(folder)
    assert (single.sparse_table(table.name).pull(IDS) == table.pull(IDS)).all()


def train(place, faults):
    """The bits that three sync ranks end with. Each fault runs beside the steps from its own on."""
    pool = ThreadPoolExecutor(1)

    def work(cluster, job):
        rows = cluster.sparse_table("rows", 8, optimizer=sw.Adam(lr=0.01))
        dense = cluster.dense_table("dense", np.ones(100_000, "f"), optimizer=sw.Adagrad(lr=0.1))
        random, running = np.random.default_rng(job.rank), []
        while job.steps < 130:
            if job.rank == 0 and job.steps % 60 == 10 and len(running) < len(faults):
                running.append(pool.submit(faults[len(running)]))
            ids = random.integers(2000, size=300)
            found, weights = rows.pull(ids), dense.pull()
            with job.step() as step:
                step.push(rows, ids, found + weights[:8] * random.random((300, 1), "f"))
                step.push(dense, weights * found.sum())
            assert job.gather("steps", np.array(job.steps)) == dict.fromkeys(range(3), job.steps)
            if job.steps % 60 == 0:
                assert [it.exception() for it in running] == [None] * len(running)
        return job.steps, rows.pull(range(2000)).tobytes(), dense.pull().tobytes()

    with pool:
        return as_ranks(place, 3, work)


@pytest.fixture(scope="module")
def undisturbed():
    with sw.local_cluster() as local:
        return train(local, [])


def test_sync_training_loses_a_server_and_the_coordinator_and_no_bit(fleet, undisturbed):
    def kill_a_server():
        fleet.with_role("server").kill()
        settled(fleet.cluster, 2)

    assert (
        train(fleet, [kill_a_server, lambda: fleet.with_role("coordinator").kill()]) == undisturbed
    )


@pytest.mark.parametrize("replicas", [1, 2])
def test_sync_training_goes_from_2_servers_to_4_to_3_with_the_same_bits(undisturbed, replicas):
    with sw.local_cluster(2, replicas=replicas) as local:
        faults = [lambda: (local.add_server(), local.add_server()), lambda: local.drain_server(0)]
        assert train(local, faults) == undisturbed
        assert len(local.pids) == 3


@pytest.mark.parametrize("victim", [1, 2], ids=["the coordinator", "a server"])
def test_a_partition_between_machines(serve, tmp_path, victim):
    code = """
        import subprocess, sys, time, numpy as np, shardwell as sw
        def connect():
            return sw.connect().sparse_table("t", 1, optimizer=sw.SGD(lr=1), init=sw.Constant(0))
        table, stale, ids = connect(), connect(), np.arange(3000)
        for number in range(1, 101):
            if number in (50, 75):
                subprocess.run([*sys.argv[1:], "down" if number == 50 else "up"], check=True)
            if number == 75:
                assert (stale.pull(ids) == -74).all()
            table.push(ids, np.ones((3000, 1)))
        while [it["slots"] > 300 for it in sw.connect().status()["servers"]] != [True] * 3:
            time.sleep(0.05)
        print(set(table.pull(ids).flat) == {-100})
    """
    with (
        network(4) as net,
        etcd(tmp_path, url=f"http://{net.address(0)}:2379", under=net.on(0)) as store,
    ):
        addresses, env = [f"{net.address(it)}:7470" for it in (1, 2, 3)], {"SHARDWELL_TOKEN": "t"}
        for machine, address in enumerate(addresses, 1):
            flags = ["--etcd", store.url, "--servers", 3, "--replicas", 2]
            serve(
                *flags,
                "--data",
                tmp_path / f"data-{machine}",
                listen=address,
                env=env,
                under=net.on(machine),
            )
        plug = ["ip", "-n", f"{net.name}-hub", "link", "set", f"port{victim}"]
        env["SHARDWELL_ADDRESS"] = ",".join(addresses)
        done = run(*net.on(0), sys.executable, script(tmp_path, code), *plug, env=env)
    assert done.stdout == "True\n", done.stderr


def test_servers_that_all_died_come_back_with_an_error_and_not_with_fresh_rows(
    in_memory, fleet, tmp_path
):
    table = count_to_100(fleet.cluster, lambda: None)
    fleet.cluster.save(tmp_path / "saved")
    for server in fleet.living():
        server.process.send_signal(signal.SIGSTOP)
    for server in fleet.living():
        server.kill()
    for server in fleet.servers[:2]:
        fleet.start(listen=server.address)
    with pytest.raises(sw.UnavailableError, match=r"only copy of .* cluster\.restore"):
        table.pull(IDS)
    wait_for(
        lambda: (
            sum(
                "only copy of 34" in (it["error"] or "") for it in fleet.cluster.status()["servers"]
            )
            == 3
        )
    )
    fleet.cluster.restore(tmp_path / "saved")
    assert (table.pull(IDS) == -100).all()


def keys(url, prefix="/"):
    return etcdctl(url, "get", "--prefix", "--keys-only", prefix).split()


def stored_bytes(url):
    """With all that has not been compacted."""
    return json.loads(etcdctl(url, "endpoint", "status", "-w", "json"))[0]["Status"]["dbSize"]


def test_stop_ends_the_servers_and_frees_the_keys(in_memory, fleet):
    etcdctl(fleet.etcd.url, "put", "/shardwell/state/another", "kept")
    assert keys(fleet.etcd.url)[:2] == ["/shardwell/coordinator", "/shardwell/state"]
    servers = fleet.living()
    assert shardwell("stop", env=fleet.env).returncode == 0
    assert [it.process.wait(PATIENCE) for it in servers] == [0] * 3
    # A server may have stood for election as it stopped, and that key ends with its lease.
    wait_for(lambda: keys(fleet.etcd.url) == ["/shardwell/state/another"])


def put_golden(url, version):
    golden = ROOT / f"tests/golden/etcd-state-{version}"
    files = {"state": golden} if version == 1 else {it.name: it for it in golden.iterdir()}
    for key, file in files.items():
        etcdctl(url, "put", f"/old/{key}", input=file.read_bytes(), text=False)


@pytest.mark.parametrize(
    ("version", "second"), [(1, ("graph", None, None, None)), (2, ("later", 1, None, "SGD"))]
)
def test_a_stored_state_opens_and_is_kept_in_the_newest_format(serve, tmp_path, version, second):
    with etcd(tmp_path) as store:
        put_golden(store.url, version)
        for _ in range(2):
            server = serve("--etcd", f"{store.url}/old")
            status = json.loads(shardwell("status", "--json", "--address", server.address).stdout)
            server.kill()
            found = [
                (it["name"], it["dim"], it["shape"], it["optimizer"]) for it in status["tables"]
            ]
            assert found == [
                ("dense", None, [300, 1000], "Adagrad"),
                second,
                ("rows", 5, None, "Adam"),
            ]
            assert status["replicas"] == 2
            assert etcdctl(store.url, "get", "--print-value-only", "/old/state", text=False)[0] == 2


def test_a_foreign_or_damaged_state_is_named_and_left_alone(tmp_path):
    with etcd(tmp_path) as store:
        etcdctl(store.url, "put", "/new/state", "\x03")
        put_golden(store.url, 2)
        etcdctl(store.url, "del", keys(store.url, "/old/state.")[-1])
        for prefix, named in [("/new", "newer release"), ("/old", "keys are missing")]:
            before = keys(store.url, f"{prefix}/state")
            done = shardwell("serve", "--listen", "127.0.0.1:0", "--etcd", store.url + prefix)
            assert (done.returncode, named in done.stderr) == (1, True), done.stderr
            assert keys(store.url, f"{prefix}/state") == before


def test_the_most_tables_fit_a_default_etcd_and_outlive_their_coordinator(tmp_path):
    # With such names, writing the whole state takes several requests.
    names = [f"{it:0255}" for it in range(4096)]
    with contextlib.ExitStack() as exits:
        fleet = Fleet(tmp_path, exits, servers=2)
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(lambda name: counter(fleet.cluster, name), names))
        assert stored_bytes(fleet.etcd.url) < 4096 * 4096
        assert len(keys(fleet.etcd.url)) < 1200
        fleet.with_role("coordinator").kill()
        assert fleet.cluster.tables() == names


def test_a_write_whose_answer_is_lost_leaves_the_state_whole(serve, tmp_path):
    class Lossy(http.server.BaseHTTPRequestHandler):
        """Passes requests on to etcd, and answers every third transaction with an error."""

        transactions = itertools.count(1)

        def do_POST(self):
            with contextlib.closing(HTTPConnection(store.url.removeprefix("http://"))) as onward:
                onward.request(
                    "POST", self.path, self.rfile.read(int(self.headers["Content-Length"]))
                )
                answer = onward.getresponse()
                body = answer.read()
            is_lost = self.path.endswith("txn") and next(self.transactions) % 3 == 0
            self.send_response_only(502 if is_lost else answer.status)
            self.end_headers()
            self.wfile.write(b"" if is_lost else body)

    with etcd(tmp_path) as store, http.server.ThreadingHTTPServer(("127.0.0.1", 0), Lossy) as proxy:
        threading.Thread(target=proxy.serve_forever, daemon=True).start()
        first = serve("--etcd", f"http://127.0.0.1:{proxy.server_port}")
        with sw.connect(first.address) as cluster:
            for name in "abcdef":
                counter(cluster, name)
            cluster.drop("c")
        first.kill()
        proxy.shutdown()
        assert sw.connect(serve("--etcd", store.url).address).tables() == list("abdef")


def test_a_full_etcd_is_named_and_changes_go_on_once_it_has_room(serve, tmp_path):
    with etcd(tmp_path, "--quota-backend-bytes", 2 << 20) as store:
        cluster = sw.connect(serve("--etcd", store.url).address)
        table = counter(cluster)
        put = [service("etcdctl"), "--endpoints", store.url, "put", "/filler"]
        wait_for(lambda: run(*put, input="x" * 500_000).returncode != 0)
        with pytest.raises(
            sw.OutcomeUnknownError, match=r"etcd is full.* space exceeded.* compact"
        ):
            counter(cluster, "new")
        table.push([1], [[1]])
        deleted = json.loads(etcdctl(store.url, "del", "/filler", "-w", "json"))
        etcdctl(store.url, "compact", "--physical", deleted["header"]["revision"])
        etcdctl(store.url, "defrag")
        etcdctl(store.url, "alarm", "disarm")
        counter(cluster, "new")
        assert (cluster.tables(), table.pull([1]).item()) == (["counter", "new"], -1)


def test_certificates_and_a_password(serve, tmp_path):
    ca, cert, key = certificates(tmp_path)
    flags = ["--cert-file", cert, "--key-file", key, "--trusted-ca-file", ca, "--client-cert-auth"]
    with etcd(tmp_path, *flags, url=f"https://{free_address()}") as store:
        users = ["user add root:secret", "user grant-role root root", "user add guest:secret"]
        for words in (*users, "auth enable"):
            etcdctl(store.url, "--cacert", ca, "--cert", cert, "--key", key, *words.split())
        trust, identity = ["--etcd-ca", ca], ["--etcd-cert", cert, "--etcd-key", key]
        command = ["--listen", "127.0.0.1:0", "--etcd", store.url, "--etcd-user", "root"]
        for more, password, named in [
            (trust + identity, "wrong", "authentication failed"),
            (identity, "secret", "ertificate"),
            (trust, "secret", "ertificate"),
        ]:
            done = shardwell("serve", *command, *more, env={"SHARDWELL_ETCD_PASSWORD": password})
            assert (done.returncode, named in done.stderr) == (1, True), done.stderr
            assert password not in done.stderr
        env = {"SHARDWELL_ETCD_PASSWORD": "secret"}
        done = shardwell("serve", *command[:-1], "guest", *trust, *identity, env=env)
        assert (done.returncode, "write all under /shardwell/" in done.stderr) == (1, True)
        server = serve(*command, *trust, *identity, env=env)
        count_to_100(sw.connect(server.address), lambda: None)

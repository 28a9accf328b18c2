"""Clusters whose state is in a real etcd, so that any process may die."""

import contextlib
import signal
import sys
from concurrent.futures import ThreadPoolExecutor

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
            serve(*flags, listen=address, env=env, under=net.on(machine))
        plug = ["ip", "-n", f"{net.name}-hub", "link", "set", f"port{victim}"]
        env["SHARDWELL_ADDRESS"] = ",".join(addresses)
        done = run(*net.on(0), sys.executable, script(tmp_path, code), *plug, env=env)
    assert done.stdout == "True\n", done.stderr


def test_servers_that_all_died_come_back_with_an_error_and_not_with_fresh_rows(fleet, tmp_path):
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


def test_stop_ends_the_servers_and_frees_the_keys(fleet):
    assert etcdctl(fleet.etcd.url, "get", "--prefix", "--keys-only", "/").split() == [
        "/shardwell/coordinator",
        "/shardwell/state",
    ]
    servers = fleet.living()
    assert shardwell("stop", env=fleet.env).returncode == 0
    assert [it.process.wait(PATIENCE) for it in servers] == [0] * 3
    assert etcdctl(fleet.etcd.url, "get", "--prefix", "--keys-only", "/") == ""


def test_a_stored_state_opens_and_a_foreign_one_is_left_alone(serve, tmp_path):
    with etcd(tmp_path) as store:
        state = (ROOT / "tests/golden/etcd-state-1").read_bytes()
        etcdctl(store.url, "put", "/old/state", input=state, text=False)
        with sw.connect(serve("--etcd", f"{store.url}/old").address) as cluster:
            status = cluster.status()
        tables = [(it["name"], it["dim"], it["shape"], it["optimizer"]) for it in status["tables"]]
        assert tables == [
            ("dense", None, [300, 1000], "Adagrad"),
            ("graph", None, None, None),
            ("rows", 5, None, "Adam"),
        ]
        assert status["replicas"] == 2

        etcdctl(store.url, "put", "/new/state", "\x02")
        done = shardwell("serve", "--listen", "127.0.0.1:0", "--etcd", f"{store.url}/new")
        assert (done.returncode, "newer release" in done.stderr) == (1, True)


def test_certificates_and_a_password(serve, tmp_path):
    ca, cert, key = certificates(tmp_path)
    flags = ["--cert-file", cert, "--key-file", key, "--trusted-ca-file", ca, "--client-cert-auth"]
    with etcd(tmp_path, *flags, url=f"https://{free_address()}") as store:
        for words in ("user add root:secret", "user grant-role root root", "auth enable"):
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
        server = serve(*command, *trust, *identity, env={"SHARDWELL_ETCD_PASSWORD": "secret"})
        count_to_100(sw.connect(server.address), lambda: None)

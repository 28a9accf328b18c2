"""`shardwell serve`, `status` and `stop`."""

import json
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import PATIENCE, SHARDWELL, background, counter, free_address, shardwell

import shardwell as sw


def test_a_cluster_forms_reports_and_stops(serve):
    first = serve(env={"SHARDWELL_SERVERS": "2"})
    with pytest.raises(sw.UnavailableError, match="1 of its 2 servers"):
        sw.connect(first.address, timeout=0.3)
    assert "not ready: 1 of 2" in shardwell("status", "--address", first.address).stdout

    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(sw.connect, first.address)
        second = serve("--join", first.address)
        cluster = waiting.result()
    counter(cluster, "clicks", dim=4).push(range(10), [[1] * 4] * 10)
    env = {"SHARDWELL_ADDRESS": second.address}
    printed, fetched = json.loads(shardwell("status", "--json", env=env).stdout), cluster.status()
    for server in printed["servers"] + fetched["servers"]:
        # The log and the disk's free room change between any two looks.
        assert 0 < server["disk"].pop("bytes") <= server["disk"].pop("max_bytes")
    assert printed == fetched
    lines = [line.split() for line in shardwell("status", env=env).stdout.splitlines()]
    assert ["1", second.address, str(second.pid), "up", "server", "512"] in [
        line[:6] for line in lines
    ]
    assert ["clicks", "4", "SGD", "10"] in [line[:4] for line in lines]

    assert shardwell("stop", env=env).returncode == 0
    assert [it.process.wait(PATIENCE) for it in (first, second)] == [0, 0]


def test_a_server_may_start_before_its_coordinator(serve):
    address = free_address()
    command = [SHARDWELL, "serve", "--listen", "127.0.0.1:0", "--join", address]
    with background(*command, stderr=subprocess.PIPE) as early:
        assert "waiting for it" in early.stderr.readline()
        serve("--servers", 2, listen=address)
        assert early.stdout.readline().startswith("listening on 127.0.0.1:")


def test_stopping_names_a_server_that_was_not_reached(serve):
    first = serve("--servers", 2)
    second = serve("--join", first.address)
    counter(sw.connect(first.address))
    second.kill()
    stop = shardwell("stop", "--address", first.address)
    assert (stop.returncode, second.address in stop.stderr) == (1, True)
    assert first.process.wait(PATIENCE) == 0


def test_a_taken_port_is_named(serve):
    address = serve().address
    done = shardwell("serve", "--listen", address)
    assert (done.returncode, done.stdout) == (1, "")
    assert f"cannot listen on {address}: Address already in use" in done.stderr


def test_the_token_guards_joining_and_stopping(serve):
    server = serve("--servers", 2, env={"SHARDWELL_TOKEN": "right"})
    join = ["serve", "--listen", "127.0.0.1:0", "--join"]
    for command in (join, ["stop", "--address"], ["status", "--address"]):
        done = shardwell(*command, server.address, env={"SHARDWELL_TOKEN": "wrong"})
        assert (done.returncode, "token is wrong" in done.stderr) == (1, True)
    assert server.process.poll() is None


def test_beyond_loopback_a_token_is_needed(serve):
    done = shardwell("serve", "--listen", "0.0.0.0:0")
    assert (done.returncode, "SHARDWELL_TOKEN" in done.stderr) == (2, True)
    server = serve("--advertise", "localhost", listen="0.0.0.0:0", env={"SHARDWELL_TOKEN": "t0k"})
    port = server.address.removeprefix("0.0.0.0:")
    with sw.connect(f"127.0.0.1:{port}", token="t0k") as cluster:
        assert cluster.status()["servers"][0]["address"] == f"localhost:{port}"


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_ends_a_server_cleanly(serve, number):
    server = serve()
    server.process.send_signal(number)
    assert server.process.wait(PATIENCE) == 0


@pytest.mark.parametrize(
    ("arguments", "status", "named"),
    [
        ([], 2, "Usage"),
        (["serve", "--listen", "nowhere"], 2, "HOST:PORT"),
        (["serve", "--servers", "0"], 2, "--servers"),
        (["serve", "--servers", "2", "--join", "127.0.0.1:1"], 2, "--join"),
        (["serve", "--replicas", "4"], 2, "--replicas"),
        (["serve", "--servers", "2", "--replicas", "3"], 2, "3 replicas need as many servers"),
        (["serve", "--etcd", "localhost:2379"], 2, "http://HOST:PORT"),
        (["serve", "--etcd", "http://a:1", "--etcd-user", "u"], 2, "SHARDWELL_ETCD_PASSWORD"),
        (["serve", "--etcd-ca", "ca.pem"], 2, "--etcd"),
        (["status", "--address", "nowhere"], 2, "HOST:PORT"),
        (["status", "--address", free_address()], 1, "refused"),
        (["drain", "0", "--address", free_address()], 1, "refused"),
        (["run"], 2, "nothing to run"),
        (["run", "--workers", "0", "true"], 2, "--workers"),
        (["run", "absent.py"], 2, "absent.py"),
        (["run", "absent-program"], 1, "absent-program"),
    ],
)
def test_a_bad_call_says_why(arguments, status, named):
    done = shardwell(*arguments)
    assert (done.returncode, done.stdout) == (status, "")
    assert named in done.stderr
    assert "waiting" not in done.stderr

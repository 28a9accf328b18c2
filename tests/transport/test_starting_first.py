"""Workers that start before their servers, as under Kubernetes and torchrun."""

import signal
import socket
import subprocess
import sys

import pytest
from support import PATIENCE, SHARDWELL, background, free_address, run

import shardwell as sw

PIPES = {"stderr": subprocess.PIPE}


def worker(address):
    code = f"import shardwell as sw; print(sw.connect('{address}', timeout=3600).tables())"
    return sys.executable, "-c", code


def test_connect_waits_for_a_server_and_for_the_token_that_it_makes(serve, tmp_path):
    address, env = free_address(), {"XDG_STATE_HOME": str(tmp_path)}
    with background(*worker(address), env=env, **PIPES) as early:
        notice = early.stderr.readline()
        assert all(it in notice for it in (address, "refused", "waiting", "3600s")), notice
        serve(listen=address, env=env)
        assert (early.stdout.read(), early.wait(PATIENCE)) == ("[]\n", 0)


def test_connect_waits_for_a_name(tmp_path):
    (hosts := tmp_path / "hosts").touch()
    setup = 'ip link set lo up && mount --bind "$0" /etc/hosts && exec "$@"'
    alone = ["unshare", "--map-root-user", "--mount", "--net", "sh", "-c", setup, hosts]
    if run(*alone, "true").returncode != 0:
        pytest.skip("cannot make a network namespace")
    # The namespace has no way out, so no name server is asked.
    with background(*alone, *worker("servers:7470"), **PIPES) as early:
        assert "servers:7470 is unavailable: cannot connect" in early.stderr.readline()
        hosts.write_text("127.0.0.1 servers\n")
        beside = ["nsenter", f"--target={early.pid}", "--user", "--net", "--preserve-credentials"]
        with background(*beside, SHARDWELL, "serve"):
            assert (early.stdout.read(), early.wait(PATIENCE)) == ("[]\n", 0)


def test_connect_outlives_a_first_server_that_starts_again(serve):
    first = serve("--servers", 2)
    with background(*worker(first.address), **PIPES) as early:
        assert "1 of its 2 servers have joined; waiting" in early.stderr.readline()
        first.kill()
        serve("--servers", 2, listen=first.address)
        serve("--join", first.address)
        assert (early.stdout.read(), early.wait(PATIENCE)) == ("[]\n", 0)


def test_ctrl_c_ends_the_wait():
    with background(*worker(free_address()), **PIPES) as early:
        assert "waiting" in early.stderr.readline()
        early.send_signal(signal.SIGINT)
        assert "KeyboardInterrupt" in early.communicate(timeout=PATIENCE)[1]


def test_a_silent_address_is_named_too(caplog):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        address = f"127.0.0.1:{silent.getsockname()[1]}"
        with pytest.raises(sw.UnavailableError, match="no answer"):
            sw.connect(address, timeout=3)
    assert [f"{address} is unavailable: it has not answered" in it for it in caplog.messages] == [
        True
    ]

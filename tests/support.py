"""Processes and waiting, for the tests."""

import contextlib
import os
import shutil
import signal
import socket
import subprocess
import sys
import textwrap
import time
import urllib.error
import urllib.request
import uuid
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import psutil
import pytest

import shardwell as sw

ROOT = Path(__file__).resolve().parent.parent
SHARDWELL = str(Path(sys.executable).with_name("shardwell"))
PATIENCE = 60


def wait_for(condition, pause=0.01):
    deadline = time.monotonic() + PATIENCE
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(pause)
    return result


def status_of(pid):
    try:
        return psutil.Process(pid).status()
    except psutil.NoSuchProcess:
        return psutil.STATUS_DEAD


def is_gone(pid):
    return status_of(pid) in (psutil.STATUS_DEAD, psutil.STATUS_ZOMBIE)


def kill(pid):
    os.kill(pid, signal.SIGKILL)
    # A process shows as a zombie while its other threads still hold its sockets.
    wait_for(lambda: is_gone(pid) and len(list(Path(f"/proc/{pid}/task").glob("*"))) <= 1)


@contextlib.contextmanager
def stopped(pid):
    os.kill(pid, signal.SIGSTOP)
    try:
        threads = psutil.Process(pid).threads()
        wait_for(lambda: all(status_of(it.id) in ("stopped", "dead") for it in threads))
        yield
    finally:
        os.kill(pid, signal.SIGCONT)


def free_address():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return f"127.0.0.1:{listener.getsockname()[1]}"


def dial(address):
    host, port = address.rsplit(":", 1)
    return socket.create_connection((host, int(port)), timeout=PATIENCE)


def counter(cluster, name="counter", dim=1):
    """A table in which each push of 1 takes exactly 1 from its row."""
    return cluster.sparse_table(name, dim, optimizer=sw.SGD(lr=1), init=sw.Constant(0))


def contents(table):
    """Each id's row, as bits."""
    return {
        int(id): row.tobytes() for batch in table.items() for id, row in zip(*batch, strict=True)
    }


def edges_of(graph, edge_type=("node", "to", "node"), direction="out"):
    """Every edge as (source, target, weight), sorted."""
    nodes = graph.nodes(node_type=edge_type[0 if direction == "out" else 2])
    found = graph.sample_neighbors(nodes, -1, edge_type=edge_type, direction=direction)
    ends = nodes.repeat(np.diff(found.offsets)).tolist(), found.ids.tolist()
    return sorted(
        zip(*ends[:: 1 if direction == "out" else -1], found.weights.tolist(), strict=True)
    )


def fill(table, count, start=0):
    ids = np.arange(start, start + count)
    table.push(ids, np.random.default_rng(start).standard_normal((count, table.dim), np.float32))


def usage(cluster, table):
    return next(it for it in cluster.status()["tables"] if it["name"] == table.name)


def as_ranks(local, size, work, **options):
    """Runs `work(cluster, job)` for each rank, on a thread and a connection of its own."""
    name = uuid.uuid4().hex

    def rank(number):
        with (
            local.connect() as cluster,
            cluster.job(name, rank=number, size=size, **options) as job,
        ):
            return work(cluster, job)

    with ThreadPoolExecutor(size) as pool:
        return list(pool.map(rank, range(size)))


@contextlib.contextmanager
def worker(local, path, rank, size, *arguments, **env):
    """A process that runs a script as one rank, with pipes to and from it."""
    env = {**local.env, "RANK": str(rank), "WORLD_SIZE": str(size), "PYTHONUNBUFFERED": "1", **env}
    with background(sys.executable, path, *arguments, env=env, stdin=subprocess.PIPE) as process:
        yield process


def service(name):
    """The path of a program that `.ci/run` installs."""
    path = shutil.which(name, path=f"{ROOT}/.venvs/services/bin:{os.environ['PATH']}:/usr/sbin")
    return path or pytest.skip(f"{name} is not installed; `make services` does that")


@contextlib.contextmanager
def etcd(folder, *flags, url=None, under=()):
    """A running etcd, with its `url`. One that is started again in `folder` has the same data."""
    url, peer = url or f"http://{free_address()}", f"http://{free_address()}"
    command = [*under, service("etcd"), "--data-dir", folder / "etcd", "--listen-peer-urls", peer]
    command += ["--listen-client-urls", url, "--advertise-client-urls", url, *flags]
    log = folder / f"etcd-{uuid.uuid4().hex}.log"
    with log.open("w") as errors, background(*command, stderr=errors) as process:
        wait_for(lambda: "ready to serve client requests" in log.read_text())
        process.url = url
        yield process


def certificates(folder, names="IP:127.0.0.1"):
    """The paths of a new authority's certificate, one that it signed, and the latter's key."""
    ca, ca_key, cert, key = (folder / f"{it}.pem" for it in ("ca", "ca-key", "cert", "key"))
    new = [service("openssl"), "req", "-x509", "-nodes", "-newkey", "ec"]
    new += ["-pkeyopt", "ec_paramgen_curve:P-256"]
    assert run(*new, "-subj", "/CN=ca", "-keyout", ca_key, "-out", ca).returncode == 0
    new += ["-addext", "basicConstraints=CA:FALSE", "-addext", f"subjectAltName={names}"]
    # With a common name, etcd's gateway would refuse it.
    new += ["-subj", "/O=shardwell", "-CA", ca, "-CAkey", ca_key]
    assert run(*new, "-keyout", key, "-out", cert).returncode == 0
    return ca, cert, key


def fetch(url, context=None, method="GET", **headers):
    """The status and the text."""
    handlers = urllib.request.ProxyHandler({}), urllib.request.HTTPSHandler(context=context)
    request = urllib.request.Request(url, headers=headers, method=method)
    try:
        response = urllib.request.build_opener(*handlers).open(request, timeout=PATIENCE)
    except urllib.error.HTTPError as error:
        response = error
    with response:
        return response.status, response.read().decode()


def shared(path):
    found = ROOT.parent / "shared" / path
    return found if found.exists() else pytest.skip(f"../shared/{path} is absent")


def own_disk(folder, size):
    """What to put before a command so that it alone sees a small, empty disk at `folder`."""
    mount = f'mount -t tmpfs -o size={size} tmpfs "$0" && exec "$@"'
    prefix = ["unshare", "--map-root-user", "--mount", "sh", "-c", mount, str(folder)]
    return prefix if run(*prefix, "true").returncode == 0 else pytest.skip("cannot mount a tmpfs")


def run(*command, env=None, **options):
    options = {"capture_output": True, "text": True, "timeout": 2 * PATIENCE, **options}
    return subprocess.run(list(map(str, command)), env={**os.environ, **(env or {})}, **options)


def shardwell(*arguments, **options):
    return run(SHARDWELL, *arguments, **options)


def script(folder, code):
    path = folder / "script.py"
    path.write_text(textwrap.dedent(code))
    return path


@contextlib.contextmanager
def background(*command, env=None, **options):
    options = {"stdout": subprocess.PIPE, "text": True, **options}
    env = {**os.environ, **(env or {})}
    with subprocess.Popen(list(map(str, command)), env=env, **options) as process:
        try:
            yield process
        finally:
            process.kill()


class Standing:
    """A `shardwell serve` process that is listening."""

    def __init__(self, log, *arguments, listen="127.0.0.1:0", env=None, under=()):
        self.log = log
        with log.open("w") as errors:
            self.process = subprocess.Popen(
                [*under, SHARDWELL, "serve", *map(str, arguments)],
                env={**os.environ, "SHARDWELL_LISTEN": listen, **(env or {})},
                stdout=subprocess.PIPE,
                stderr=errors,
                text=True,
            )
        line = self.process.stdout.readline()
        assert line.startswith("listening on "), log.read_text()
        self.address, self.pid = line.split()[-1], self.process.pid
        if "--http" in arguments:
            self.page = self.process.stdout.readline().split()[-1]

    def kill(self):
        self.process.kill()
        self.process.wait()
        self.process.stdout.close()

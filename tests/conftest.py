import os
import tempfile
import uuid

import pytest
from durable import Node
from support import Standing

import shardwell as sw

# Nothing from outside may point a test at another cluster, or make it look like one of many ranks.
for name in list(os.environ):
    if name.startswith(("SHARDWELL_", "SLURM_", "OMPI_", "PMI", "PADDLE_", "AWS_")) or name in (
        "RANK",
        "TRAINING_ROLE",
        "WORLD_SIZE",
    ):
        del os.environ[name]
os.environ["AWS_CONFIG_FILE"] = os.environ["AWS_SHARED_CREDENTIALS_FILE"] = os.devnull
os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
# Gloo would otherwise listen on the address of the machine's name.
os.environ["GLOO_SOCKET_IFNAME"] = "lo"
# Servers keep their default token there, and nothing may touch the real home folder.
STATE = tempfile.TemporaryDirectory(prefix="shardwell-state-", ignore_cleanup_errors=True)
os.environ["XDG_STATE_HOME"] = STATE.name

# `make test-cold`: every local cluster has a data folder, and keeps no row in memory for long.
if os.environ.get("TEST_COLD"):
    os.environ["SHARDWELL_SPILL_ALL"] = "1"
    in_memory_cluster = sw.local_cluster

    def cold_cluster(*arguments, data=None, **options):
        data = data or tempfile.mkdtemp(dir=STATE.name)
        return in_memory_cluster(*arguments, data=data, **options)

    @pytest.fixture(autouse=True)
    def _in_memory_if_marked(request, monkeypatch):
        if request.node.get_closest_marker("in_memory"):
            monkeypatch.setattr(sw, "local_cluster", in_memory_cluster)

    sw.local_cluster = cold_cluster


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    report = yield
    if report.skipped and os.environ.get("CI"):
        report.outcome, report.longrepr = "failed", f"a skip fails in CI: {report.longrepr}"
    return report


@pytest.fixture(scope="session", params=[(1, 1), (3, 2)], ids=["1 server", "3 replicated servers"])
def local(request):
    servers, replicas = request.param
    with sw.local_cluster(servers, replicas=replicas) as local:
        yield local


@pytest.fixture
def cluster(local):
    with local.connect() as cluster:
        yield cluster
    with local.connect() as cleaner:
        for name in cleaner.tables():
            cleaner.drop(name)


@pytest.fixture
def make(cluster):
    """Makes tables whose rows start at 1, under Adagrad with a rate of 0.1."""

    def make(dim=1, **settings):
        defaults = {"optimizer": sw.Adagrad(lr=0.1), "init": sw.Constant(1)}
        return cluster.sparse_table(uuid.uuid4().hex, dim, **{**defaults, **settings})

    return make


@pytest.fixture
def graph(cluster):
    return cluster.graph("g", in_edges=True)


@pytest.fixture
def single():
    """A cluster of one server, for what depends on the order of all of a table's rows."""
    with sw.local_cluster() as local, local.connect() as cluster:
        yield cluster


@pytest.fixture(scope="session")
def hub():
    """For federations, which need only a coordinator."""
    with sw.local_cluster() as local:
        yield local


@pytest.fixture
def in_memory(monkeypatch):
    """Has `shardwell serve` keep nothing on disk. It must come before a fixture that starts one."""
    monkeypatch.setenv("SHARDWELL_IN_MEMORY", "1")


@pytest.fixture
def serve(tmp_path):
    """Starts `shardwell serve` processes, and ends them after the test."""
    started = []

    def serve(*arguments, **options):
        started.append(Standing(tmp_path / f"server-{len(started)}.log", *arguments, **options))
        return started[-1]

    yield serve
    for server in started:
        server.kill()


@pytest.fixture
def node(tmp_path):
    """Makes servers with data folders, and ends them after the test."""
    made = []

    def node(*flags, **options):
        made.append(Node(tmp_path / f"data-{len(made)}", "--storage", tmp_path, *flags, **options))
        return made[-1].start()

    yield node
    for life in (life for it in made for life in it.lives):
        life.kill()


@pytest.fixture
def nodes(node):
    """Makes a cluster whose first server coordinates."""

    def nodes(servers, replicas=1):
        first = node("--servers", servers, "--replicas", replicas)
        return [first, *(node("--join", first.address) for _ in range(servers - 1))]

    return nodes

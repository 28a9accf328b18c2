"""A run with restarts either keeps every rank's work or fails."""

import contextlib
import json
import sys

import pytest
from support import counter, run, script, shardwell, wait_for, worker

import shardwell as sw

MODES = ["'sync'", "'async'", "sw.Bounded(2)", "sw.Geo(2)"]


@pytest.fixture(scope="module")
def local():
    with sw.local_cluster(1) as local:
        yield local


@pytest.mark.parametrize(
    ("ending", "state"),
    [
        ("sys.exit('no data')", "lost"),
        ("sys.exit(1)", "lost"),
        ("raise SystemExit(3)", "lost"),
        ("exit(2)", "lost"),
        ("with job: sys.exit(1)", "lost"),
        ("raise SystemExit(0)", "finished"),
        ("with contextlib.suppress(SystemExit): sys.exit(1)", "finished"),
    ],
)
def test_the_exit_status_decides_whether_a_rank_has_finished(
    local, cluster, tmp_path, ending, state
):
    code = f"""
        import contextlib, sys, shardwell as sw
        job = sw.connect().job(sys.argv[1])
        {ending}
    """
    with (
        cluster.job(tmp_path.name, rank=0, size=2) as job,
        worker(local, script(tmp_path, code), 1, 2, tmp_path.name) as other,
    ):
        assert (other.wait() == 0) == (state == "finished")
        assert job.workers()[1] == state


@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_so_does_that_of_a_child_of_multiprocessing(local, cluster, tmp_path, method):
    code = """
        import multiprocessing, sys, shardwell as sw

        def work(rank):
            sw.connect().job(sys.argv[1], rank=rank, size=2, on_lost="continue")
            sys.exit(rank)

        if __name__ == "__main__":
            for rank in (0, 1):
                child = multiprocessing.get_context(sys.argv[1]).Process(target=work, args=(rank,))
                child.start()
                child.join()
    """
    run(sys.executable, script(tmp_path, code), method, env=local.env)
    [job] = [it for it in cluster.status()["jobs"] if it["name"] == method]
    assert [it["state"] for it in job["workers"]] == ["finished", "lost"]


# Rank 1 fails once, and when the job goes on without it, comes back after the other has saved.
FAILS_ONCE = """
    import os, sys, time, shardwell as sw
    url, mode, on_lost = sys.argv[1], eval(sys.argv[2]), sys.argv[3]
    is_first = os.environ["SHARDWELL_RESTART_COUNT"] == "0"
    while on_lost == "continue" and not is_first and not os.path.exists(url + ".saved"):
        time.sleep(0.01)
    cluster = sw.connect()
    table = cluster.sparse_table("t", 1, optimizer=sw.SGD(lr=1), init=sw.Constant(0))
    job = cluster.job(mode=mode, on_lost=on_lost)
    job.barrier()
    for number in range(10):
        if (job.rank, number, is_first) == (1, 3, True):
            sys.exit("cannot read my data")
        with job.step() as step:
            step.push(table, [job.rank], [[1]])
    job.finish()
    job.save(url)
    open(url + ".saved", "w")
    print(table.pull([job.rank]).item())
"""


@pytest.mark.parametrize("on_lost", ["raise", "continue"])
@pytest.mark.parametrize("mode", MODES)
def test_the_last_checkpoint_holds_a_restarted_ranks_work(cluster, tmp_path, mode, on_lost):
    command = (script(tmp_path, FAILS_ONCE), tmp_path / "saves", mode, on_lost)
    done = shardwell("run", "--workers", 2, "--restarts", 1, *command)
    assert done.returncode == 0, done.stderr
    cluster.restore(tmp_path / "saves")
    trained = dict(line.split() for line in done.stdout.splitlines())
    saved = cluster.sparse_table("t").pull([0, 1]).ravel()
    assert trained == {f"[{rank}]": str(row) for rank, row in enumerate(saved)}


# Does what its standard input says.
PUPPET = """
    import json, sys, shardwell as sw
    cluster = sw.connect()
    table = cluster.sparse_table("counter")
    job = cluster.job(**json.loads(sys.argv[1]))

    def step():
        with job.step() as step:
            step.push(table, [job.rank], [[1]])

    for line in sys.stdin:
        try:
            print(eval(line))
        except sw.ShardwellError as error:
            print(type(error).__name__, error)
"""


class Ranks:
    """The processes of one job of two async ranks, which a test starts and restarts by hand."""

    def __init__(self, local, folder, stack, **options):
        self.local, self.stack, self.path = local, stack, script(folder, PUPPET)
        self.options = json.dumps({"name": folder.name, "mode": "async", **options})
        self.save = f"job.save('{folder}/saves').number"
        self.restore = f"job.restore('{folder}/saves', missing_ok=True) and job.steps"
        self.processes = {}
        self.start(0), self.start(1)

    def start(self, rank, restarts=0):
        started = worker(
            self.local, self.path, rank, 2, self.options, SHARDWELL_RESTART_COUNT=str(restarts)
        )
        self.processes[rank] = self.stack.enter_context(started)
        assert self.ask(rank, "job.rank") == str(rank)

    def restart(self, rank):
        self.tell(rank, "sys.exit(1)")
        self.processes[rank].wait()
        self.start(rank, restarts=1)

    def tell(self, rank, line):
        print(line, file=self.processes[rank].stdin, flush=True)

    def hear(self, rank):
        return self.processes[rank].stdout.readline().strip()

    def ask(self, rank, line):
        self.tell(rank, line)
        return self.hear(rank)

    def ask_both(self, line):
        self.tell(0, line), self.tell(1, line)
        return [self.hear(0), self.hear(1)]


@pytest.fixture
def ranks(local, cluster, tmp_path):
    counter(cluster)
    with contextlib.ExitStack() as stack:
        yield lambda **options: Ranks(local, tmp_path, stack, **options)


def rows(cluster):
    return counter(cluster).pull([0, 1]).ravel().tolist()


def test_a_restart_that_goes_on_does_not_undo_a_finished_ranks_work(cluster, ranks):
    ranks = ranks(on_lost="continue")
    ranks.ask_both(ranks.save)
    ranks.ask(0, "step(), job.finish()")
    ranks.restart(1)
    assert (ranks.ask(1, ranks.restore), rows(cluster)) == ("None", [-1, 0])


def test_a_restore_waits_for_a_finished_rank_whose_work_it_undoes(cluster, ranks):
    ranks = ranks()
    ranks.ask_both(f"step(), {ranks.save}")
    ranks.ask(0, "step(), job.finish()")
    ranks.restart(1)
    ranks.tell(1, ranks.restore)
    name = json.loads(ranks.options)["name"]

    def has_waited():
        [job] = [it for it in cluster.status()["jobs"] if it["name"] == name]
        return job["workers"][1]["waited_seconds"] > 0.5

    wait_for(has_waited)
    assert ranks.ask(0, ranks.save).startswith("WorkerLostError")
    ranks.restart(0)
    assert (ranks.ask(0, ranks.restore), ranks.hear(1), rows(cluster)) == ("1", "1", [-1, -1])


def test_it_raises_if_that_rank_does_not_come_back(cluster, ranks):
    ranks = ranks(stall_timeout=5, heartbeat_timeout=1)
    ranks.ask_both(ranks.save)
    ranks.processes[0].communicate("step()")
    ranks.restart(1)
    assert "rank 0 has finished, and this restore would undo" in ranks.ask(1, ranks.restore)
    assert rows(cluster) == [-1, 0]


def test_it_raises_at_once_if_that_rank_waits_for_this_one(cluster, ranks):
    ranks = ranks()
    ranks.ask_both(ranks.save)
    ranks.ask(1, "job.finish()")
    ranks.restart(1)
    ranks.ask(0, "step(), job.finish()")
    ranks.tell(0, ranks.save)
    assert "rank 0 has finished, and this restore would undo" in ranks.ask(1, ranks.restore)
    assert rows(cluster) == [-1, 0]


def test_it_need_not_wait_for_a_rank_whose_work_is_saved(cluster, ranks):
    ranks = ranks()
    ranks.ask_both(f"step(), {ranks.save}")
    ranks.ask(0, "job.finish()")
    ranks.ask(1, "step()")
    ranks.restart(1)
    assert (ranks.ask(1, ranks.restore), rows(cluster)) == ("1", [-1, -1])


@pytest.mark.parametrize("mode", ["sync", "async"])
@pytest.mark.parametrize("has_stepped", [False, True])
def test_a_restart_before_the_first_checkpoint(ranks, mode, has_stepped):
    ranks = ranks(mode=mode)
    assert ranks.ask_both(ranks.restore) == ["None"] * 2
    if has_stepped:
        ranks.ask_both("step()")
    # Neither has the time to report its step with a heartbeat.
    for process in ranks.processes.values():
        process.kill()
    wait_for(lambda: all(it.poll() for it in ranks.processes.values()))
    ranks.start(0, restarts=1), ranks.start(1, restarts=1)
    for answer in ranks.ask_both(ranks.restore):
        assert "no checkpoint to go back to" in answer if has_stepped else answer == "None"


def test_a_models_restore_says_so_too(cluster, tmp_path, monkeypatch):
    torch = pytest.importorskip("torch")
    from shardwell.torch import restore

    model = torch.nn.Linear(1, 1)
    with contextlib.suppress(ZeroDivisionError), cluster.job(tmp_path.name) as job:
        assert restore(job, tmp_path, model, missing_ok=True) is None
        with job.step():
            pass
        raise ZeroDivisionError
    monkeypatch.setenv("SHARDWELL_RESTART_COUNT", "1")
    with cluster.job(tmp_path.name) as job, pytest.raises(sw.NotFoundError, match="go back to"):
        restore(job, tmp_path, model, missing_ok=True)


@pytest.mark.parametrize(("mode", "kept"), [("async", 50), (sw.Geo(8), 48)])
def test_a_killed_ranks_successor_finds_the_steps_that_the_servers_have(
    local, cluster, tmp_path, mode, kept
):
    code = f"""
        import os, sys, shardwell as sw
        from shardwell import Geo
        cluster = sw.connect()
        job = cluster.job(sys.argv[1], mode={mode!r}, on_lost="continue")
        print(job.steps)
        for _ in range(50 if job.steps == 0 else 0):
            with job.step() as step:
                step.push(cluster.sparse_table("counter"), [7], [[1]])
        os.kill(os.getpid(), 9)
    """
    table, path = counter(cluster), script(tmp_path, code)
    with (
        local.connect() as other,
        other.job(tmp_path.name, rank=0, size=2, mode=mode, on_lost="continue") as job,
    ):
        for steps in 0, kept:
            with worker(local, path, 1, 2, tmp_path.name) as rank:
                assert (rank.stdout.read(), rank.wait()) == (f"{steps}\n", -9)
            wait_for(lambda: job.workers()[1] == "lost")
    assert table.pull([7]) == -kept / (1 if mode == "async" else 2)

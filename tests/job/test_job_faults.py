"""Ranks that die, stop, stall, come back, or never come. Each is a real process."""

import contextlib
import json
import os
import re
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support import counter, kill, run, script, shardwell, stopped, wait_for, worker

import shardwell as sw

# Does what its standard input says. A step gives 6 to each of its rank's 50 rows.
PUPPET = """
    import ctypes, json, sys, numpy as np, shardwell as sw
    cluster = sw.connect()
    table = cluster.sparse_table("counter")
    job = cluster.job(**json.loads(sys.argv[1]))

    def step():
        with job.step() as step:
            step.push(table, np.arange(50) + 50 * job.rank, np.full((50, 1), 6))

    print("joined")
    for line in sys.stdin:
        print(eval(line))
"""


@pytest.fixture(scope="module")
def local():
    with sw.local_cluster(3) as local:
        yield local


@pytest.fixture
def start(local, cluster, tmp_path):
    """Joins a job as rank 0, and gives it with a way to start the other ranks."""
    counter(cluster)
    with contextlib.ExitStack() as stack:

        def start(size, **options):
            options = {"name": tmp_path.name, "heartbeat_timeout": 2, **options}

            def puppet(rank):
                path = script(tmp_path, PUPPET)
                process = stack.enter_context(worker(local, path, rank, size, json.dumps(options)))
                assert process.stdout.readline() == "joined\n"
                process.tell = lambda line: print(line, file=process.stdin, flush=True)
                return process

            return cluster.job(rank=0, size=size, **options), puppet

        yield start


def step(job):
    with job.step() as step:
        step.push(counter(job._cluster), range(50), np.full((50, 1), 6))


def rows(cluster, ranks):
    """What each rank's rows hold, which must be the same on every server."""
    return [
        np.unique(it).item() for it in counter(cluster).pull(np.arange(50 * ranks).reshape(-1, 50))
    ]


def staged(cluster):
    return sum(server["staged_steps"] for server in cluster.status()["servers"])


@pytest.mark.parametrize("fault", [signal.SIGKILL, signal.SIGSTOP])
@pytest.mark.parametrize("place", ["step()", "job.barrier()"])
@pytest.mark.parametrize("on_lost", ["raise", "continue"])
def test_a_rank_is_lost_while_it_waits(cluster, start, fault, place, on_lost):
    job, puppet = start(3, on_lost=on_lost)
    victim, other = puppet(1), puppet(2)
    victim.tell(f"print() or {place}")
    victim.stdout.readline()
    wait_for(lambda: staged(cluster) == (3 if place == "step()" else 0))
    victim.send_signal(fault)
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(step if place == "step()" else sw.Job.barrier, job)
        wait_for(lambda: job.workers()[1] == "lost")
        if on_lost == "raise":
            with pytest.raises(
                sw.WorkerLostError, match=r"rank 1 (died|sent no heartbeat)"
            ) as caught:
                waiting.result()
            assert caught.value.ranks == [1]
        else:
            other.tell(place)
            waiting.result()
    wait_for(lambda: staged(cluster) == 0)
    assert rows(cluster, 3) == (
        [-3, 0, -3] if (on_lost, place) == ("continue", "step()") else [0] * 3
    )
    if fault == signal.SIGSTOP:
        victim.send_signal(signal.SIGCONT)
        assert victim.wait() == 1


@pytest.mark.parametrize("steps", [5, 20, 50])
def test_a_kill_in_full_flight_leaves_whole_steps(cluster, start, steps):
    job, puppet = start(2, on_lost="continue")
    (victim := puppet(1)).tell("[step() for _ in range(10**6)]")
    for number in range(100):
        if number == steps:
            threading.Thread(target=victim.kill).start()
        step(job)
    mine, theirs = rows(cluster, 2)
    together = -theirs / 3
    assert steps <= together
    assert mine == -3 * together - 6 * (100 - together)


def test_a_death_is_noticed_long_before_the_heartbeat_timeout(start):
    job, puppet = start(2, heartbeat_timeout=1000, mode="async")
    victim = puppet(1)
    victim.tell("step()")
    victim.stdout.readline()
    kill(victim.pid)
    with pytest.raises(sw.WorkerLostError, match="rank 1 died"):
        wait_for(lambda: step(job))


def test_a_rank_that_never_starts_and_one_that_is_stuck(local, start):
    job, puppet = start(3, stall_timeout=3, on_lost="continue")
    with ThreadPoolExecutor() as pool:
        stepping = pool.submit(step, job)
        puppet(1)
        assert job.workers() == {0: "running", 1: "running", 2: "waiting"}
        stepping.result()
    shown = shardwell("status", env=local.env).stdout
    assert re.search(r"1 +lost .* made no step for 3s\n2 +lost .* did not join within 3s", shown)


def test_holding_the_gil_is_not_death(start):
    job, puppet = start(2, heartbeat_timeout=1)
    # A PyDLL keeps the GIL throughout a call.
    puppet(1).tell("ctypes.PyDLL(None).sleep(4), step()")
    step(job)
    assert job.workers() == {0: "running", 1: "running"}


def test_a_rank_comes_back_to_a_job_that_went_on(cluster, start, tmp_path):
    job, puppet = start(2, on_lost="continue")
    cluster.save(tmp_path / "old")
    kill(puppet(1).pid)
    step(job)
    again = puppet(1)
    again.tell(f"job.steps, job.restore('{tmp_path}/old'), job.barrier(), step(), job.steps")
    step(job)
    assert again.stdout.readline() == "(1, None, None, None, 2)\n"
    assert rows(cluster, 2) == [-9, -3]


def test_processes_that_clash_are_told(cluster, start, tmp_path):
    job, puppet = start(2)
    puppet(1)
    for options, why in [
        ({"rank": 1, "size": 2}, "another process is running as rank 1"),
        ({"rank": 2, "size": 3}, "rank 2 gives size 3, but the job has 2"),
        ({"rank": 1, "size": 2, "mode": sw.Geo(5)}, r"mode Geo\(5\), but the job has sync"),
    ]:
        with pytest.raises(sw.InvalidInputError, match=why):
            cluster.job(tmp_path.name, heartbeat_timeout=2, **options)
    assert job.workers() == {0: "running", 1: "running"}


@pytest.mark.parametrize(
    ("last", "state"), [("None", "finished"), ("sys.exit()", "finished"), ("1 / 0", "lost")]
)
def test_how_a_script_ends(start, last, state):
    job, puppet = start(2, heartbeat_timeout=1000)
    (other := puppet(1)).communicate(last)
    assert (job.workers()[1], other.returncode) == (state, int(state == "lost"))


def test_ctrl_c_withdraws_a_step(cluster, start):
    job, puppet = start(2)
    other = puppet(1)

    def interrupt():
        wait_for(lambda: staged(cluster) == 3)
        os.kill(os.getpid(), signal.SIGINT)

    threading.Thread(target=interrupt).start()
    with pytest.raises(KeyboardInterrupt):
        step(job)
    wait_for(lambda: staged(cluster) == 0)
    other.tell("step()")
    step(job)
    assert (job.steps, rows(cluster, 2)) == (1, [-3, -3])


def test_a_server_that_stops_or_dies_hangs_no_step():
    with (
        sw.local_cluster(2) as local,
        local.connect(timeout=2) as cluster,
        ThreadPoolExecutor() as pool,
    ):
        first, second = (cluster.job(rank=rank, size=2) for rank in (0, 1))
        waiting = pool.submit(step, first)
        wait_for(lambda: staged(cluster) == 2)
        with stopped(local.pids[1]):
            with pytest.raises(sw.OutcomeUnknownError, match="committed"), second.step():
                pass
            assert isinstance(waiting.exception(), sw.OutcomeUnknownError)
        wait_for(lambda: (counter(cluster).pull(range(50)) == -3).all())
        table = counter(cluster)
        kill(local.pids[1])
        with pytest.raises(sw.UnavailableError, match="server 1"), first.step() as doomed:
            doomed.push(table, range(50), np.ones((50, 1)))


RESTARTED = """
    import os, signal, sys, shardwell as sw
    cluster = sw.connect()
    table = cluster.sparse_table("t", 1, optimizer=sw.SGD(lr=1), init=sw.Constant(0))
    job = cluster.job(on_lost=sys.argv[1], heartbeat_timeout=2)
    job.restore(sys.argv[2], missing_ok=True)
    while job.steps < 10:
        if (job.rank, job.steps, os.environ["SHARDWELL_RESTART_COUNT"]) == (1, 6, "0"):
            os.kill(os.getpid(), signal.SIGKILL)
        with job.step() as step:
            step.push(table, [0], [[1]])
        if job.steps == 4:
            job.save(sys.argv[2])
    job.finish()
    job.barrier()
    print(job.steps, table.pull([0]).item())
"""


@pytest.mark.parametrize("on_lost", ["raise", "continue"])
def test_run_restarts_a_worker(tmp_path, on_lost):
    command = ("--workers", 3, script(tmp_path, RESTARTED), on_lost, tmp_path / "saves")
    done = shardwell("run", "--restarts", 1, *command)
    assert sorted(done.stdout.splitlines()) == [f"[{rank}] 10 -10.0" for rank in range(3)], (
        done.stderr
    )
    assert "rank 1 failed (signal: 9 (SIGKILL)); restart 1 of 1" in done.stderr
    assert done.returncode == 0


def test_restarts_run_out():
    done = shardwell("run", "--restarts", 2, "sh", "-c", "echo $SHARDWELL_RESTART_COUNT; exit 7")
    assert (done.returncode, sorted(done.stdout.split("\n"))) == (
        7,
        ["", "[0] 0", "[0] 1", "[0] 2"],
    )
    assert "rank 0 failed first (exit status: 7), after 2 restarts" in done.stderr


def test_a_child_of_multiprocessing_finishes_its_job_too(local, cluster, tmp_path):
    code = """
        import multiprocessing, shardwell as sw
        context = multiprocessing.get_context("fork")
        child = context.Process(target=lambda: sw.connect().job("child"))
        child.start()
        child.join()
    """
    run(sys.executable, script(tmp_path, code), env=local.env)
    [job] = [it for it in cluster.status()["jobs"] if it["name"] == "child"]
    assert job["workers"][0]["state"] == "finished"

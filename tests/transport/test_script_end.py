"""Writes that are still to be sent when a script ends, and its exit handlers."""

import signal
import sys
import textwrap

import pytest
from support import counter, run, script

import shardwell as sw

START = """
import atexit, gc, multiprocessing, os, signal, sys, threading
{before}
import numpy as np, shardwell as sw

def open_table(**options):
    cluster = sw.connect(timeout=2, **options)
    return cluster, cluster.sparse_table("counter", 1, optimizer=sw.SGD(lr=1), init=sw.Constant(0))

def push(table, value=1.0):
    table.push([1], [[value]], wait=False)

def step(job, table):
    with job.step() as step:
        step.push(table, [1], [[1]])
"""
NOTICE = "the exit status will not be 0"


@pytest.fixture
def local():
    with sw.local_cluster(max_memory="64MiB") as local:
        yield local


@pytest.fixture
def python(local, tmp_path):
    def python(code, *arguments, before="", env=local.env):
        path = script(tmp_path, START.format(before=before) + textwrap.dedent(code))
        return run(sys.executable, path, *arguments, env=env)

    return python


@pytest.mark.parametrize(
    ("ending", "status"),
    [
        ("", 1),
        ("sys.exit(0)", 1),
        ("sys.exit(7)", 7),
        ("del cluster, table; gc.collect()", 1),
        ("atexit.register(cluster.close)", 1),
        ("atexit.register(cluster.flush)", 1),
        ("threading.Thread(target=lambda held=table: signal.pause(), daemon=True).start()", 1),
    ],
)
def test_a_push_that_fails_unheard_fails_the_script(python, ending, status):
    done = python(f"cluster, table = open_table(); push(table, np.nan); print('out'); {ending}")
    assert (done.returncode, done.stdout, done.stderr.count(NOTICE)) == (status, "out\n", 1)
    assert "an earlier push failed" in done.stderr


@pytest.mark.parametrize("call", ["flush", "close"])
def test_an_error_that_the_script_has_handled_does_not(python, call):
    done = python(f"""
        cluster, table = open_table()
        push(table, np.nan)
        try:
            cluster.{call}()
        except sw.InvalidInputError:
            print("handled")
    """)
    assert (done.returncode, done.stdout, done.stderr) == (0, "handled\n", "")


def test_a_full_server_and_a_dead_one(python, local):
    done = python("""
        table = sw.connect().sparse_table("wide", 64, optimizer=sw.SGD())
        table.push(np.arange(400_000), np.ones((400_000, 64), np.float32), wait=False)
    """)
    assert (done.returncode, NOTICE in done.stderr, "memory" in done.stderr) == (1, True, True)
    done = python(f"""
        cluster, table = open_table()
        os.kill({local.pids[0]}, signal.SIGKILL)
        for _ in range(1000):
            push(table)
    """)
    assert (done.returncode, "earlier pushes failed" in done.stderr) == (1, True)


@pytest.mark.parametrize("mode", ["'sync'", "sw.Geo(100)"])
@pytest.mark.parametrize("cluster_is", ["standing", "private", "local"])
def test_handles_work_in_an_exit_handler_from_before_the_import(python, local, mode, cluster_is):
    before = """
@atexit.register
def last():
    push(table)
    step(job, table)
    print(table.pull([1]).item(), job.workers())
    push(table)
    step(job, table)
"""
    code = f"""
        if sys.argv[1] == "local":
            own = sw.local_cluster()
            os.environ.update(own.env)
        cluster, table = open_table()
        job = cluster.job(mode={mode})
        push(table)
    """
    env = local.env if cluster_is == "standing" else {}
    done = python(code, cluster_is, before=before, env=env)
    assert (done.returncode, done.stdout, done.stderr) == (0, "-3.0 {0: 'running'}\n", "")
    if cluster_is == "standing":
        with local.connect() as cluster:
            assert counter(cluster).pull([1]) == -5
            assert cluster.status()["jobs"][0]["workers"][0]["state"] == "finished"


@pytest.mark.parametrize(
    "late",
    [
        "atexit.register(lambda: push(open_table()[1], np.nan))",
        "kept = type('Late', (), {'__del__': lambda _, table=open_table()[1], nan=np.nan: "
        "table.push([1], [[nan]], wait=False)})()",
    ],
    ids=["exit handler", "__del__"],
)
def test_a_first_push_may_come_after_the_script(python, late):
    done = python(f"open_table()[1].push([1], [[1]]); {late}")
    assert (done.returncode, NOTICE in done.stderr) == (1, True), done.stderr


@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_a_child_of_multiprocessing(python, local, method):
    code = """
        def work(value):
            global table
            table = open_table()[1]
            push(table)
            # A thread may outlive the function.
            late = lambda: (threading.main_thread().join(), push(table, value))
            threading.Thread(target=late).start()

        if __name__ == "__main__":
            for value in (1, np.nan):
                child = multiprocessing.get_context(sys.argv[1]).Process(target=work, args=(value,))
                child.start()
                child.join()
                print(child.exitcode)
    """
    done = python(code, method)
    assert (done.returncode, done.stdout, done.stderr.count(NOTICE)) == (0, "0\n1\n", 1)
    with local.connect() as cluster:
        assert counter(cluster).pull([1]) == -3


def test_a_fork_does_not_inherit_its_parents_failure(python):
    done = python("""
        push(open_table()[1], np.nan)
        gc.collect()
        if os.fork() == 0:
            sys.exit()
        print(os.wait()[1])
    """)
    assert (done.returncode, done.stdout) == (1, "0\n")


@pytest.mark.parametrize(
    "loss",
    [
        "job = cluster.job(); push(table, np.nan)",
        "job = cluster.job(); push(open_table()[1], np.nan)",
        "job = cluster.job(mode=sw.Geo(100)); wide = cluster.sparse_table('wide', 64, "
        "optimizer=sw.SGD())\nwith job.step() as step: "
        "step.push(wide, np.arange(400_000), np.ones((400_000, 64), np.float32))",
    ],
    ids=["push", "push on another connection", "geo step"],
)
def test_a_rank_whose_last_writes_fail_is_lost(python, local, loss):
    done = python(f"cluster, table = open_table(); {loss}")
    assert (done.returncode, done.stderr.count(NOTICE)) == (1, 1), done.stderr
    with local.connect() as cluster:
        assert cluster.status()["jobs"][0]["workers"][0]["state"] == "lost"


def test_after_ctrl_c_an_exit_handlers_push_is_sent_and_the_rank_is_lost(python, local):
    code = "cluster, table = open_table(); job = cluster.job(); raise KeyboardInterrupt"
    done = python(code, before="atexit.register(lambda: [push(table) for _ in range(500)])")
    assert done.returncode == -signal.SIGINT
    with local.connect() as cluster:
        assert counter(cluster).pull([1]) == -500
        assert cluster.status()["jobs"][0]["workers"][0]["state"] == "lost"


def test_a_rank_that_fails_does_not_keep_its_own_children_waiting(python):
    done = python("""
        def other():
            job = sw.connect().job(rank=1, size=2)
            try:
                job.barrier()
                job.barrier()
            except sw.WorkerLostError as error:
                print(error.ranks)

        job = sw.connect().job(rank=0, size=2)
        multiprocessing.get_context("fork").Process(target=other).start()
        job.barrier()
        1 / 0
    """)
    assert (done.returncode, done.stdout) == (1, "[0]\n"), done.stderr


def test_a_local_cluster_takes_the_queued_pushes_before_it_stops(python):
    done = python("""
        with sw.local_cluster() as own:
            table = own.connect().sparse_table("t", 1, optimizer=sw.SGD())
            for _ in range(1000):
                push(table)
    """)
    assert (done.returncode, done.stderr) == (0, "")

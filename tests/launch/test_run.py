"""`shardwell run`."""

import os
import signal
import subprocess

import psutil
import pytest
from support import PATIENCE, SHARDWELL, background, is_gone, script, shardwell, wait_for

# Each worker leaves a process that has a session of its own and no parent.
WITH_DAEMON = """
    import os, time
    reader, writer = os.pipe()
    if os.fork() == 0:
        os.setsid()
        if os.fork() == 0:
            os.write(writer, str(os.getpid()).encode())
            time.sleep(600)
        os._exit(0)
    os.wait()
    print(os.getpid(), os.read(reader, 20).decode())
"""


def test_workers_share_a_cluster_and_their_lines_carry_their_ranks(tmp_path):
    code = """
        import os, sys, shardwell as sw
        cluster = sw.connect()
        names = "RANK LOCAL_RANK WORLD_SIZE MASTER_ADDR".split()
        print(*map(os.environ.get, names), len(cluster.status()["servers"]), sys.argv[1:])
        print(os.environ["SHARDWELL_ADDRESS"], os.environ["MASTER_PORT"], file=sys.stderr)
        print("read", repr(sys.stdin.read()), end="")
    """
    arguments = ["--servers", "9", "a b;$(c)"]
    done = shardwell(
        "run", "--servers", 2, "--workers", 2, script(tmp_path, code), *arguments, input="hi"
    )
    assert done.returncode == 0
    assert sorted(done.stdout.splitlines()) == [
        f"[0] 0 0 2 127.0.0.1 2 {arguments}",
        "[0] read 'hi'",
        f"[1] 1 1 2 127.0.0.1 2 {arguments}",
        "[1] read ''",
    ]
    first, second = sorted(done.stderr.splitlines())
    assert (first[:4], second[:4], first[4:]) == ("[0] ", "[1] ", second[4:])


def test_lines_stay_whole_and_each_run_has_its_own_token():
    done = shardwell("run", "--workers", 3, "--", "seq", 20_000)
    expected = [f"[{rank}] {number}" for rank in range(3) for number in range(1, 20_001)]
    assert sorted(done.stdout.splitlines()) == sorted(expected)
    tokens = {shardwell("run", "printenv", "SHARDWELL_TOKEN").stdout for _ in range(2)}
    assert [len(token.split()[1]) for token in tokens] == [32, 32]


def test_torch_distributed_finds_its_peers(tmp_path):
    code = """
        import torch, torch.distributed as dist
        dist.init_process_group("gloo")
        total = torch.tensor(dist.get_rank() + 1)
        dist.all_reduce(total)
        print("total", total.item())
        dist.destroy_process_group()
    """
    done = shardwell(
        "run", "--workers", 2, script(tmp_path, code), env={"GLOO_SOCKET_IFNAME": "lo"}
    )
    assert {"[0] total 3", "[1] total 3"} <= set(done.stdout.splitlines()), done.stderr


@pytest.mark.parametrize(("ending", "status"), [("exit 7", 7), ("kill -KILL $$", 137)])
def test_the_first_failure_ends_the_run_with_its_status(ending, status):
    done = shardwell("run", "--workers", 3, "sh", "-c", f'[ "$RANK" = 1 ] && {ending}; sleep 600')
    assert done.returncode == status
    assert "rank 1 failed first" in done.stderr


def test_a_dead_server_ends_the_run(tmp_path):
    code = """
        import os, time, shardwell as sw
        os.kill(sw.connect().status()["servers"][1]["pid"], 9)
        time.sleep(600)
    """
    done = shardwell("run", "--servers", 2, script(tmp_path, code))
    assert (done.returncode, "server 1 ended" in done.stderr) == (1, True)


def test_nothing_is_left_after_success(tmp_path):
    done = shardwell("run", script(tmp_path, WITH_DAEMON))
    _, worker, daemon = done.stdout.split()
    assert (done.returncode, is_gone(int(worker)), is_gone(int(daemon))) == (0, True, True)


@pytest.mark.parametrize("victim", ["run", "its group", "its child"])
@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM])
def test_nothing_is_left_after_a_kill(tmp_path, victim, number):
    path = script(tmp_path, WITH_DAEMON + "    time.sleep(600)")
    command = [SHARDWELL, "run", "--servers", 2, "--workers", 2, path]
    with background(*command, start_new_session=True) as run:
        named = {int(pid) for _ in range(2) for pid in run.stdout.readline().split()[1:]}
        family = {process.pid for process in psutil.Process(run.pid).children(recursive=True)}
        assert (len(family), len(named & family)) == (7, 4)
        (child,) = psutil.Process(run.pid).children()
        os.kill({"run": run.pid, "its group": -run.pid, "its child": child.pid}[victim], number)
        assert run.wait(PATIENCE) in (-number, 128 + number)
        wait_for(lambda: all(map(is_gone, family)))


def test_workers_and_servers_go_even_if_both_launcher_processes_are_killed():
    with background(SHARDWELL, "run", "sh", "-c", "echo up; exec sleep 600") as run:
        run.stdout.readline()
        launcher = psutil.Process(run.pid)
        family, (child,) = launcher.children(recursive=True), launcher.children()
        launcher.suspend()
        child.kill()
        launcher.kill()
        wait_for(lambda: all(is_gone(process.pid) for process in family))


def test_after_ctrl_c_a_worker_can_still_reach_its_servers(tmp_path):
    code = """
        import time, shardwell as sw
        table = sw.connect().sparse_table("t", 1, init=sw.Constant(5))
        try:
            print("waiting")
            time.sleep(600)
        except KeyboardInterrupt:
            print(table.pull(1))
            time.sleep(600)
    """
    command = [SHARDWELL, "run", script(tmp_path, code)]
    with background(*command, start_new_session=True, stderr=subprocess.DEVNULL) as run:
        for line in ("[0] waiting\n", "[0] [5.]\n"):
            assert run.stdout.readline() == line
            os.killpg(run.pid, signal.SIGINT)
        assert run.wait(PATIENCE) == 128 + signal.SIGKILL

"""What a run sends from one machine to another."""

import contextlib
import subprocess
import sys

import pytest
from launching import launch
from network import network
from support import PATIENCE, ROOT, SHARDWELL, background, script

MARK = b"a row of secrets"
# A machine has a server and a worker, and each row has a copy on both machines.
WORKER = f"""
    import numpy as np, shardwell as sw
    cluster = sw.connect()
    table = cluster.sparse_table("confidential", 4)
    rows = np.frombuffer({MARK} * 50_000, np.float32).reshape(-1, 4)
    with cluster.job() as job:
        table.assign(range(len(rows)), rows)
        assert (table.pull(range(len(rows))) == rows).all()
        print("shares memory:", "memfd:shardwell" in open("/proc/self/maps").read())
        job.barrier()
"""


@pytest.mark.parametrize("flags", [[], ["--no-tls"]], ids=["default", "--no-tls"])
def test_nothing_crosses_the_network_in_clear(tmp_path, flags):
    step = {"SLURM_JOB_ID": "1", "SLURM_STEP_ID": "0", "SLURM_STEP_NUM_TASKS": "4"}
    run = [SHARDWELL, "run", "--replicas", 2, "--meet-in", tmp_path, *flags]
    run.append(script(tmp_path, WORKER))
    with network(2) as net, net.recorded(tmp_path / "packets"), contextlib.ExitStack() as exits:
        tasks = []
        for task in range(4):
            env = {**step, "SLURM_PROCID": str(task), "SLURMD_NODENAME": f"node-name-{task % 2}"}
            tasks.append(exits.enter_context(background(*net.on(task % 2), *run, env=env)))
        output = "".join(it.communicate(timeout=PATIENCE)[0] for it in tasks)
        assert [it.returncode for it in tasks] == [0] * 4
    packets = (tmp_path / "packets").read_bytes()
    assert (len(packets) > 50_000, output.count("shares memory: True")) == (True, 2)
    assert [it in packets for it in (MARK, b"confidential", b"node-name")] == [
        *[bool(flags)] * 2,
        False,
    ]


def test_outsiders_need_only_their_token_and_get_nowhere_without_tls(tmp_path):
    host = """
        import os, sys, numpy as np, shardwell as sw
        cluster = sw.connect()
        cluster.sparse_table("confidential", 1)
        federation = cluster.federation("f", {"w": np.ones(1)}, rounds=1, clients_per_round=1)
        enrolled = federation.enroll("a")
        print(os.environ["SHARDWELL_ADDRESS"], os.environ["SHARDWELL_TOKEN"], enrolled)
        sys.stdin.read()
    """
    outsider = """if True:
        import sys, shardwell as sw, shardwell.federated as fl
        address, token, enrolled = sys.argv[1:]
        print(sw.connect(address, token=token).tables())
        fl.Client(address, "f", token=enrolled).close()
        try:
            sw.connect(address, token="guess")
        except sw.UnauthorizedError as error:
            print(error)
        from frames import Raw
        print(Raw(address, enrolled).welcome)
    """
    run = [SHARDWELL, "run", "--interface", "eth0", script(tmp_path, host)]
    with network(2) as net, background(*net.on(0), *run, stdin=subprocess.PIPE) as process:
        told = process.stdout.readline().split()[1:]
        with net.recorded(tmp_path / "packets"):
            done = launch(*net.on(1), sys.executable, "-c", outsider, *told, cwd=ROOT / "tests")
        process.communicate(timeout=PATIENCE)
    tables, wrong, plain = done.stdout.splitlines()
    assert (tables, "token is wrong" in wrong) == ("['confidential']", True), done.stderr
    assert "encrypts what leaves its machine" in plain
    assert b"confidential" not in (tmp_path / "packets").read_bytes()

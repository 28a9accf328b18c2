"""What the tests of launchers share."""

import functools
import json
import os
import re
import uuid

import psutil
from support import ROOT, run, script, service, shardwell, wait_for

HERE = ROOT / "tests/launch"
TRAIN = HERE / "train.py"
# The pretend nodes share one /dev/shm, and nothing may leave loopback.
ON_LOOPBACK = {
    "OMPI_MCA_pml": "ob1",
    "OMPI_MCA_btl": "self,tcp",
    "OMPI_MCA_btl_tcp_if_include": "lo",
    "OMPI_MCA_oob_tcp_if_include": "lo",
    "GLOO_SOCKET_IFNAME": "lo",
}


def reports(output):
    """What each rank of `train.py` printed."""
    return sorted(map(json.loads, re.findall(r"{.*}", output)), key=lambda it: it["rank"])


@functools.cache
def expected(workers):
    return reports(shardwell("run", "--workers", workers, TRAIN).stdout)[0]["digest"]


def trained(done, workers=4):
    """Checks that a run ended well, with the weights of the local launcher."""
    assert done.returncode == 0, done.stderr
    told = reports(done.stdout)
    assert [(it["rank"], it["size"], it["digest"]) for it in told] == [
        (rank, workers, expected(workers)) for rank in range(workers)
    ]
    return told


def launch(*command, env=None, **options):
    """Runs a command, and checks that it leaves no process."""
    mark = uuid.uuid4().hex
    done = run(*command, env={**ON_LOOPBACK, **(env or {}), "TEST_MARK": mark}, **options)
    everyone = functools.partial(psutil.process_iter, ["environ"])
    wait_for(lambda: all((it.info["environ"] or {}).get("TEST_MARK") != mark for it in everyone()))
    return done


def counts_on(start, folder):
    """Checks that a second run with `--data` has the rows of the first. `start` takes arguments."""
    code = """
        import shardwell as sw
        cluster = sw.connect()
        table = cluster.sparse_table("t", 1, optimizer=sw.SGD(lr=1), init=sw.Constant(0))
        with cluster.job() as job, job.step() as step:
            step.push(table, range(100), [[1]] * 100)
        print("sum", table.pull(range(100)).sum())
    """
    for total in -100, -200:
        done = start("--data", folder / "data", script(folder, code))
        assert (done.returncode, f"sum {total}.0" in done.stdout) == (0, True), done.stderr


def mpirun():
    return [service("mpirun"), "--oversubscribe", *["--allow-run-as-root"][os.geteuid() :]]


def compiled(name, folder):
    if name == "mapping":
        found = run(service("pkg-config"), "--cflags", "--libs", "pmix")
        compiler, flags = "cc", found.stdout.split()
    else:
        compiler, flags = service("mpicc"), []
    done = run(compiler, HERE / f"{name}.c", "-o", folder / name, *flags)
    assert done.returncode == 0, done.stderr
    return folder / name

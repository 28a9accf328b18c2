"""`shardwell run` under a real Slurm of two nodes."""

import re
import sys
import tempfile

import pytest
from launching import HERE, ON_LOOPBACK, TRAIN, compiled, counts_on, launch, trained
from support import PATIENCE, ROOT, SHARDWELL, background, free_address, run, script, service

import shardwell as sw

RUN = [SHARDWELL, "run", "--servers", 2]
BOTH = pytest.mark.parametrize("mpi", ["--mpi=pmix", "--mpi=none"])


@pytest.fixture(scope="module")
def slurm_env():
    service("slurmctld")
    with tempfile.TemporaryDirectory(prefix="slurm") as folder:
        done = run(HERE / "mini-slurm", "up", folder)
        assert done.returncode == 0, done.stderr
        yield {"SLURM_CONF": f"{folder}/slurm.conf", **ON_LOOPBACK}
        run(HERE / "mini-slurm", "down", folder)


@pytest.fixture
def slurm(slurm_env, tmp_path):
    return lambda *command, env=(): launch(*command, env={**slurm_env, **dict(env)}, cwd=tmp_path)


@BOTH
def test_servers_are_spread_and_the_rest_train(slurm, mpi, tmp_path):
    told = trained(slurm("srun", mpi, "-N2", "--ntasks-per-node=3", *RUN, TRAIN))
    places = [(it["SLURMD_NODENAME"], it["LOCAL_RANK"]) for it in told]
    assert places == [("n1", "0"), ("n1", "1"), ("n2", "0"), ("n2", "1")]
    assert list(tmp_path.iterdir()) == []


def test_a_run_has_the_data_of_the_last_even_with_other_roles(slurm, tmp_path):
    # The servers are tasks 0 and 2, and then 0 and 3.
    sizes = iter(["--ntasks-per-node=2", "--ntasks-per-node=3"])
    counts_on(lambda *arguments: slurm("srun", "-N2", next(sizes), *RUN, *arguments), tmp_path)


@pytest.mark.parametrize(
    ("gpus", "places"),
    [
        (["--gpus-per-task=1"], ["0/1"] * 3),
        (["--gpus-per-node=4", "--gpu-bind=single:1"], ["0/1"] * 3),
        (["--gpus-per-node=4"], ["0/3", "1/3", "2/3"]),
    ],
)
def test_local_rank_is_the_number_of_a_gpu_of_the_workers_own(slurm, gpus, places):
    tell = "echo $LOCAL_RANK/$LOCAL_WORLD_SIZE $LOCAL_RANK $CUDA_VISIBLE_DEVICES"
    done = slurm("srun", "-N1", "-n4", *gpus, SHARDWELL, "run", "sh", "-c", tell)
    told = sorted(line.split() for line in done.stdout.splitlines())
    assert [it[1] for it in told] == places, done.stderr
    assert len({visible.split(",")[int(rank)] for *_, rank, visible in told}) == 3


def test_workers_that_share_a_gpu_keep_their_local_ranks(slurm):
    command = [SHARDWELL, "run", "printenv", "LOCAL_RANK"]
    done = slurm("srun", "-N1", "-n3", "--gpus-per-node=1", *command)
    assert sorted(done.stdout.splitlines()) == ["[0] 0", "[1] 1"], done.stderr


@BOTH
def test_torch_distributed_and_ddp(slurm, mpi):
    command = [ROOT / "tests/sync_training.py", "SGD+DDP"]
    done = slurm("srun", mpi, "-N2", "-n4", *RUN, *command)
    local = launch(*RUN, "--workers", 2, *command)
    digests = re.findall(r"SGD\+DDP (\w+)", done.stdout + local.stdout)
    assert (done.returncode, len(digests), len(set(digests))) == (0, 4, 1), done.stderr


@BOTH
def test_a_heterogeneous_step(slurm, mpi):
    servers, workers = ["-N1", "-n2", SHARDWELL, "run"], ["-N1", "-n4", SHARDWELL, "run", TRAIN]
    told = trained(slurm("srun", mpi, *servers, ":", *workers))
    assert {(it["SLURMD_NODENAME"], len(it["addresses"])) for it in told} == {("n2", 2)}


def test_a_step_with_replicas_goes_on_without_a_server(slurm, tmp_path):
    code = """
        import os, shardwell as sw
        cluster = sw.connect()
        table = cluster.sparse_table("t", 1, optimizer=sw.SGD(lr=1), init=sw.Constant(0))
        for number in range(100):
            if number == 50:
                os.kill(cluster.status()["servers"][-1]["pid"], 9)
            table.push(range(99), [[1]] * 99)
        print(set(table.pull(range(99)).flat) == {-100})
    """
    servers = ["-N1", "-n2", SHARDWELL, "run", "--replicas", 2]
    worker = ["-N1", "-n1", SHARDWELL, "run", script(tmp_path, code)]
    done = slurm("srun", "--mpi=none", "--kill-on-bad-exit=0", *worker, ":", *servers)
    assert (done.stdout.split()[-1:], "other servers go on" in done.stderr) == (["True"], True)


def test_a_batch_script_without_srun_is_a_laptop(slurm, tmp_path):
    command = " ".join(map(str, [*RUN, "--workers", 4, TRAIN]))
    done = slurm("sbatch", "--wait", "-N2", "-n6", "-o", "out", "--wrap", command)
    done.stdout = (tmp_path / "out").read_text()
    assert {it["SLURMD_NODENAME"] for it in trained(done)} == {"n1"}


def test_the_batch_script_in_deploy(slurm, tmp_path):
    path = {"PATH": f"{sys.executable.rpartition('/')[0]}:/usr/bin:/bin"}
    size = ["--nodes=2", "--ntasks-per-node=3", "--cpus-per-task=1", "--time=10", "-o", "out"]
    done = slurm("sbatch", "--wait", *size, ROOT / "deploy/train.sbatch", TRAIN, env=path)
    done.stdout = (tmp_path / "out").read_text()
    assert {len(it["addresses"]) for it in trained(done)} == {2}


def test_an_earlier_jobs_leftovers_are_harmless_and_an_open_folder_is_refused(slurm, tmp_path):
    leave = f"""
        mkdir -p -m $0 .shardwell-$SLURM_JOB_ID.1 && cd .shardwell-$SLURM_JOB_ID.1
        printf 'old\\nmachine\\n{free_address()}\\n{free_address()}' > leader
    """
    step = " ".join(map(str, [*RUN, "--start-timeout $2", TRAIN]))
    # Task 0 comes last, so that the others find the old file first.
    late = f"[ $SLURM_PROCID = 0 ] && sleep 1; exec {step.replace('$2', '$0')}"
    both = 'srun -N1 -n1 sh -c "$0" $1 && srun sh -c "$3" $2'
    trained(slurm("salloc", "-N2", "-n6", "sh", "-c", both, leave, 700, PATIENCE, late))
    done = slurm("salloc", "-N2", "-n6", "sh", "-c", both, leave, 777, 2, late)
    assert done.returncode == 1
    assert "not a folder of this user's alone" in done.stderr


@pytest.mark.parametrize(
    "layout",
    [
        ["-n8"],
        ["-n7"],
        ["-n5", "-m", "block"],
        ["-n6", "-m", "cyclic"],
        ["-n5", "-m", "cyclic"],
        ["-n6", "-m", "plane=2"],
    ],
    ids=" ".join,
)
def test_the_process_mapping_is_slurms(slurm, layout, tmp_path):
    srun = ["srun", "--mpi=pmix", "-N2", *layout]
    (theirs,) = set(slurm(*srun, compiled("mapping", tmp_path)).stdout.split())
    assert (
        f"mapping is {theirs}\n"
        in slurm(*srun, *RUN, "true", env={"SHARDWELL_LOG": "debug"}).stderr
    )


def test_the_hosts_process_mapping_is_slurms(slurm, tmp_path):
    program = compiled("mapping", tmp_path)
    theirs = slurm("srun", "--mpi=pmix", "-N1", "-n3", program).stdout.split()
    ours = launch(SHARDWELL, "run", "--mpi", "pmix", "--workers", 3, program).stdout.split()
    assert ours[1::2] == theirs == ["(vector,(0,1,3))"] * 3


@BOTH
@pytest.mark.parametrize(("dead", "message"), [(3, "missing: task 3"), (0, "did not reach task 0")])
def test_a_task_that_dies_before_the_exchange_is_named(slurm, mpi, dead, message):
    die = f'[ $SLURM_PROCID = {dead} ] && kill -KILL $$; exec "$@"'
    done = slurm("srun", mpi, "-N2", "-n4", "sh", "-c", die, "-", *RUN, "--start-timeout", 3, TRAIN)
    assert done.returncode != 0
    assert message in done.stderr


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        (["--servers", 4, TRAIN], 2, "--servers 4 leaves none of the 4 tasks to be a worker"),
        (["--workers", 2, TRAIN], 2, "--workers is 2, but the servers leave 3"),
        (["absent.py"], 2, 'there is no script "absent.py"'),
        (["--interface", "absent0", TRAIN], 2, 'no interface "absent0"'),
        (["--mpi", "pmix", TRAIN], 2, "--mpi pmix is for one machine"),
        ([], 2, "there is nothing to run"),
        (["sh", "-c", "[ $RANK = 1 ] && exit 7; sleep 600"], 7, "rank 1 failed first"),
        (["sh", "-c", "[ $RANK = 2 ] && kill -KILL $PPID; sleep 600"], 137, "was rank 2, died"),
    ],
)
def test_a_failure_ends_the_whole_step_and_is_told_once(slurm, arguments, status, message):
    done = slurm("srun", "--mpi=pmix", "-N2", "-n4", SHARDWELL, "run", *arguments)
    assert (done.returncode, done.stderr.count(message)) == (status, 1), done.stderr


def test_without_libpmix_the_error_says_what_to_install(slurm):
    env = {"SHARDWELL_PMIX_LIB": "/absent/libpmix.so.2"}
    done = slurm("srun", "--mpi=pmix", "-N2", "-n6", *RUN, TRAIN, env=env)
    assert (done.returncode, "Install PMIx" in done.stderr) == (1, True)
    trained(slurm("srun", "-N2", "-n6", *RUN, TRAIN, env=env))


@BOTH
def test_a_cancelled_job_saves(slurm_env, mpi, tmp_path):
    code = """
        import os, signal, shardwell as sw
        asked = []
        signal.signal(signal.SIGTERM, lambda *_: asked.append(True))
        cluster = sw.connect()
        table = cluster.sparse_table("t", 1, optimizer=sw.SGD(lr=1), init=sw.Constant(0))
        with cluster.job() as job:
            while not any(job.gather("asked", [len(asked)]).values()):
                with job.step() as step:
                    step.push(table, [7], [[-1]])
                if job.steps == 3:
                    print(os.environ["SLURM_JOB_ID"])
            job.save("last", extra=str(job.steps).encode())
    """
    command = ["srun", mpi, "-N2", "-n4", *RUN, script(tmp_path, code)]
    with background(*command, env=slurm_env, cwd=tmp_path) as step:
        run("scancel", "--signal=TERM", step.stdout.readline().split()[1], env=slurm_env)
        assert step.wait(PATIENCE) == 0
    with sw.connect() as cluster:
        steps = int(cluster.restore(tmp_path / "last").extra)
        assert cluster.sparse_table("t").pull(7) == steps >= 3

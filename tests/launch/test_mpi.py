"""`shardwell run` under mpirun, and as the PMIx host of MPI programs."""

from pathlib import Path

import pytest
from launching import TRAIN, compiled, counts_on, launch, mpirun, trained
from support import SHARDWELL, run, script

HOST = [SHARDWELL, "run", "--mpi", "pmix", "--workers", 4]


@pytest.fixture(scope="module")
def allreduce(tmp_path_factory):
    return compiled("allreduce", tmp_path_factory.mktemp("mpi"))


def test_under_mpirun():
    told = trained(launch(*mpirun(), "-n", 6, SHARDWELL, "run", "--servers", 2, TRAIN))
    assert told[0]["addresses"] == ["127.0.0.1"] * 2


def test_under_mpirun_a_run_has_the_data_of_the_last(tmp_path):
    start = [*mpirun(), "-n", 4, SHARDWELL, "run", "--servers", 2]
    counts_on(lambda *arguments: launch(*start, *arguments), tmp_path)


def test_under_mpirun_tasks_without_a_command_serve():
    trained(launch(*mpirun(), "-n", 4, SHARDWELL, "run", TRAIN, ":", "-n", 1, SHARDWELL, "run"))


def test_under_mpirun_a_failure_has_its_status():
    worker = ["sh", "-c", "[ $RANK = 1 ] && exit 7; sleep 600"]
    done = launch(*mpirun(), "-n", 3, SHARDWELL, "run", *worker)
    assert (done.returncode, "rank 1 failed first" in done.stderr) == (7, True)


def test_an_all_reduce_in_c(allreduce):
    done = launch(*HOST, allreduce)
    assert done.returncode == 0, done.stderr
    assert sorted(done.stdout.splitlines()) == [f"[{it}] {it} of 4: 6" for it in range(4)]


def test_mpi4py_that_also_trains(tmp_path):
    mpirun()
    code = f"""
        import runpy
        from mpi4py import MPI
        world, job = MPI.COMM_WORLD, runpy.run_path({str(TRAIN)!r})["job"]
        assert (world.rank, world.size) == (job.rank, job.size)
        assert world.allgather(job.rank) == [0, 1, 2, 3]
    """
    trained(launch(*HOST, script(tmp_path, code)))


@pytest.mark.parametrize(
    ("fault", "status", "message"),
    [
        ("abort", 7, "rank 1 aborted with status 7"),
        ("MPI_Init", 1, "rank 1 ended without calling MPI_Init"),
        ("MPI_Finalize", 1, "rank 1 ended without calling MPI_Finalize"),
    ],
)
def test_a_rank_that_leaves_the_others_waiting_ends_the_run(allreduce, fault, status, message):
    done = launch(*HOST, allreduce, fault)
    assert (done.returncode, message in done.stderr) == (status, True), done.stderr


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (None, "No such file"),
        ("int other;", "no PMIx_Get_version"),
        ('char *PMIx_Get_version(void) { return "PMIx 2.2.5"; }', 'its version is "PMIx 2.2.5"'),
    ],
)
def test_an_unusable_libpmix(tmp_path, source, message):
    library = tmp_path / "libpmix.so.2"
    if source:
        assert run("cc", "-shared", "-xc", "-", "-o", library, input=source).returncode == 0
    done = launch(*HOST, "true", env={"SHARDWELL_PMIX_LIB": str(library)})
    assert (done.returncode, message in done.stderr, "Install PMIx" in done.stderr) == (1, 1, 1)


def test_an_aborted_run_leaves_no_shared_memory(allreduce):
    before = set(Path("/dev/shm").glob("**/*_segment.*"))
    assert launch(*HOST, allreduce, "abort", env={"OMPI_MCA_btl": "self,vader"}).returncode == 7
    assert set(Path("/dev/shm").glob("**/*_segment.*")) <= before

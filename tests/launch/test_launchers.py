"""torchrun, Paddle's variables, several machines, and the grace period."""

import signal
import sys
from concurrent.futures import ThreadPoolExecutor
from subprocess import CompletedProcess

import pytest
from launching import TRAIN, counts_on, launch, trained
from network import network
from support import PATIENCE, SHARDWELL, background, free_address, script, shardwell

import shardwell as sw


def together(commands):
    """Runs each command with its variables, all at once, and joins what they did."""
    with ThreadPoolExecutor(len(commands)) as pool:
        done = list(pool.map(lambda it: launch(*it[0], env=it[1]), commands))
    out, errors = "".join(it.stdout for it in done), "".join(it.stderr for it in done)
    return CompletedProcess([], max(it.returncode for it in done), out, errors)


def paddle(servers, trainers, **more):
    """The variables of each role."""
    common = {
        "PADDLE_PSERVERS_IP_PORT_LIST": ",".join(servers),
        "PADDLE_TRAINERS_NUM": str(trainers),
        **more,
    }
    for host, port in (it.split(":") for it in servers):
        yield {**common, "TRAINING_ROLE": "PSERVER", "POD_IP": host, "PADDLE_PORT": port}
    for rank in range(trainers):
        yield {**common, "TRAINING_ROLE": "TRAINER", "PADDLE_TRAINER_ID": str(rank)}


def test_torchrun_workers_reach_a_standing_cluster(serve):
    first = serve("--servers", 2)
    serve("--join", first.address)
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", 4]
    master = ["--master-addr", "127.0.0.1", "--master-port", free_address().split(":")[1]]
    trained(launch(*torchrun, *master, TRAIN, env={"SHARDWELL_ADDRESS": first.address}))


def test_paddles_roles_have_the_data_of_the_last_run(tmp_path):
    def start(*arguments):
        roles = paddle([free_address(), free_address()], 1)
        return together([([SHARDWELL, "run", *arguments], env) for env in roles])

    counts_on(start, tmp_path)


def test_paddles_variables_start_the_roles():
    roles = paddle([free_address(), free_address()], 4)
    told = trained(together([([SHARDWELL, "run", TRAIN], env) for env in roles]))
    assert len(told[0]["addresses"]) == 2


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"TRAINING_ROLE": "HETER"}, "neither PSERVER nor TRAINER"),
        ({"PADDLE_PORT": "1"}, "not in PADDLE_PSERVERS_IP_PORT_LIST"),
        ({"PADDLE_TRAINERS_NUM": ""}, "has not set PADDLE_TRAINERS_NUM"),
        ({"PADDLE_PSERVERS_IP_PORT_LIST": "a"}, "not IP:PORT"),
        ({"TRAINING_ROLE": "TRAINER", "PADDLE_TRAINER_ID": "1"}, "not below"),
    ],
)
def test_wrong_paddle_variables(change, message):
    done = shardwell("run", TRAIN, env={**next(paddle([free_address()], 1)), **change})
    assert (done.returncode, message in done.stderr) == (2, True), done.stderr


def test_paddles_roles_on_three_machines_need_a_token():
    with network(3) as net:
        servers = [f"{net.address(machine)}:6170" for machine in (1, 2)]

        def commands(**more):
            roles = zip([1, 2, 0, 0, 1, 2], paddle(servers, 4, **more), strict=True)
            return [([*net.on(at), SHARDWELL, "run", TRAIN], env) for at, env in roles]

        assert together(commands()).stderr.count("SHARDWELL_TOKEN") == 6
        told = trained(together(commands(SHARDWELL_TOKEN="secret")))
    assert (told[3]["addresses"], told[3]["MASTER_ADDR"]) == (
        ["10.47.0.2", "10.47.0.3"],
        "10.47.0.1",
    )


@pytest.mark.parametrize("how", ["automatic", "--interface", "--advertise"])
def test_a_cluster_across_three_machines(how, tmp_path):
    step = {"SLURM_JOB_ID": "1", "SLURM_STEP_ID": "0", "SLURM_STEP_NUM_TASKS": "7"}
    with network(3) as net:
        # The leader's first address leads nowhere, as a container bridge's does.
        for change in ["link add dead0 up type bridge", "address add 10.48.0.1/24 dev dead0"]:
            assert launch(*net.on(0), "ip", *change.split()).returncode == 0
        commands = []
        for task in range(7):
            flags = {"--interface": [how, "eth0"], "--advertise": [how, net.address(task % 3)]}
            run = [SHARDWELL, "run", "--servers", 3, "--meet-in", tmp_path, *flags.get(how, [])]
            commands.append(([*net.on(task % 3), *run, TRAIN], {**step, "SLURM_PROCID": str(task)}))
        told = trained(together(commands))
    assert told[0]["addresses"] == ["10.47.0.1", "10.47.0.2", "10.47.0.3"]
    assert {it["MASTER_ADDR"] for it in told} == {"10.47.0.1"}


def test_on_one_machine_an_interface_is_listened_on():
    with network(1) as net:
        done = launch(*net.on(0), SHARDWELL, "run", "--interface", "eth0", TRAIN)
    assert trained(done, 1)[0]["addresses"] == ["10.47.0.1"]


def test_a_launcher_without_pmix_is_refused():
    done = shardwell("run", TRAIN, env={"PMI_SIZE": "4", "PMI_RANK": "0"})
    assert (done.returncode, "offers no PMIx" in done.stderr) == (2, True)


def test_after_sigterm_a_worker_saves_and_is_killed_when_its_grace_is_over(tmp_path):
    code = """
        import signal, time, shardwell as sw
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
        signal.signal(signal.SIGTERM, lambda *_: (job.save("last"), print("saved")))
        cluster = sw.connect()
        cluster.sparse_table("t", 1).assign([1], [[5]])
        job = cluster.job()
        print("ready")
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])
        while True:
            time.sleep(0.01)
    """
    with background(SHARDWELL, "run", "--grace", 4, script(tmp_path, code), cwd=tmp_path) as run:
        assert run.stdout.readline() == "[0] ready\n"
        run.terminate()
        assert (run.stdout.read(), run.wait(PATIENCE)) == ("[0] saved\n", 128 + signal.SIGKILL)
    assert sw.checkpoints(tmp_path / "last")[0].rows == 1

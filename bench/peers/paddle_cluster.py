"""One Paddle server and one trainer, in a network namespace that has only loopback."""

import contextlib
import os
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any

from ..table.workload import LR, ROWS, Ids, Rows
from .isolation import isolate

PORT = 36000


class Model:
    """The smallest program that pulls and pushes one sparse table, with a given gradient."""

    def __init__(self, dim: int, gradient: Rows) -> None:
        import paddle
        from paddle.distributed import fleet

        paddle.enable_static()
        fleet.init(is_collective=False)
        ids = paddle.static.data("ids", [-1, 1], "int64")
        attributes = paddle.ParamAttr(name="emb")
        self.output = paddle.static.nn.sparse_embedding(ids, [ROWS, dim], param_attr=attributes)
        # A variable that stays in the scope, so that no step pays for feeding the gradient.
        factors = paddle.static.create_global_var(
            list(gradient.shape), 0, "float32", True, name="g"
        )
        factors.stop_gradient = True
        loss = paddle.mean(self.output * factors)
        strategy = fleet.DistributedStrategy()
        strategy.a_sync = True
        table = strategy.strategy.downpour_table_param.add()
        table.table_name, table.table_class, table.shard_num = "emb", "MemorySparseTable", 10
        table.accessor.embedx_threshold = 0
        for part in (table.accessor.embed_sgd_param, table.accessor.embedx_sgd_param):
            part.name = "SparseAdaGradSGDRule"
            part.adagrad.learning_rate, part.adagrad.initial_range = LR, 0
        fleet.distributed_optimizer(paddle.optimizer.SGD(LR), strategy).minimize(loss)
        self.program = loss.block.program
        if os.environ["TRAINING_ROLE"] == "PSERVER":
            fleet.init_server()
            fleet.run_server()
            return
        self.executor = paddle.static.Executor(paddle.CPUPlace())
        self.executor.run(paddle.static.default_startup_program())
        paddle.static.global_scope().var("g").get_tensor().set(gradient, paddle.CPUPlace())
        fleet.init_worker()
        self.client = fleet.fleet._runtime_handle._worker

    def step(self, ids: Ids) -> None:
        self.executor.run(self.program, feed={"ids": ids.reshape(-1, 1)})

    def pull(self, ids: Ids) -> Rows:
        lookup = self.program.clone()
        block = lookup.global_block()
        for position in reversed(range(len(block.ops))):
            if block.ops[position].type != "distributed_lookup_table":
                block._remove_op(position)
        feed = {"ids": ids.reshape(-1, 1)}
        return self.executor.run(lookup, feed=feed, fetch_list=[self.output.name])[0]


def run(node: Callable[[], Any]) -> None:
    """Starts this program again as a server and as a trainer, each of which calls `node`."""
    command = [sys.executable, *sys.orig_argv[1:]]
    if "TRAINING_ROLE" in os.environ:
        node()
        os._exit(0)  # Paddle's own shutdown hangs.
    isolate()
    with child(command, "PSERVER", PORT) as server:
        wait_for_port(server)
        with child(command, "TRAINER", PORT + 1, SERVER_PID=str(server.pid)) as trainer:
            sys.exit(trainer.wait(timeout=800))


@contextlib.contextmanager
def child(command: list[str], role: str, port: int, **more: str) -> Iterator[subprocess.Popen]:
    variables = {
        "TRAINING_ROLE": role,
        "PADDLE_PSERVERS_IP_PORT_LIST": f"127.0.0.1:{PORT}",
        "PADDLE_TRAINER_ENDPOINTS": f"127.0.0.1:{PORT + 1}",
        "PADDLE_TRAINERS_NUM": "1",
        "PADDLE_TRAINER_ID": "0",
        "POD_IP": "127.0.0.1",
        "PADDLE_PORT": str(port),
        "PADDLE_WITH_GLOO": "0",
        "CPU_NUM": "1",
        "FLAGS_LAUNCH_BARRIER": "0",
    }
    with subprocess.Popen(command, env={**os.environ, **variables, **more}) as process:
        try:
            yield process
        finally:
            process.kill()


def wait_for_port(server: subprocess.Popen) -> None:
    deadline = time.monotonic() + 60
    while time.monotonic() < deadline and server.poll() is None:
        with socket.socket() as probe:
            if probe.connect_ex(("127.0.0.1", PORT)) == 0:
                return
        time.sleep(0.1)
    raise SystemExit(f"Paddle's server did not come up (exit status {server.poll()})")

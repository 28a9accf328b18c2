"""A tuned torch.distributed.rpc server: a preallocated array, no hashing, each id sent once."""

import os
import tempfile

import torch
from torch.distributed import rpc

from ..table.workload import EPS, LR, ROWS, Ids, Workload, report

STATE: dict[str, torch.Tensor] = {}


def create(dim: int) -> None:
    STATE.update(weights=torch.zeros(ROWS, dim), squares=torch.zeros(ROWS, dim))


def pull(ids: torch.Tensor) -> torch.Tensor:
    return STATE["weights"].index_select(0, ids)


def push(ids: torch.Tensor, gradient: torch.Tensor) -> None:
    squares = STATE["squares"].index_select(0, ids).addcmul_(gradient, gradient)
    STATE["squares"].index_copy_(0, ids, squares)
    rows = pull(ids).addcdiv_(gradient, squares.sqrt_().add_(EPS), value=-LR)
    STATE["weights"].index_copy_(0, ids, rows)


def join(name: str, rank: int, rendezvous: str) -> None:
    os.environ.update(GLOO_SOCKET_IFNAME="lo", TP_SOCKET_IFNAME="lo")
    torch.set_num_threads(1)
    # A file rendezvous opens no listener; uv and basic force TCP in place of shared memory.
    options = rpc.TensorPipeRpcBackendOptions(
        init_method=f"file://{rendezvous}",
        num_worker_threads=4,
        rpc_timeout=120,
        _transports=["uv"],
        _channels=["basic"],
    )
    rpc.init_rpc(name, rank=rank, world_size=2, rpc_backend_options=options)


def serve(rendezvous: str) -> None:
    join("server", 1, rendezvous)
    rpc.shutdown()


def train(work: Workload, server_pid: int) -> None:
    gradient = torch.from_numpy(work.gradient)
    rpc.rpc_sync("server", create, (work.dim,))

    def step(batch: Ids) -> None:
        ids, inverse = torch.unique(torch.from_numpy(batch), return_inverse=True)
        rows = rpc.rpc_sync("server", pull, (ids,)).requires_grad_()
        rows.index_select(0, inverse).backward(gradient)
        rpc.rpc_sync("server", push, (ids, rows.grad))

    timing = work.time(step, server_pid)
    rows = rpc.rpc_sync("server", pull, (torch.from_numpy(work.probes),)).numpy()
    report(**timing, error=work.adagrad_error(rows))


def main() -> None:
    work = Workload.from_arguments()
    with tempfile.TemporaryDirectory() as folder:
        rendezvous = os.path.join(folder, "rendezvous")
        spawn = torch.multiprocessing.get_context("spawn")
        server = spawn.Process(target=serve, args=(rendezvous,), daemon=True)
        server.start()
        join("trainer", 0, rendezvous)
        try:
            train(work, server.pid)
        finally:
            rpc.shutdown()
            server.join(10)


if __name__ == "__main__":
    main()

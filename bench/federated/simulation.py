"""`fl.simulate`, with clients that hand the model straight back: `MEGABYTES CLIENTS ROUNDS`."""

import sys
import time

from shardwell import federated as fl

from .workload import draw_model, report


def main(megabytes: float, clients: int, rounds: int) -> None:
    initial, ends = {str(at): it for at, it in enumerate(draw_model(megabytes))}, []
    fl.simulate(
        lambda task: task.submit(task.model, 1000),
        initial,
        clients=clients,
        min_clients=clients,
        rounds=rounds,
        on_round=lambda *_: ends.append(time.perf_counter()),
    )
    report(ends, 0)


if __name__ == "__main__":
    main(float(sys.argv[1]), *map(int, sys.argv[2:]))

"""Flower's simulation on Ray, with or without SecAgg+: `MEGABYTES CLIENTS ROUNDS secure|plain`."""

import os
import sys
import time
from typing import Any

from ..federated.workload import draw_model, drops_out, report
from .flower import QUIET
from .isolation import isolate

# By the number of clients: the shares of a secret, and those that give it. They are Shardwell's.
SHARES = {10: (10, 8), 100: (23, 9)}


def simulate(megabytes: float, clients: int, rounds: int, is_secure: bool) -> None:
    import numpy as np
    from flwr.client import ClientApp, NumPyClient
    from flwr.client.mod import secaggplus_mod
    from flwr.common import ndarrays_to_parameters, parameters_to_ndarrays
    from flwr.server import LegacyContext, ServerApp, ServerConfig, strategy
    from flwr.server.workflow import DefaultWorkflow, SecAggPlusWorkflow
    from flwr.simulation import run_simulation

    initial, ends = draw_model(megabytes), []

    class Echo(NumPyClient):
        def __init__(self, drops: bool) -> None:
            self.drops = drops

        def fit(self, parameters: list[Any], config: object) -> tuple[list[Any], int, dict]:
            if self.drops:
                raise ConnectionError("it drops out")
            return parameters, 1000, {}

    class Clocked(strategy.FedAvg):
        def aggregate_fit(self, server_round: int, results: list[Any], failures: list[Any]) -> Any:
            # SecAgg+ has made the mean already, and gives it once for each client.
            merged = super().aggregate_fit(server_round, results[:1] if is_secure else results, [])
            first = parameters_to_ndarrays(merged[0])[0]
            if len(results) >= 0.9 * clients and np.allclose(first, initial[0], atol=1e-3):
                ends.append(time.perf_counter())
            return merged

    def client(context: Any) -> Any:
        return Echo(is_secure and drops_out(context.node_config["partition-id"])).to_client()

    server = ServerApp()

    @server.main()
    def serve(grid: Any, context: Any) -> None:
        sizes = {
            "min_fit_clients": clients,
            "min_available_clients": clients,
            "fraction_evaluate": 0,
        }
        clocked = Clocked(initial_parameters=ndarrays_to_parameters(initial), **sizes)
        fit = SecAggPlusWorkflow(*SHARES[clients]) if is_secure else None
        DefaultWorkflow(fit)(grid, LegacyContext(context, ServerConfig(rounds), clocked))

    app = ClientApp(client, mods=[secaggplus_mod] if is_secure else [])
    ray = {"include_dashboard": False, "_node_ip_address": "127.0.0.1"}
    run_simulation(
        server,
        app,
        clients,
        backend_config={"client_resources": {"num_cpus": 1, "num_gpus": 0}, "init_args": ray},
    )
    if len(ends) < rounds:
        raise SystemExit("a round went wrong")
    report(ends, 0)


if __name__ == "__main__":
    isolate()
    os.environ.update(QUIET, FLWR_HOME=os.getcwd(), RAY_USAGE_STATS_ENABLED="0")
    simulate(float(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3]), sys.argv[4] == "secure")

"""Flower's FedAvg, with a process for each client: `MEGABYTES CLIENTS ROUNDS`."""

import os
import socket
import subprocess
import sys
import threading
import time
from typing import Any

from ..federated.workload import draw_model, peak_megabytes, report
from .isolation import isolate

ADDRESS = "127.0.0.1:8080"
QUIET = {"FLWR_TELEMETRY_ENABLED": "0", "FLWR_DISABLE_UPDATE_CHECK": "1", "FLWR_LOG_LEVEL": "ERROR"}


def echo() -> None:
    from flwr.client import NumPyClient, start_client

    class Echo(NumPyClient):
        def fit(self, parameters: list[Any], config: object) -> tuple[list[Any], int, dict]:
            return parameters, 1, {}

    start_client(server_address=ADDRESS, client=Echo().to_client(), insecure=True)


def serve(megabytes: int, clients: int, rounds: int) -> None:
    import numpy as np
    from flwr.common import ndarrays_to_parameters, parameters_to_ndarrays
    from flwr.server import ServerConfig, start_server, strategy

    initial, ends, children = draw_model(megabytes), [], []

    class Clocked(strategy.FedAvg):
        def aggregate_fit(self, server_round: int, results: list[Any], failures: list[Any]) -> Any:
            merged = super().aggregate_fit(server_round, results, failures)
            ends.append(time.perf_counter())
            if len(results) < clients or (
                server_round == rounds
                and not np.allclose(parameters_to_ndarrays(merged[0])[0], initial[0], atol=1e-5)
            ):
                raise SystemExit("the round went wrong")
            return merged

    def start_clients() -> None:
        for _ in range(600):
            with socket.socket() as probe:
                if probe.connect_ex(("127.0.0.1", 8080)) == 0:
                    break
            time.sleep(0.1)
        children.extend(
            subprocess.Popen([sys.executable, "-m", __spec__.name]) for _ in range(clients)
        )

    threading.Thread(target=start_clients, daemon=True).start()
    sizes = {"min_fit_clients": clients, "min_available_clients": clients, "fraction_evaluate": 0}
    try:
        start_server(
            server_address=ADDRESS,
            config=ServerConfig(num_rounds=rounds),
            strategy=Clocked(initial_parameters=ndarrays_to_parameters(initial), **sizes),
        )
        report(ends, peak_megabytes("self"))
    finally:
        for child in children:
            child.kill()


if __name__ == "__main__":
    isolate()
    os.environ.update(QUIET, FLWR_HOME=os.getcwd())
    serve(*map(int, sys.argv[1:])) if sys.argv[1:] else echo()

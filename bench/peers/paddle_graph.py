"""How long Paddle's graph server takes to load an edge file."""

import os
import subprocess
import sys
import time
from pathlib import Path

import numpy as np

from ..graph import workload as work
from ..table.workload import report
from .isolation import isolate
from .paddle_cluster import PORT, wait_for_port

SETUP = (f"127.0.0.1:{PORT}", 127, ["n"], ["n2n"], 0)


def main(folder: Path) -> None:
    from paddle.base import core

    with subprocess.Popen([sys.executable, "-m", __spec__.name, "serve"]) as server:
        try:
            wait_for_port(server)
            client = core.GraphPyClient()
            client.set_up(*SETUP)
            client.start_client()
            start = time.perf_counter()
            client.load_edge_file("n2n", str(folder / "plain.tsv"), False)
            seconds = time.perf_counter() - start
            sample = client.batch_sample_neighbors
            work.check(
                lambda ids, k: np.array(sample("n2n", ids.tolist(), k, False, False)[0][0]),
                *work.load(folder)[:2],
                False,
            )
        finally:
            server.kill()
    report(seconds=seconds)
    os._exit(0)  # Its client hangs at exit without its server.


if __name__ == "__main__":
    isolate()
    if sys.argv[1] == "serve":
        from paddle.base import core

        server = core.GraphPyServer()
        server.set_up(*SETUP)
        server.start_server(True)
    else:
        main(Path(sys.argv[1]))

"""The embedding layer on a server with a data folder, for so long that the disk must keep up."""

import tempfile
import time
from pathlib import Path

import numpy as np
import torch

import shardwell as sw

from ..driver import serving
from ..table.layer import train
from ..table.shapes import Layer
from ..table.workload import report
from .disk import log_end

# The batches are trained on so many times over.
EPOCHS = 5


def main() -> None:
    work = Layer.from_arguments()
    work.batches = np.concatenate([work.batches] * EPOCHS)
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder:
        flags = () if work.variant == "memory" else ("--data", folder, "--sync", work.variant)
        with serving(*flags) as server, sw.connect(server.address) as cluster:
            marks = []

            def mark() -> None:
                marks.append((time.perf_counter(), log_end(Path(folder)) if flags else 0))

            work.on_clock = mark
            figures = train(work, cluster, [server.pid])
            (start, before), (end, after) = marks[-2:]
            report(**figures, bytes_per_s=(after - before) / (end - start))


if __name__ == "__main__":
    main()

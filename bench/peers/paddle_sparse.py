"""Paddle's parameter server on the sparse workload, in its asynchronous mode."""

import os

import numpy as np

from ..table.workload import LR, Workload, report
from . import paddle_cluster


def train() -> None:
    work = Workload.from_arguments()
    model = paddle_cluster.Model(work.dim, work.gradient)
    timing = work.time(model.step, int(os.environ["SERVER_PID"]), finish=model.client.client_flush)
    # Paddle has an Adagrad of its own, and merges steps as it finds them queued. What is certain
    # is the first number of a row that was pushed once: one plain step on the mean loss.
    gradients, counts = map(sum, zip(*work.probe_gradients(), strict=True))
    once = counts[:, 0] == 1
    steps = model.pull(work.probes)[once, 0] * work.dim / -LR
    report(**timing, error=float(np.abs(steps - gradients[once, 0]).max()))


if __name__ == "__main__":
    paddle_cluster.run(train)

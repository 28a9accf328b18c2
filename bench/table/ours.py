"""Shardwell on the sparse workload: one server process, and this one as its client."""

import numpy as np

import shardwell as sw

from .trainer import Trainer
from .workload import Workload, report


def on_one_table(work: Workload, cluster: sw.Cluster, server: int) -> None:
    trainer = Trainer(cluster, work.gradient)

    if work.variant == "existing":
        trainer.make_rows(np.unique(work.batches))
    feed = trainer.ahead if work.variant in ("prefetch", "existing") else iter
    timing = work.time(trainer.step, server, feed)
    report(**timing, error=work.adagrad_error(trainer.table.pull(work.probes, missing="error")))


def main() -> None:
    work = Workload.from_arguments()
    servers, replicas = {"split": (2, 1), "replicated": (2, 2)}.get(work.variant, (1, 1))
    with sw.local_cluster(servers, replicas=replicas) as local, local.connect() as cluster:
        on_one_table(work, cluster, local.pids[0])


if __name__ == "__main__":
    main()

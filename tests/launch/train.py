"""Sync training with NumPy alone. Each rank prints what it was told, and the weights' digest."""

import hashlib
import json
import os
import sys

import numpy as np

import shardwell as sw

cluster = sw.connect()
table = cluster.sparse_table("rows", 4, optimizer=sw.Adagrad(lr=0.1))
dense = cluster.dense_table("dense", np.ones(4), optimizer=sw.Adam())
with cluster.job() as job:
    for number in range(10):
        ids = np.random.default_rng([number, job.rank]).integers(100, size=16)
        rows, weights = table.pull(ids), dense.pull()
        errors = rows @ weights - ids / 100
        with job.step() as step:
            step.push(table, ids, np.outer(errors, weights))
            step.push(dense, errors @ rows)
    bits = table.pull(range(100)).tobytes() + dense.pull().tobytes()
    status = cluster.status()
    job.barrier()
told = {
    "rank": job.rank,
    "size": job.size,
    "digest": hashlib.sha256(bits).hexdigest(),
    "addresses": sorted(it["address"].rpartition(":")[0] for it in status["servers"]),
    **{it: os.environ.get(it) for it in ("LOCAL_RANK", "MASTER_ADDR", "SLURMD_NODENAME")},
}
sys.stdout.write(json.dumps(told) + "\n")

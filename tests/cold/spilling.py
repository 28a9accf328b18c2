"""Tables that are several times as large as their servers' memory."""

import numpy as np
from support import wait_for

import shardwell as sw

BUDGET = "8MiB"
DIM, ROWS = 32, 60_000


def disks(cluster):
    return [it["disk"] for it in cluster.status()["servers"]]


def total(cluster, what):
    return sum(disk[what] for disk in disks(cluster) if disk)


def make(cluster, name="t", **settings):
    return cluster.sparse_table(name, DIM, **{"optimizer": sw.Adam(lr=0.1), **settings})


def load(table, rows=ROWS):
    for ids in np.array_split(np.arange(rows) * 7919 - 10**6, rows // 3000):
        table.push(ids, np.sin(ids[:, None] + np.arange(DIM)))
    return table


def train(table, steps, seed=0, rows=ROWS):
    """Each gradient depends on the row that was pulled, so one wrong read shows in the end."""
    random = np.random.default_rng(seed)
    for _ in range(steps):
        ids = (random.random(2000) ** 3 * rows * 1.05).astype(np.int64) * 7919 - 10**6
        table.push(ids, table.pull(ids) + random.standard_normal((len(ids), DIM), np.float32))
    return table


def bits(table):
    """The ids in order, and their rows."""
    ids, rows = map(np.concatenate, zip(*table.items(), strict=True))
    order = np.argsort(ids)
    return ids[order].tobytes(), rows[order].tobytes()


def twin(work):
    """What `work(cluster)` gives on a server that has everything in memory."""
    with sw.local_cluster() as local, local.connect() as cluster:
        return work(cluster)


def until_cold(cluster, rows):
    wait_for(lambda: total(cluster, "cold_rows") >= rows)


def damage(path):
    """Flips a bit in every record of the file."""
    data = np.fromfile(path, np.uint8)
    data[1 << 20 :: 61] ^= 4
    with path.open("r+b") as file:
        file.write(data.tobytes())

"""The embedding layer on Redis with `appendfsync everysec`: one MGET and one MSET a table, with the
pooling and Adagrad in NumPy."""

import contextlib
import subprocess
import tempfile
import time

import numpy as np
import redis

from ..driver import free_address
from ..table.shapes import Layer
from ..table.workload import EPS, LR, WARMUP, Ids, Rows, report

# It is slow enough for fewer steps to do.
STEPS = 8


def train(work: Layer, store: redis.Redis) -> dict[str, float]:
    gradient, empty = work.gradient, bytes(8 * work.dim)

    def read(table: int, ids: Ids) -> tuple[list[bytes], Rows]:
        keys = (ids + (table << 32)).view("V8").tolist()
        found = b"".join(row or empty for row in store.mget(keys))
        return keys, np.frombuffer(found, np.float32).reshape(len(ids), 2, work.dim).copy()

    def step(batch: Ids) -> None:
        for table, bags in enumerate(batch):
            ids, places = np.unique(bags, return_inverse=True)
            keys, rows = read(table, ids)
            rows[:, 0][places.reshape(bags.shape)].sum(1)
            summed = np.zeros((len(ids), work.dim), np.float32)
            columns = gradient[:, None, table * work.dim : (table + 1) * work.dim]
            np.add.at(summed, places.reshape(bags.shape), columns)
            rows[:, 1] += summed**2
            rows[:, 0] -= LR * summed / (np.sqrt(rows[:, 1]) + EPS)
            values = rows.reshape(len(ids), -1).view(f"V{len(empty)}").ravel().tolist()
            store.mset(dict(zip(keys, values, strict=True)))

    timing = work.time(step, work.batches)
    return {**timing, "error": work.error(lambda at, ids: read(at, ids)[1][:, 0])}


def main() -> None:
    work = Layer.from_arguments()
    work.batches = work.batches[: WARMUP + STEPS]
    host, port = free_address().split(":")
    with tempfile.TemporaryDirectory() as folder:
        command = ["redis-server", "--bind", host, "--port", port, "--dir", folder, "--save", ""]
        command += ["--appendonly", "yes", "--appendfsync", "everysec"]
        with subprocess.Popen(command, stdout=subprocess.DEVNULL) as server:
            try:
                store = redis.Redis(host, int(port))
                for _ in range(200):
                    with contextlib.suppress(redis.ConnectionError):
                        if store.ping():
                            break
                    time.sleep(0.05)
                report(**train(work, store))
            finally:
                server.kill()


if __name__ == "__main__":
    main()

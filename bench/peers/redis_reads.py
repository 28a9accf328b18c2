"""MGET through hiredis into an array, from whatever speaks the Redis protocol at an address.

The keys are made before the clock starts.
"""

import sys

import numpy as np
import redis
from redis.utils import HIREDIS_AVAILABLE

from ..serving.lookups import DIM, ROWS, TOKEN, draw_batches, key_of, rows_of, time_calls
from ..table.workload import Rows, report


def main() -> None:
    assert HIREDIS_AVAILABLE
    action, address = sys.argv[1:]
    host, port = address.split(":")
    store = redis.Redis(host, int(port), password=TOKEN)
    if action == "fill":
        for ids in np.array_split(np.arange(ROWS), 100):
            store.mset(dict(zip(map(key_of, ids.tolist()), map(bytes, rows_of(ids)), strict=True)))
        return report()

    def read(keys: list[bytes]) -> Rows:
        return np.frombuffer(b"".join(store.mget(keys)), np.float32).reshape(-1, DIM)

    batches = draw_batches()
    keys = [list(map(key_of, batch)) for batch in batches.tolist()]
    report(**time_calls(read, keys, batches[-1]))


if __name__ == "__main__":
    main()

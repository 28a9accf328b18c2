"""Followers, and ways to tell that they have caught up."""

import contextlib
import json
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from prometheus_client.parser import text_string_to_metric_families
from support import contents, counter, fetch, shardwell, wait_for

import shardwell as sw

IDS = np.arange(5000)
HTTP = ("--http", "127.0.0.1:0")


def status(server, **env):
    """Unlike a connection, it does not wait until the follower is ready."""
    done = shardwell("status", "--json", "--address", server.address, env=env)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def problems(server):
    return " ".join(status(server)["servers"][0]["problems"])


def metric(server, name, **labels):
    families = text_string_to_metric_families(fetch(f"{server.page}/metrics")[1])
    samples = [it for family in families for it in family.samples if it.name == f"shardwell_{name}"]
    return sum(it.value for it in samples if labels.items() <= it.labels.items())


def rows_sent(server):
    """The rows that followers have fetched from a server with a page."""
    return metric(server, "request_ids_total", kind="feed")


def catches_up(copy, table):
    """Waits until a follower has exactly a table's rows, and returns its handle to them."""
    wait_for(lambda: table.name in copy.tables())
    expected = contents(table)

    def is_same():
        with contextlib.suppress(sw.InvalidInputError):
            return contents(copy.sparse_table(table.name)) == expected

    wait_for(is_same)
    return copy.sparse_table(table.name)


def random_table(cluster, name="t", dim=8, ids=IDS, **settings):
    table = cluster.sparse_table(name, dim, **settings)
    table.assign(ids, np.random.default_rng(len(ids)).standard_normal((len(ids), dim), np.float32))
    return table


@contextlib.contextmanager
def watched(cluster, copy):
    """Trains a counter, and fails if a reader of `copy` meets a torn or an older row, or an error.

    It gives a function that waits until the reader has seen a push that is made from now on.
    """
    table = counter(cluster, dim=64)
    table.push(IDS, np.ones((len(IDS), 64)))
    served = catches_up(copy, table)
    ending, counts = threading.Event(), {"pushed": 1, "seen": 0}

    def push():
        while not ending.wait(0.005):
            table.push(IDS, np.ones((len(IDS), 64)))
            counts["pushed"] += 1

    def read():
        last = np.zeros(len(IDS))
        while not ending.wait(0.002):
            rows = -served.pull(IDS, missing="error")
            assert (rows == rows[:, :1]).all()
            assert (rows[:, 0] >= last).all()
            last = rows[:, 0]
            counts["seen"] = last.min()

    with ThreadPoolExecutor(2) as pool:
        running = [pool.submit(push), pool.submit(read)]

        def go_on():
            goal = counts["pushed"] + 2
            wait_for(lambda: counts["seen"] >= goal or any(it.done() for it in running))
            assert [it.result() for it in running if it.done()] == []

        try:
            go_on()
            yield go_on
            go_on()
        finally:
            ending.set()
        assert [it.result() for it in running] == [None, None]
    wait_for(lambda: (served.pull(IDS) == -counts["pushed"]).all())

"""Standing clusters on etcd, and a load whose every write is counted."""

import contextlib
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from support import Standing, counter, etcd, wait_for

import shardwell as sw

IDS = np.arange(5000)


def settled(cluster, servers):
    """The status, once that many servers answer and have all their copies."""

    def is_settled():
        status = cluster.status()
        busy = status["missing_copies"] or status["moving_slots"] or not status["ready"]
        serving = [it for it in status["servers"] if it["slots"] and it["role"] != "draining"]
        return not busy and len(status["servers"]) == len(serving) == servers and status

    return wait_for(is_settled)


def count_to_100(cluster, fault):
    """Pushes 1 to every row 100 times, with `fault` just before the 50th."""
    table = counter(cluster)
    for number in range(1, 101):
        if number == 50:
            fault()
        table.push(IDS, np.ones((len(IDS), 1)))
    assert (table.pull(IDS) == -100).all()
    return table


@contextlib.contextmanager
def load(connect, threads=2):
    """Pushes and reads back until the end. It then gives the updates `lost` and `doubled`."""
    ending, errors = threading.Event(), {"pushes": 0, "lost": 0, "doubled": 0}

    def work(number):
        with connect() as cluster:
            table, pushes = counter(cluster, f"load-{number}", dim=4), 0
            while not ending.is_set() and not (table.pull(IDS) != -pushes).any():
                table.push(IDS, np.ones((len(IDS), 4)))
                pushes += 1
                errors["pushes"] += 1
            return table.pull(IDS)[:, 0] + pushes

    with ThreadPoolExecutor(threads) as pool:
        running = [pool.submit(work, number) for number in range(threads)]

        def go_on():
            """Waits until the load has made some more pushes."""
            goal = errors["pushes"] + 2 * threads
            wait_for(lambda: errors["pushes"] >= goal or any(it.done() for it in running))
            assert [it.result() for it in running if it.done()] == []

        try:
            go_on()
            yield go_on, errors
        finally:
            ending.set()
            excess = np.concatenate([it.result() for it in running])
            errors.update(
                lost=int(excess.clip(min=0).sum()), doubled=int(-excess.clip(max=0).sum())
            )
    assert (errors["lost"], errors["doubled"]) == (0, 0)


class Fleet:
    """Servers that elect their coordinator, and a connection to them."""

    def __init__(self, folder, exits, servers=3, replicas=2):
        self.folder, self.exits, self.servers = folder, exits, []
        self.etcd = exits.enter_context(etcd(folder))
        self.flags = ["--etcd", self.etcd.url, "--servers", servers, "--replicas", replicas]
        for _ in range(servers):
            self.start()
        self.cluster = exits.enter_context(self.connect())

    def start(self, **options):
        log = self.folder / f"server-{len(self.servers)}.log"
        self.servers.append(Standing(log, *self.flags, "--storage", self.folder, **options))
        self.exits.callback(self.servers[-1].kill)
        return self.servers[-1]

    def restart_etcd(self):
        self.etcd = self.exits.enter_context(etcd(self.folder, url=self.etcd.url))

    def living(self):
        return [it for it in self.servers if it.process.poll() is None]

    @property
    def env(self):
        return {"SHARDWELL_ADDRESS": ",".join(it.address for it in self.living())}

    def connect(self):
        return sw.connect(self.env["SHARDWELL_ADDRESS"])

    def with_role(self, role):
        pid = next(it["pid"] for it in self.cluster.status()["servers"] if it["role"] == role)
        return next(it for it in self.living() if it.pid == pid)

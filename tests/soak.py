"""Random faults, one after another, on real servers and a real etcd under load: `make soak`."""

import argparse
import collections
import contextlib
import os
import random
import signal
import tempfile
import time
from pathlib import Path

import numpy as np
from fleet import IDS, Fleet, load, settled
from support import PATIENCE, counter, shardwell, stopped


def crash(fleet, server, chance):
    server.kill()
    fleet.start()


def crash_while_slots_move(fleet, server, chance):
    fleet.start()
    time.sleep(chance.random() * 0.1)
    server.kill()


def pause(fleet, server, chance):
    with stopped(server.pid):
        time.sleep(chance.random() * 6)


def terminate(fleet, server, chance):
    server.process.send_signal(signal.SIGTERM)
    assert server.process.wait(PATIENCE) == 0
    fleet.start(listen=server.address)


def drain(fleet, server, chance):
    fleet.start()
    done = shardwell("drain", server.address, env=fleet.env)
    assert (done.returncode, server.process.wait(PATIENCE)) == (0, 0), done.stderr


def etcd_outage(fleet, server, chance):
    fleet.etcd.kill()
    time.sleep(chance.random() * 4)
    fleet.restart_etcd()


def restart(fleet, server, chance):
    server.kill()
    time.sleep(chance.random() * 2)
    fleet.start(listen=server.address)


def restart_all(fleet, server, chance):
    servers = fleet.living()
    for each in servers:
        each.process.kill()
    for each in chance.sample(servers, len(servers)):
        each.kill()
        fleet.start(listen=each.address)
        time.sleep(chance.random())


FAULTS = [crash, crash, crash_while_slots_move, pause, terminate, drain, etcd_outage]
FAULTS += [restart, restart_all]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    given = parser.parse_args()
    chance, made = random.Random(given.seed), collections.Counter()
    folder = Path(tempfile.mkdtemp(prefix="shardwell-soak-"))
    print(f"the servers' logs are in {folder}")
    os.environ["XDG_STATE_HOME"] = str(folder)
    with contextlib.ExitStack() as exits:
        fleet = Fleet(folder, exits)
        with load(fleet.connect) as (go_on, figures), fleet.cluster.job() as job:
            table = counter(fleet.cluster)
            for number in range(given.faults):
                fault, server = chance.choice(FAULTS), chance.choice(fleet.living())
                print(number, fault.__name__, server.log.name, flush=True)
                fault(fleet, server, chance)
                with job.step() as step:
                    step.push(table, IDS, np.ones((len(IDS), 1)))
                settled(fleet.cluster, 3)
                go_on()
                made[fault.__name__] += 1
            assert (table.pull(IDS) == -given.faults).all()
    print(dict(made))
    print("{pushes} pushes; updates lost: {lost}; doubled: {doubled}".format(**figures))


if __name__ == "__main__":
    main()

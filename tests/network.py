"""Machines that are network namespaces, joined by a bridge in one more."""

import contextlib
import uuid

import pytest
from support import run


class Network:
    def __init__(self, name):
        self.name = name

    def address(self, machine):
        return f"10.47.0.{machine + 1}"

    def on(self, machine):
        """What to put before a command."""
        return ["ip", "netns", "exec", f"{self.name}-{machine}"]

    def plug(self, machine, state):
        ip("-n", f"{self.name}-hub", "link", "set", f"port{machine}", state)


def ip(*arguments):
    done = run("ip", *arguments)
    assert done.returncode == 0, done.stderr


@contextlib.contextmanager
def network(machines):
    net = Network(f"sw{uuid.uuid4().hex[:8]}")
    hub = f"{net.name}-hub"
    if run("sh", "-c", f"ip netns add {hub}").returncode != 0:
        pytest.skip("cannot make a network namespace, which takes root and iproute2")
    try:
        ip("-n", hub, "link", "add", "hub", "up", "type", "bridge")
        for machine in range(machines):
            name, port = f"{net.name}-{machine}", f"port{machine}"
            ip("netns", "add", name)
            ip("-n", hub, "link", "add", port, "type", "veth", "peer", "eth0", "netns", name)
            ip("-n", hub, "link", "set", port, "master", "hub", "up")
            ip("-n", name, "address", "add", f"{net.address(machine)}/24", "dev", "eth0")
            for link in ("lo", "eth0"):
                ip("-n", name, "link", "set", link, "up")
        yield net
    finally:
        for machine in [*range(machines), "hub"]:
            run("ip", "netns", "delete", f"{net.name}-{machine}")

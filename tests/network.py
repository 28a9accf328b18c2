"""Machines that are network namespaces, joined by a bridge in one more."""

import contextlib
import sys
import uuid

import pytest
from support import background, run

RECORD = """
import socket, sys
every_protocol = socket.htons(3)
tap = socket.socket(socket.AF_PACKET, socket.SOCK_RAW, every_protocol)
print("recording", flush=True)
with open(sys.argv[1], "wb", buffering=0) as file:
    while True:
        file.write(tap.recv(1 << 17))
"""


class Network:
    def __init__(self, name):
        self.name = name

    def address(self, machine):
        return f"10.47.0.{machine + 1}"

    def on(self, machine):
        """What to put before a command."""
        return ["ip", "netns", "exec", f"{self.name}-{machine}"]

    @contextlib.contextmanager
    def recorded(self, path):
        """Writes every packet that passes between the machines to a file."""
        command = ["ip", "netns", "exec", f"{self.name}-hub", sys.executable, "-c", RECORD, path]
        with background(*command) as recorder:
            assert recorder.stdout.readline() == "recording\n"
            yield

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

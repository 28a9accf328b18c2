"""A link with a rate and a delay between two network namespaces.

The kernel limits the rate. A process delays the packets, since many kernels lack `netem`.
"""

import contextlib
import fcntl
import multiprocessing
import os
import select
import struct
import subprocess
import time
from collections import deque
from collections.abc import Iterator

TUNSETIFF, IFF_TUN, IFF_NO_PI = 0x400454CA, 0x0001, 0x1000
# Large packets keep that process from taking a core.
MTU = 60_000


def shell(commands: str, pid: int | None = None) -> None:
    """In the network namespace of `pid`, or else in this one."""
    inside = [] if pid is None else ["nsenter", "--net", "--target", str(pid)]
    subprocess.run([*inside, "sh", "-ec", commands], check=True)


def device(name: str) -> int:
    file = os.open("/dev/net/tun", os.O_RDWR)
    fcntl.ioctl(file, TUNSETIFF, struct.pack("16sH22x", name.encode(), IFF_TUN | IFF_NO_PI))
    return file


def carry(ends: list[int], seconds: float, parent: int) -> None:
    others, packets = dict(zip(ends, ends[::-1], strict=True)), deque()
    while os.getppid() == parent:
        wait = max(0.0, packets[0][0] - time.perf_counter()) if packets else 1
        for end in select.select(ends, [], [], wait)[0]:
            packets.append((time.perf_counter() + seconds, others[end], os.read(end, MTU)))
        while packets and packets[0][0] <= time.perf_counter():
            os.write(*packets.popleft()[1:])


@contextlib.contextmanager
def wire(name: str, here: str, there: str, pid: int, bits: int, seconds: float) -> Iterator[None]:
    """From the address `here` in this namespace to `there` in that of `pid`, alike both ways."""
    ends = [device(name), device("eth0")]
    shell(f"ip link set eth0 netns {pid}")
    for link, own, peer, inside in (name, here, there, None), ("eth0", there, here, pid):
        shell(
            f"""ip address add {own} peer {peer} dev {link}; ip link set {link} mtu {MTU} up
            tc qdisc add dev {link} root tbf rate {bits} burst {2 * MTU} latency 200ms""",
            inside,
        )
    shell(f"ip link set lo up; ip route add default via {here}", pid)
    fork = multiprocessing.get_context("fork")
    carrier = fork.Process(target=carry, args=(ends, seconds, os.getpid()), daemon=True)
    carrier.start()
    try:
        yield
    finally:
        carrier.kill()

"""A server that says for ever that its slots have moved costs a call one timeout."""

import contextlib
import itertools
import struct
import time

import pytest
from frames import frame, message
from proxy import Proxy
from support import counter, dial

import shardwell as sw

TIMEOUT = 0.4
# Fields of a request, and of a reply.
DESCRIBE, FOR_A_SERVER, STATE = 4, {20, 21, 22, 23, 24, 30, 31}, 5
MOVED = frame(message(f1=message(f1=6, f2=b"the slots have moved")))


def read_frame(reader):
    """A frame's header, and all its bytes."""
    prefix = reader.read(12)
    header_bytes, payload_bytes = struct.unpack("<4xII", prefix)
    rest = reader.read(header_bytes + -(12 + header_bytes) % 64 + payload_bytes)
    return rest[:header_bytes], prefix + rest


def kind_of(header):
    """The number of the first field after the state's version, which is below 128 here."""
    low, high = header[2:4] if header[0] == 8 else header[:2]
    return (low if low < 128 else low & 127 | high << 7) >> 3


class Unsettled(Proxy):
    """Once it has a `delay`, it refuses all requests for slots, and has a newer map every time."""

    delay, state, refusals = None, b"", 0
    versions = itertools.count(50)

    def _relay(self, client):
        with (
            contextlib.suppress(OSError, struct.error),
            client,
            client.makefile("rb") as requests,
            dial(self.target) as server,
            server.makefile("rb") as replies,
        ):
            while True:
                header, request = read_frame(requests)
                if self.delay is not None and kind_of(header) in FOR_A_SERVER:
                    self.refusals += 1
                    time.sleep(self.delay)
                    reply = MOVED
                elif self.delay is not None and kind_of(header) == DESCRIBE:
                    # A message that is given twice is merged.
                    version = next(self.versions)
                    reply = frame(
                        self.state + message(f5=message(f2=version, f6=message(f1=version)))
                    )
                else:
                    server.sendall(request)
                    header, reply = read_frame(replies)
                    self.state = header if kind_of(header) == STATE else self.state
                client.sendall(reply)


CALLS = {
    "pull": lambda table, _: table.pull([1]),
    "push": lambda table, _: table.push([1], [[1]]),
    "items": lambda table, _: list(table.items()),
    "len": lambda table, _: len(table),
    "graph read": lambda _, graph: graph.degree([1]),
    "graph write": lambda _, graph: graph.add_nodes([1]),
}


@pytest.mark.parametrize("call", CALLS)
@pytest.mark.parametrize("delay", [TIMEOUT / 10, TIMEOUT * 0.7])
def test_all_attempts_share_one_timeout(serve, call, delay):
    with Unsettled(serve().address) as proxy, sw.connect(proxy.address, timeout=TIMEOUT) as cluster:
        table, graph = counter(cluster), cluster.graph("g")
        proxy.delay = delay
        with pytest.raises(sw.OutcomeUnknownError if call == "push" else sw.UnavailableError):
            CALLS[call](table, graph)
        assert 1 <= proxy.refusals <= TIMEOUT / delay + 1

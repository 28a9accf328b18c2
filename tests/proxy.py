"""A TCP proxy on loopback that records what passes, and can cut connections."""

import contextlib
import random
import select
import socket
import threading

from support import dial


class Proxy:
    """Cuts, with chance `cuts`, somewhere in each piece that it forwards either way."""

    def __init__(self, target=None, cuts=0.0, seed=0):
        self.target, self.cuts, self.random = target, cuts, random.Random(seed)
        self.cut_requests = self.cut_replies = 0
        self.sent, self.received_bytes = bytearray(), 0
        # Once it has passed this much on, every connection is cut.
        self.most_sent = float("inf")
        # Later requests are swallowed, and counted.
        self.requests_left, self.swallowed = float("inf"), 0
        self.generation, self.ends = 0, []
        # Nothing passes while somebody holds this.
        self.holding = threading.Lock()
        self.listener = socket.create_server(("127.0.0.1", 0))
        self.address = f"127.0.0.1:{self.listener.getsockname()[1]}"
        threading.Thread(target=self._accept, daemon=True).start()

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.refuse()

    def refuse(self, cut=False):
        """Refuses new connections, as a firewall does, and with `cut` ends the others."""
        for end in [self.listener, *(self.ends if cut else ())]:
            with contextlib.suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)
        self.listener.close()

    @property
    def requests(self):
        return self.sent.count(b"SHWL")

    def forget(self):
        """Swallows all that comes on the connections that there are, as a NAT does."""
        self.generation += 1

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                client, _ = self.listener.accept()
                threading.Thread(target=self._relay, args=(client,), daemon=True).start()

    def _relay(self, client):
        generation = self.generation
        with contextlib.suppress(OSError), client, dial(self.target) as server:
            self.ends += [client, server]
            for end in (client, server):
                end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while True:
                source = select.select([client, server], [], [])[0][0]
                sink = server if source is client else client
                if not (data := source.recv(1 << 20)) or len(self.sent) > self.most_sent:
                    return
                if generation < self.generation:
                    continue
                self.requests_left -= source is client
                if source is client and self.requests_left < 0:
                    self.swallowed += 1
                    continue
                with self.holding:
                    pass
                if self.random.random() < self.cuts:
                    self.cut_requests += source is client
                    self.cut_replies += source is server
                    # A whole request that arrives after its connection is gone is the hard case.
                    sink.sendall(
                        data[: self.random.choice([len(data), self.random.randrange(len(data))])]
                    )
                    return
                if source is client and not self.cuts:
                    self.sent += data
                self.received_bytes += len(data) * (source is server)
                sink.sendall(data)

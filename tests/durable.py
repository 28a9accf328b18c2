"""Servers with data folders, which a test can end and start again."""

import contextlib
import shutil

from support import Standing, contents, edges_of, free_address, wait_for

import shardwell as sw


class Node:
    """A `shardwell serve` that has the same address and folder whenever it is started."""

    def __init__(self, folder, *flags, **options):
        self.data, self.flags, self.options = folder, flags, options
        self.address, self.lives = free_address(), []

    def start(self, *flags):
        log = self.data.with_name(f"{self.data.name}-{len(self.lives)}.log")
        flags = "--data", self.data, *self.flags, *flags
        self.lives.append(Standing(log, *flags, listen=self.address, **self.options))
        return self

    def kill(self):
        self.lives[-1].kill()

    def restart(self):
        self.kill()
        self.start()

    @property
    def process(self):
        return self.lives[-1].process

    @property
    def log(self):
        return self.lives[-1].log.read_text()

    @property
    def segments(self):
        return sorted(self.data.glob("log/*.log"))

    def size(self):
        sizes = 0
        for path in self.segments:
            with contextlib.suppress(FileNotFoundError):
                sizes += path.stat().st_size
        return sizes

    def copy_data(self):
        return shutil.copytree(self.data, self.data.with_name(f"{self.data.name}-copy"))

    def put_back(self, copy):
        shutil.rmtree(self.data)
        copy.rename(self.data)

    def failure(self):
        """What it says as it gives up."""
        assert wait_for(lambda: self.process.poll()) == 1
        return self.log


def kill_all(nodes):
    for node in nodes:
        node.process.kill()
    for node in nodes:
        node.kill()


def flip_a_bit(path):
    damaged = bytearray(path.read_bytes())
    damaged[len(damaged) // 2] ^= 1
    path.write_bytes(damaged)


def everything(cluster):
    """All that a client can see of the sparse tables, of "dense", and of the graph "g"."""
    seen = {}
    for name in cluster.tables():
        if name == "g":
            graph = cluster.graph(name, in_edges=True)
            features = graph.features("x", sorted(graph.nodes()), default=0).tobytes()
            seen[name] = edges_of(graph), edges_of(graph, direction="in"), features
        elif name == "dense":
            seen[name] = cluster.dense_table(name).pull().tobytes()
        else:
            seen[name] = contents(cluster.sparse_table(name))
    return seen


def connect(nodes, **options):
    return sw.connect(",".join(node.address for node in nodes), **options)

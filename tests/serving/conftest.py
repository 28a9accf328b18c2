import contextlib

import pytest
from following import HTTP
from support import free_address

import shardwell as sw


@pytest.fixture
def exits():
    with contextlib.ExitStack() as exits:
        yield exits


@pytest.fixture
def connect(exits):
    return lambda server, **options: exits.enter_context(sw.connect(server.address, **options))


@pytest.fixture
def source(serve, tmp_path):
    return serve("--in-memory", "--storage", tmp_path, *HTTP)


@pytest.fixture
def trainer(source, connect):
    return connect(source)


@pytest.fixture
def follow(serve):
    """Starts a follower of a server, or of whatever else `--follow` takes."""

    def follow(source, *flags, **options):
        follower = serve("--follow", getattr(source, "address", source), *flags, **options)
        if "--resp" in flags:
            follower.resp = follower.process.stdout.readline().split()[-1]
        return follower

    return follow


@pytest.fixture
def split(follow):
    """Starts followers that split the rows. Each can `restart` after it was killed."""

    def split(source, count, *flags):
        addresses = [free_address() for _ in range(count)]

        def start(address):
            follower = follow(source, "--split", ",".join(addresses), *flags, listen=address)
            follower.restart = lambda: start(address)
            return follower

        return [start(it) for it in addresses]

    return split

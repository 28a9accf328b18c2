import pytest
from durable import Node


@pytest.fixture
def node(tmp_path):
    """Makes servers with data folders, and ends them after the test."""
    made = []

    def node(*flags, **options):
        made.append(Node(tmp_path / f"data-{len(made)}", "--storage", tmp_path, *flags, **options))
        return made[-1].start()

    yield node
    for life in (life for it in made for life in it.lives):
        life.kill()


@pytest.fixture
def nodes(node):
    """Makes a cluster whose first server coordinates."""

    def nodes(servers, replicas=1):
        first = node("--servers", servers, "--replicas", replicas)
        return [first, *(node("--join", first.address) for _ in range(servers - 1))]

    return nodes

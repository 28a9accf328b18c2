"""No number of tables and graphs, and no change of servers, harms the tables that there are."""

import contextlib
import itertools

import numpy as np
import pytest
from fleet import Fleet, settled
from proxy import Proxy
from support import contents, counter, fill, kill

import shardwell as sw


@pytest.mark.parametrize("has_etcd", [False, True])
def test_a_full_catalog_refuses_more_and_still_serves_saves_and_restores(tmp_path, has_etcd):
    with contextlib.ExitStack() as exits:
        if has_etcd:
            source = Fleet(tmp_path, exits, servers=2)
        else:
            source = exits.enter_context(sw.local_cluster(2))
        cluster = exits.enter_context(source.connect())
        counter(cluster).assign([1], [[5]])
        features = {f"{it:0254}": [1.0] for it in range(500)}

        def grow():
            for number in itertools.count():
                cluster.graph(f"g{number}").set_features(features, [1], node_type="n" * 250)

        with pytest.raises(sw.InvalidInputError, match=r"schemas .* over the limit"):
            grow()
        cluster.save(tmp_path / "saved")
        cluster.restore(tmp_path / "saved")
        with source.connect() as late:
            assert counter(late).pull([1]).item() == 5
            assert late.graph("g0").features(f"{0:0254}", [1], node_type="n" * 250) == [1]
        cluster.drop("g0")
        cluster.graph("other").set_features(features, [1], node_type="n" * 200)


def test_what_a_new_or_dropped_table_sends_does_not_grow_with_the_catalog(serve):
    with Proxy() as proxy:
        proxy.target = serve("--servers", 2, "--advertise", proxy.address).address
        serve("--join", proxy.address)
        cluster = sw.connect(proxy.address)

        def make(name):
            cluster._native.hold(name)
            cluster._open(name, {"dim": 1, "max_rows": 10}, temporary=True)

        for number in range(300):
            make(f"{number:0255}")
        before = len(proxy.sent) + proxy.received_bytes
        for name in "abcde":
            make(name)
            cluster.drop(name)
        assert len(proxy.sent) + proxy.received_bytes - before < 300 * 255


@pytest.mark.parametrize("replicas", [1, 2])
def test_a_table_within_max_rows_keeps_its_rows_when_the_servers_change(tmp_path, replicas):
    with sw.local_cluster(2, replicas=replicas) as local, local.connect() as cluster:
        table = counter(cluster)
        fill(table, 1000)
        rows = contents(table)
        cluster.sparse_table("counter", 1, max_rows=1000)
        cluster.save(tmp_path)
        changes = [(local.add_server, 3), (lambda: cluster.restore(tmp_path), 3)]
        changes += [(local.add_server, 4), (lambda: local.drain_server(1), 3)]
        changes += [(lambda: kill(local.pids[0]), 2)] * (replicas - 1)
        for change, servers in changes:
            change()
            settled(cluster, servers)
            table.add(range(1000), np.zeros((1000, 1)))
            assert contents(table) == rows
        fill(table, 5000, start=1000)
        assert 900 < len(table) <= 1000

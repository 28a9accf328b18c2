"""A primary that only seems dead answers no read with rows that another has changed."""

import numpy as np
from proxy import Proxy
from support import counter, free_address

import shardwell as sw


def test_a_primary_behind_a_firewall_gives_no_stale_read(serve):
    first, inner, ids = serve("--servers", 2, "--replicas", 2), free_address(), np.arange(64)
    with Proxy(inner) as front, Proxy(first.address) as uplink:
        serve("--join", uplink.address, "--advertise", front.address, listen=inner)
        with sw.connect(first.address) as reader:
            table = counter(reader)
            table.assign(ids, np.ones((64, 1)))
            front.refuse()
            uplink.refuse(cut=True)
            with sw.connect(first.address) as writer:
                counter(writer).assign(ids, np.full((64, 1), 2))
            # One at a time, since an answer from the other server may bring the new map.
            assert [table.pull([id]).item() for id in ids] == [2] * 64

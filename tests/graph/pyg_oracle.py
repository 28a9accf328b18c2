"""Runs PyG's own loaders, in an environment that has pyg-lib: `pyg_oracle.py CASES BATCHES`.

Data crosses as plain dicts, since the two sides have different versions of PyG and PyTorch.
"""

import sys

import torch
from torch_geometric import loader, sampler
from torch_geometric.data import Data, HeteroData


def to_plain(data):
    if isinstance(data, Data):
        return {None: dict(data._store)}
    typed = [*data.node_items(), *data.edge_items()]
    return {"": dict(data._global_store)} | {kind: dict(store) for kind, store in typed}


def from_plain(stores):
    if None in stores:
        return Data(**stores[None])
    data = HeteroData()
    for kind, store in stores.items():
        for name, value in store.items():
            (data[kind] if kind else data)[name] = value
    return data


def batches(module, data, name, options):
    torch.manual_seed(0)
    return [to_plain(it) for it in getattr(module, name)(data, **options)]


if __name__ == "__main__":
    # PyG sorts stably only above some size, below which a node's edges come in no set order.
    sampler.utils.index_sort = lambda index: index.sort(stable=True)
    graphs, cases = torch.load(sys.argv[1])
    found = [batches(loader, from_plain(graphs[at]), name, options) for at, name, options in cases]
    torch.save(found, sys.argv[2])

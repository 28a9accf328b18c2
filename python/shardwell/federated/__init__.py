"""Federated learning: `Cluster.federation` runs rounds, and each `Client` trains on its own data.

>>> from concurrent.futures import ThreadPoolExecutor
>>> import shardwell as sw
>>> from shardwell import federated as fl
>>> def train(token, value, examples):
...     for task in fl.Client(local.address, "f", token=token).tasks():
...         task.submit({"w": [value]}, examples=examples)
>>> with sw.local_cluster() as local, local.connect() as cluster, ThreadPoolExecutor() as pool:
...     federation = cluster.federation("f", {"w": [0.0]}, rounds=1, clients_per_round=2)
...     _ = pool.map(train, [federation.enroll("a"), federation.enroll("b")], [1, 5], [1, 3])
...     [round.counted for round in federation.rounds()], federation.model()["w"].tolist()
([['a', 'b']], [4.0])
"""

from ._client import Client, Task
from ._custom import Strategy, Update
from ._federation import Federation, Round, Score
from ._model import Model, load_model
from ._privacy import Privacy, Release, SecureAggregation
from ._selectors import Finish, Join, Oort, Random, Wait
from ._simulation import Simulation, simulate
from ._strategies import FedAdam, FedAvg, FedAvgM, FedBuff, FedProx, FedYogi, Median, TrimmedMean

__all__ = [
    "Client",
    "FedAdam",
    "FedAvg",
    "FedAvgM",
    "FedBuff",
    "FedProx",
    "FedYogi",
    "Federation",
    "Finish",
    "Join",
    "Median",
    "Model",
    "Oort",
    "Privacy",
    "Random",
    "Release",
    "Round",
    "Score",
    "SecureAggregation",
    "Simulation",
    "Strategy",
    "Task",
    "TrimmedMean",
    "Update",
    "Wait",
    "load_model",
    "simulate",
]

for _name in __all__:
    globals()[_name].__module__ = __name__

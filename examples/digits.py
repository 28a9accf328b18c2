"""Federated learning of handwritten digits, among client processes that each know a few of them.

    python examples/digits.py
    python examples/digits.py --strategy median --garbage 2

The digits are those of Alpaydin and Kaynak (1998), as scikit-learn ships them.
"""

import argparse
import multiprocessing
from collections.abc import Mapping

import numpy as np
import torch
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import shardwell as sw
from shardwell import federated as fl

Data = tuple[torch.Tensor, torch.Tensor]
CLIENTS = 10
STRATEGIES = {"fedavg": fl.FedAvg(), "fedadam": fl.FedAdam(), "median": fl.Median()}


def network(weights: Mapping[str, np.ndarray] | None = None) -> torch.nn.Module:
    made = torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.ReLU(), torch.nn.Linear(64, 10))
    if weights:
        made.load_state_dict({name: torch.from_numpy(it) for name, it in weights.items()})
    return made


def train(model: torch.nn.Module, data: Data, epochs: int) -> float:
    """Gives the mean loss."""
    optimizer, losses = torch.optim.SGD(model.parameters(), lr=0.2), []
    for _ in range(epochs):
        for batch in torch.randperm(len(data[0])).split(32):
            loss = torch.nn.functional.cross_entropy(model(data[0][batch]), data[1][batch])
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
    return float(np.mean(losses))


def accuracy(model: torch.nn.Module, data: Data) -> float:
    return (model(data[0]).argmax(1) == data[1]).float().mean().item()


def deal(data: Data) -> list[Data]:
    """Each digit is shared out by a Dirichlet(0.5) draw, so most of it goes to a few clients."""
    random = np.random.default_rng(0)
    shares = random.dirichlet([0.5] * CLIENTS, 10)
    owners = torch.tensor([random.choice(CLIENTS, p=shares[digit]) for digit in data[1].tolist()])
    return [(data[0][owners == it], data[1][owners == it]) for it in range(CLIENTS)]


def take_part(address: str, token: str, data: Data, seed: int, sends_garbage: bool) -> None:
    """All that runs on a client."""
    torch.manual_seed(seed)
    with fl.Client(address, "digits", token=token, info={"device_type": "cpu"}) as client:
        for task in client.tasks():
            model = network(task.model)
            loss, update = train(model, data, task.config["epochs"]), model.state_dict()
            if sends_garbage:
                update = {name: 100 * torch.randn_like(it) for name, it in update.items()}
            try:
                task.submit(update, examples=len(data[0]), metrics={"loss": loss})
            except sw.InvalidInputError as refusal:  # For one, if it missed the deadline.
                print(refusal)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rounds", type=int, default=60)
    parser.add_argument("--strategy", choices=STRATEGIES, default="fedavg")
    parser.add_argument("--garbage", type=int, default=0, help="how many clients send noise")
    flags = parser.parse_args()

    torch.manual_seed(0)
    torch.set_num_threads(1)
    images, labels = load_digits(return_X_y=True)
    split = train_test_split(np.float32(images / 16), labels, random_state=0, stratify=labels)
    training, test = (tuple(map(torch.from_numpy, split[at::2])) for at in (0, 1))
    initial = network().state_dict()
    train(central := network(), training, epochs=40)

    with sw.local_cluster() as local, local.connect() as cluster:
        federation = cluster.federation(
            "digits",
            initial,
            rounds=flags.rounds,
            clients_per_round=CLIENTS,
            strategy=STRATEGIES[flags.strategy],
            config={"epochs": 2},
        )
        for number, data in enumerate(deal(training)):
            given = (
                local.address,
                federation.enroll(f"client-{number}"),
                data,
                number,
                number < flags.garbage,
            )
            multiprocessing.get_context("fork").Process(
                target=take_part, args=given, daemon=True
            ).start()
        for round in federation.rounds():
            if round.number % 10 == 0:
                print(f"round {round.number}: loss {round.metrics['loss']:.3f}")
        final = network(federation.model())
    print(f"accuracy: {accuracy(final, test):.1%} federated, {accuracy(central, test):.1%} central")


if __name__ == "__main__":
    main()

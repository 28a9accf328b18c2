"""Federated learning of handwritten digits, among clients that each know a few of them.

    python examples/digits.py --secure
    python examples/digits.py --simulate --strategy median --garbage 2
    python examples/digits.py --simulate --strategy scaffold
    python examples/digits.py --simulate --personal --lora
    python examples/digits.py --simulate --clients 300 --rounds 12 --noise 1 --adaptive

The digits are those of Alpaydin and Kaynak (1998), as scikit-learn ships them.
"""

import argparse
import multiprocessing
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import shardwell as sw
from shardwell import federated as fl

Data = tuple[torch.Tensor, torch.Tensor]
LR = 0.2


class Network(torch.nn.Module):
    """With a `rank`, the first layer is frozen, and has an adapter (Hu et al., 2022)."""

    def __init__(self, rank: int = 0) -> None:
        super().__init__()
        self.body, self.head = torch.nn.Linear(64, 64), torch.nn.Linear(64, 10)
        self.body.requires_grad_(rank == 0)
        self.down = torch.nn.Parameter(torch.randn(64, rank) / 8)
        self.up = torch.nn.Parameter(torch.zeros(rank, 64))

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        return self.head((self.body(images) + images @ self.down @ self.up).relu())


def train(model: Network, data: Data, epochs: int, drift: dict[str, Any]) -> list[float]:
    """Gives each step's loss. `drift` is added to the gradients."""
    losses = []
    for _ in range(epochs):
        for batch in torch.randperm(len(data[0])).split(32):
            loss = torch.nn.functional.cross_entropy(model(data[0][batch]), data[1][batch])
            model.zero_grad()
            loss.backward()
            for name, it in model.named_parameters():
                if it.requires_grad:
                    it.data -= LR * (it.grad + drift.get(name, 0))
            losses.append(loss.item())
    return losses


def accuracy(model: Network, data: Data) -> float:
    return (model(data[0]).argmax(1) == data[1]).float().mean().item()


def deal(data: Data, clients: int) -> list[Data]:
    """Each digit is shared out by a Dirichlet(0.5) draw, so most of it goes to a few clients."""
    shares = np.random.default_rng(0).dirichlet([0.5] * clients, 10)
    random = np.random.default_rng(1)
    owners = torch.tensor([random.choice(clients, p=shares[digit]) for digit in data[1].tolist()])
    return [(data[0][owners == it], data[1][owners == it]) for it in range(clients)]


@dataclass
class Site:
    """All that runs on a client. A real one would have only its own data."""

    training: list[Data]
    test: list[Data]
    rank: int
    garbage: int

    def __call__(self, task: fl.Task) -> None:
        number, model = int(task.client), task.model.load_into(Network(self.rank))
        data = (self.test if task.is_evaluation else self.training)[number]
        if not (examples := len(data[0])):
            return
        if task.is_evaluation:
            task.score(examples, {"accuracy": accuracy(model, data)})
            return
        torch.manual_seed(1000 * task.round + number)
        # SCAFFOLD's control variates: the federation's, and this client's own.
        shared, own = task.extra, task.state
        drift = {name: torch.as_tensor(it - own.get(name, 0)) for name, it in shared.items()}
        losses, update = train(model, data, task.config["epochs"], drift), model.state_dict()
        moved = {name: (task.model[name] - update[name].numpy()) / LR for name in shared}
        extra = {name: it / len(losses) - shared[name] for name, it in moved.items()}
        if number < self.garbage:
            update = {name: 100 * torch.randn_like(it) for name, it in update.items()}
        if task.submit(update, examples, {"loss": np.mean(losses)}, extra=extra):
            own.update({name: own.get(name, 0) + it for name, it in extra.items()})


class Scaffold(fl.Strategy):
    """Corrects each client's steps for its drift from the others (Karimireddy et al., 2020)."""

    def __init__(self, clients: int) -> None:
        self.clients, self.control = clients, {}

    def extra(self, round: int, model: fl.Model) -> dict[str, np.ndarray]:
        return {name: self.control.get(name, np.zeros_like(it)) for name, it in model.items()}

    def aggregate(self, round: int, model: fl.Model, updates: Iterator[fl.Update]) -> Any:
        sums, count = dict.fromkeys(model, 0), 0
        for update in updates:
            count += 1
            for name in model:
                sums[name] += update.model[name]
                self.control[name] = self.control.get(name, 0) + update.extra[name] / self.clients
        return {name: it / count for name, it in sums.items()}

    def state_dict(self) -> dict[str, np.ndarray]:
        return self.control

    def load_state_dict(self, state: dict[str, np.ndarray]) -> None:
        self.control = state


def take_part(address: str, token: str, site: Site, secure: fl.SecureAggregation | None) -> None:
    with fl.Client(address, "digits", token=token, secure=secure) as client:
        client.run(site)


def settings_of(flags: argparse.Namespace) -> dict[str, Any]:
    strategies = {"fedavg": fl.FedAvg(), "fedadam": fl.FedAdam(), "median": fl.Median()}
    adaptive = {"clip_quantile": 0.5} if flags.adaptive else {}
    return {
        "rounds": flags.rounds,
        "clients_per_round": flags.clients,
        "strategy": strategies.get(flags.strategy) or Scaffold(flags.clients),
        "config": {"epochs": 2},
        "frozen": ["body.*"] if flags.lora else [],
        "personal": ["head.*"] if flags.personal else [],
        "secure": fl.SecureAggregation(flags.clients // 2) if flags.secure else None,
        "privacy": flags.noise
        and fl.Privacy(flags.noise, 1, 1e-3, max_epsilon=flags.max_epsilon, **adaptive),
        "checkpoint": flags.checkpoint,
    }


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add = parser.add_argument
    add("--rounds", type=int, default=60)
    add("--clients", type=int, default=10)
    add("--simulate", action="store_true", help="run the clients in this process")
    add("--strategy", choices=["fedavg", "fedadam", "median", "scaffold"], default="fedavg")
    add("--garbage", type=int, default=0, help="how many clients send noise")
    add("--secure", action="store_true", help="the coordinator sees only sums")
    add("--noise", type=float, help="differential privacy, with this multiplier")
    add("--max-epsilon", type=float, help="where a run with --noise ends")
    add("--adaptive", action="store_true", help="with --noise, clip at the median norm")
    add("--personal", action="store_true", help="each client keeps its own last layer")
    add("--lora", action="store_true", help="train an adapter for the frozen first layer")
    add("--checkpoint", help="a folder to save each round in, and to resume from")
    flags = parser.parse_args()
    if not flags.noise and (flags.adaptive or flags.max_epsilon or flags.noise == 0):
        parser.error("privacy needs a --noise above zero")
    return flags


def main() -> None:
    flags = parse()
    torch.manual_seed(0)
    torch.set_num_threads(1)
    images, labels = load_digits(return_X_y=True)
    split = train_test_split(np.float32(images / 16), labels, random_state=0, stratify=labels)
    training, test = (tuple(map(torch.from_numpy, split[at::2])) for at in (0, 1))
    site = Site(
        deal(training, flags.clients), deal(test, flags.clients), 8 * flags.lora, flags.garbage
    )
    initial, settings, scores = Network(site.rank).state_dict(), settings_of(flags), []
    train(central := Network(), training, 40, {})

    def report(round: fl.Round, federation: fl.Federation) -> None:
        if flags.noise:  # An evaluation would cost privacy too.
            print(f"round {round.number}: epsilon {round.epsilon:.2f}")
        elif round.number % 10 == 0 or round.number == flags.rounds:
            scores.append(federation.evaluate().metrics["accuracy"])
            print(
                f"round {round.number}: loss {round.metrics['loss']:.3f}, accuracy {scores[-1]:.3f}"
            )

    if flags.simulate:
        final = fl.simulate(site, initial, clients=flags.clients, on_round=report, **settings).model
    else:
        with sw.local_cluster() as local, local.connect() as cluster:
            federation = cluster.federation("digits", initial, **settings)
            for number in range(flags.clients):
                given = local.address, federation.enroll(str(number)), site, settings["secure"]
                fork = multiprocessing.get_context("fork")
                fork.Process(target=take_part, args=given, daemon=True).start()
            for round in federation.rounds():
                report(round, federation)
            final = federation.model()
    # Only the clients have the personal layers.
    score = (
        scores[-1]
        if flags.personal and scores
        else accuracy(final.load_into(Network(site.rank)), test)
    )
    print(f"accuracy: {score:.1%} federated, {accuracy(central, test):.1%} central")


if __name__ == "__main__":
    try:
        main()
    except sw.ShardwellError as error:
        raise SystemExit(f"error: {error}") from None

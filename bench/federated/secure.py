"""Secure rounds and simulations, beside Flower's."""

import time

from ..driver import measure, table

# 1M weights, and 10,000.
LARGE, SMALL = 4, 0.04


def secure_rounds() -> None:
    rows = []
    for clients, rounds, flowers in [(10, 21, 4), (100, 6, 2)]:
        plain, secure = (
            measure(None, "federated.ours", LARGE, clients, rounds, it)
            for it in ("plain", "secure")
        )
        flower = measure("flower", "peers.flower_simulation", LARGE, clients, flowers, "secure")
        ours, usual, theirs = (it["seconds"] for it in (secure, plain, flower))
        times = (
            f"{ours:.3f}",
            f"{usual:.3f} ({ours / usual:.1f}x)",
            f"{theirs:.1f} ({theirs / ours:.0f}x)",
        )
        rows.append([str(clients), *times, f"{secure['peak']:.0f}", f"{plain['peak']:.0f}"])
    header = ["clients", "secure", "plain", "Flower's SecAgg+", "peak MB, secure", "plain"]
    table("Seconds a round, with 1M weights:", header, rows)


def simulations() -> None:
    rows = []
    for name, *run in [
        ("Shardwell", None, "federated.simulation", SMALL, 1000, 3),
        ("Flower", "flower", "peers.flower_simulation", SMALL, 1000, 3, "plain"),
    ]:
        start = time.perf_counter()
        rows.append([name, f"{measure(*run)['seconds']:.2f}", f"{time.perf_counter() - start:.1f}"])
    table(
        "Simulating 1,000 clients with 10,000 weights, in seconds:",
        ["", "a round", "three, with the start"],
        rows,
    )


def main() -> None:
    secure_rounds()
    simulations()

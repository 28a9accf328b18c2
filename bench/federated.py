"""Federated rounds beside Flower's, and the coordinator's memory as clients and models grow."""

from .driver import measure, table, verdict


def main() -> None:
    flower, rows = measure("flower", "peers.flower", 10, 10, 11), []
    cases = [(10, 10, 11), (10, 100, 6), (100, 10, 6), (100, 100, 4), (1, 100, 11), (1, 1000, 11)]
    runs = {case[:2]: measure(None, "federated_ours", *case) for case in cases}
    faster, slower = (
        flower["seconds"] / runs[10, 10]["seconds"],
        runs[1, 1000]["seconds"] / runs[1, 100]["seconds"],
    )
    notes = {
        (10, 10): verdict(f"{faster:.1f}x as fast as Flower (target 5x)", faster >= 5),
        (1, 1000): verdict(f"{slower:.1f}x the time of 100 (target 12x)", slower <= 12),
    }
    for (megabytes, clients), run in runs.items():
        most = 8 * megabytes + 64 if megabytes > 1 else None
        peak = verdict(f"{run['peak']:.0f}", most is None or run["peak"] <= most)
        rows.append(
            [
                "Shardwell",
                str(megabytes),
                str(clients),
                f"{run['seconds']:.3f}",
                peak,
                str(most or ""),
                notes.get((megabytes, clients), ""),
            ]
        )
    rows.insert(
        0, ["Flower", "10", "10", f"{flower['seconds']:.3f}", f"{flower['peak']:.0f}", "", ""]
    )
    header = ["", "model, MB", "clients", "s a round", "peak MB", "target", ""]
    table("FedAvg, the median of the rounds after the first:", header, rows)

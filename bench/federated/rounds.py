"""Federated rounds beside Flower's, and the coordinator's memory as clients and models grow."""

from ..driver import measure, table


def main() -> None:
    flower = measure("flower", "peers.flower", 10, 10, 11)
    cases = [(10, 10, 11), (10, 100, 6), (100, 10, 6), (100, 100, 4), (1, 100, 11), (1, 1000, 11)]
    runs = {case[:2]: measure(None, "federated.ours", *case) for case in cases}
    faster = flower["seconds"] / runs[10, 10]["seconds"]
    slower = runs[1, 1000]["seconds"] / runs[1, 100]["seconds"]
    notes = {
        (10, 10): f"{faster:.1f}x as fast as Flower",
        (1, 1000): f"{slower:.1f}x the time of 100",
    }
    rows = [["Flower", "10", "10", f"{flower['seconds']:.3f}", f"{flower['peak']:.0f}", ""]]
    for case, run in runs.items():
        figures = [f"{run['seconds']:.3f}", f"{run['peak']:.0f}"]
        rows.append(["Shardwell", *map(str, case), *figures, notes.get(case, "")])
    header = ["", "model, MB", "clients", "s a round", "peak MB", ""]
    table("FedAvg, the median of the rounds after the first:", header, rows)

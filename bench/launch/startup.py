"""The time from `shardwell run` to every worker's first push."""

import statistics
import subprocess
import sys
import time
from pathlib import Path

from ..driver import table

WORKER = """
import time, shardwell as sw
sw.connect().sparse_table("t", 4, optimizer=sw.SGD()).push([1], [[1, 1, 1, 1]])
print(time.time())
"""
RUNS = 7


def until_last_line(*command: object) -> float:
    start = time.time()
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, check=True)
    return max(float(line.split()[-1]) for line in done.stdout.splitlines()) - start


def main() -> None:
    run, counts = [Path(sys.executable).with_name("shardwell"), "run", "--workers"], (1, 4, 16, 64)
    commands = [[sys.executable, "-c", "import numpy, time; print(time.time())"]]
    commands += [[*run, count, sys.executable, "-c", WORKER] for count in counts]
    laps = [[until_last_line(*command) for command in commands] for _ in range(RUNS)]
    bare, *times = (statistics.median(column) * 1000 for column in zip(*laps, strict=True))
    each = [it / count for it, count in zip(times, counts, strict=True)]
    table(
        f"From `shardwell run` to the last worker's first push, median of {RUNS} runs:",
        ["workers", *map(str, counts)],
        [
            ["ms", *(f"{it:.0f}" for it in times)],
            ["ms a worker", *(f"{it:.0f}" for it in each)],
        ],
    )
    print(f"\nOne worker takes {times[0] / bare:.1f} times the {bare:.0f} ms of `import numpy`.")

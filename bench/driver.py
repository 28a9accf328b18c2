"""Runs contenders in their own environments, and prints what they measured."""

import contextlib
import json
import os
import resource
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

ROOT = Path(__file__).resolve().parent.parent
# The allocator settings that suit PyTorch best. The peers get them; Shardwell runs without.
BEST_CASE = {
    "THP_MEM_ALLOC_ENABLE": "1",
    "MALLOC_MMAP_THRESHOLD_": "33554432",
    "MALLOC_TRIM_THRESHOLD_": "2000000000",
}


def measure(
    environment: str | None, module: str, *arguments: object, env: dict[str, str] | None = None
) -> dict[str, Any]:
    """Runs a module of this package in a fresh process, and gives the figures that it reports."""
    python = ROOT / ".venvs" / environment / "bin/python" if environment else sys.executable
    paths = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    variables = {**os.environ, "PYTHONPATH": paths, **(BEST_CASE if environment else env or {})}
    command = [str(python), "-m", f"bench.{module}", *map(str, arguments)]
    print(*command[2:], file=sys.stderr)
    with tempfile.TemporaryDirectory() as folder:
        done = subprocess.run(
            command, cwd=folder, env=variables, capture_output=True, text=True, timeout=900
        )
    for line in done.stdout.splitlines():
        if line.startswith("RESULT ") and done.returncode == 0:
            return json.loads(line.removeprefix("RESULT "))
    raise SystemExit(f"{module} failed with status {done.returncode}:\n{done.stderr[-3000:]}")


def take_turns(*works: Callable[[], object], rounds: int = 15) -> list[float]:
    """The median seconds of each. Taking turns spreads the machine's slow spells over all."""
    laps: list[list[float]] = [[] for _ in works]
    for _ in range(1 + rounds):
        for work, theirs in zip(works, laps, strict=True):
            start = time.perf_counter()
            work()
            theirs.append(time.perf_counter() - start)
    return [statistics.median(it[1:]) for it in laps]


def resident(pid: int | str, peak: bool = False) -> int:
    """A process's memory in bytes: now, or at its most."""
    status = Path(f"/proc/{pid}/status").read_text()
    return int(status.partition("VmHWM:" if peak else "VmRSS:")[2].split()[0]) * 1024


def allow_many_files() -> None:
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)


def free_address() -> str:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return f"127.0.0.1:{listener.getsockname()[1]}"


class Server(NamedTuple):
    address: str
    pid: int


@contextlib.contextmanager
def serving(*flags: object) -> Iterator[Server]:
    """A `shardwell serve` process, in memory unless it is given a data folder."""
    flags += () if "--data" in flags else ("--in-memory",)
    command = [sys.executable, "-m", "shardwell", "serve", "--listen", "127.0.0.1:0", *flags]
    options = {"stdout": subprocess.PIPE, "env": {**os.environ, "SHARDWELL_LOG": "error"}}
    with subprocess.Popen(list(map(str, command)), text=True, **options) as process:
        try:
            yield Server(process.stdout.readline().split()[-1], process.pid)
        finally:
            process.kill()


def table(title: str, header: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    """Prints a Markdown table."""
    print(f"\n{title}\n")
    for row in (header, ["---"] * len(header), *rows):
        print(f"| {' | '.join(row)} |")

"""`make bench`, or `make bench ONLY="sparse growth"` for some of it."""

import importlib
import sys

BENCHMARKS = (
    "sparse",
    "scale",
    "loopback",
    "costs",
    "growth",
    "checkpoints",
    "jobs",
    "graph",
    "launch",
    "replicas",
    "federated",
    "production",
    "endurance",
)

if unknown := set(sys.argv[1:]) - set(BENCHMARKS):
    raise SystemExit(f"no benchmark {', '.join(unknown)}; there are {', '.join(BENCHMARKS)}")
for name in sys.argv[1:] or BENCHMARKS:
    importlib.import_module(f"bench.{name}").main()
    sys.stdout.flush()

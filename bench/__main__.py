"""`make bench`, or `make bench ONLY="sparse growth"` for some of it."""

import importlib
import sys

# The names that `ONLY` takes, and their modules.
BENCHMARKS = {
    "tables": "table.many",
    "dlrm": "table.dlrm",
    "link": "transport.link",
    "sparse": "table.training",
    "scale": "cluster.scale",
    "loopback": "cluster.loopback",
    "costs": "cluster.costs",
    "growth": "table.growth",
    "checkpoints": "checkpoint.save_restore",
    "durable": "wal.training",
    "restart": "wal.restart",
    "cold": "cold.training",
    "space": "cold.space",
    "jobs": "job.steps",
    "graph": "graph.sampling",
    "pyg": "graph.temporal",
    "launch": "launch.startup",
    "replicas": "replication.replicas",
    "freshness": "serving.freshness",
    "lookups": "serving.reads",
    "federated": "federated.rounds",
    "secure": "federated.secure",
    "exports": "serving.exports",
    "search": "serving.search",
    "production": "cluster.production",
    "endurance": "table.endurance",
}

if unknown := set(sys.argv[1:]) - set(BENCHMARKS):
    raise SystemExit(f"no benchmark {', '.join(unknown)}; there are {', '.join(BENCHMARKS)}")
for name in sys.argv[1:] or BENCHMARKS:
    importlib.import_module(f"bench.{BENCHMARKS[name]}").main()
    sys.stdout.flush()

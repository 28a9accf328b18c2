"""Shardwell beside its peers, on the same inputs in the same run. See docs/benchmarks.md."""

import os
import tempfile

# Servers keep their default token there, and nothing may touch the real home folder. The processes
# that a benchmark starts inherit the folder.
if "BENCH_STATE_HOME" not in os.environ:
    _STATE = tempfile.TemporaryDirectory(prefix="shardwell-state-", ignore_cleanup_errors=True)
    os.environ["XDG_STATE_HOME"] = os.environ["BENCH_STATE_HOME"] = _STATE.name

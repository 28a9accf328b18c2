"""Shardwell beside its peers, on the same inputs in the same run. See docs/benchmarks.md."""

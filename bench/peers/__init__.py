"""The systems that Shardwell is measured against. Each runs in an environment of its own."""

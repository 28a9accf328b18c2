"""Training a table: throughput beside the peers, growth and endurance."""

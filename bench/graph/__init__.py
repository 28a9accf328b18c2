"""Loading and sampling a graph."""

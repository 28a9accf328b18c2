"""Training over a slow network."""

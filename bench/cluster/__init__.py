"""Measurements across features: scale, where the time goes, and production loads."""

"""Serving what was trained."""

"""Saves and restores."""

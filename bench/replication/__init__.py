"""Copies, failovers and moves."""

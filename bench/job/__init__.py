"""Steps among several workers."""

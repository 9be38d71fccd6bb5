"""Collectives between processes on bytes in host memory, and Python values encoded as bytes."""

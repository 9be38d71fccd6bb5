"""Sharded parameters, beside plain `jit` and PyTorch."""

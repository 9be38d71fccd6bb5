"""Checkpoints on Orbax."""

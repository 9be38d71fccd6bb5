"""The time of a dense training step, and of compiling it."""

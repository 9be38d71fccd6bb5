"""Splitting a function along the batch axis, over devices and micro-batches."""

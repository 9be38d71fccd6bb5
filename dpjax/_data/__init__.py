"""Batches: padding, order, placement and prefetch."""

"""Sparse embedding tables: row gradients, and lazy updates."""

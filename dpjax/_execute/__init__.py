"""Compiling a per-device function over a mesh, and running it over batches."""

"""Joining a job, the mesh, and what differs by back end and JAX version."""

"""The command line and the supervisor. Nothing here imports JAX."""

"""Starting jobs, calling their workers and reporting.

Nothing is imported here, because PyTorch's workers may run in a Python that has no JAX.
"""

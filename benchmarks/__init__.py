"""Benchmarks on real processes. Run them from the checkout: `python -m benchmarks.step`."""

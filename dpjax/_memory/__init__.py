"""Fitting a step into a device's memory: recomputing, tiling, and the search for a plan."""

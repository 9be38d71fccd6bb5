"""Ordering a GPU step so that its collectives overlap with compute."""

"""Gathers of arrays and objects."""

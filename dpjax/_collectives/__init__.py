"""Collectives inside compiled code."""

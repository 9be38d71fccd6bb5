"""Whole programs. This file lets the tests import them, whatever else is installed."""

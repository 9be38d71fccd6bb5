"""The step builder and its stages."""

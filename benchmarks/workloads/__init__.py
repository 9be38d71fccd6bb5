"""The models and data, alike for JAX and PyTorch."""

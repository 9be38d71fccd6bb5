"""The ways in which gradients are combined over devices."""

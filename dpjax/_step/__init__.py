"""The training step: plan, accumulate, reduce, update."""

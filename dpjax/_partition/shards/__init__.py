"""Running a loss or an optimizer on the shards of its parameters and its state."""

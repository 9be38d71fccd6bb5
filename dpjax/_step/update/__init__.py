"""From the global gradient to the next parameters and optimizer state."""

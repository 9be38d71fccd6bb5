"""What a step does, as planned and as compiled."""

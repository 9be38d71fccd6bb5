"""What can be said about GPUs without one: compiled schedules and a projection."""

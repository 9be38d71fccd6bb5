"""Finding the rank that keeps the others waiting."""

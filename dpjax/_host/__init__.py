"""The byte exchange between processes, and values carried on it."""

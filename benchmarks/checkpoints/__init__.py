"""How long a save holds training up."""

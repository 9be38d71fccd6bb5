"""Reading traced functions: what depends on what, and where the rows are."""

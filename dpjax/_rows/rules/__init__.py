"""How each operation can run on a part of the rows."""

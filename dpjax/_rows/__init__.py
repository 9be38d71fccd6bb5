"""Following the row axis through a traced function, and running it on a part of the rows."""

"""Finding the embedding tables that the user named, and their lookups in the traced loss."""

from collections.abc import Mapping, Sequence
from typing import Any

from dpjax._core.filters import no_such_path, slash_names, spellings
from dpjax._core.trees import Path, PyTree, by_path
from dpjax._embeddings.row_grads import NotOnlyLookedUp, find_sites, lookups_of


def find_tables(params: PyTree, names: Sequence[str]) -> dict[Path, str]:
    """The user's name for each table."""
    known, tables = {name: path for path, name in slash_names(params).items()}, {}
    for name in names:
        path = next((known[text] for text in spellings(name) if text in known), None)
        if path is None:
            raise no_such_path(
                "sparse", name, known, "Name each table by its keys, joined with '/'."
            )
        if not by_path(params)[path].ndim:
            raise ValueError(f"sparse names {name!r}, which is a scalar. Name a table of rows.")
        tables[path] = name
    return tables


def count_lookups(
    jaxpr: Any, args: tuple[PyTree, ...], tables: Mapping[Path, str]
) -> tuple[dict[Path, int], tuple[str, ...]]:
    """How many rows `jaxpr` looks up in each table, and a warning for each that it uses otherwise.

    The first of `args` is the parameters.
    """
    tables, notes = dict(tables), list[str]()
    while True:
        try:
            sites = find_sites(jaxpr, args, tables)
            counts = {p: sum(x.indices.size for x in lookups_of(sites, p)) for p in tables}
            return counts, tuple(notes)
        except NotOnlyLookedUp as why:
            notes.append(
                f"the table {tables.pop(why.path)!r} is {why.use}, so it gets a dense gradient "
                "and a dense update. For row updates, only look rows up in it: table[ids], "
                "jnp.take or an Embed layer. Otherwise leave it out of sparse."
            )

"""Finding the embedding tables that the user named, and their lookups in the traced loss."""

import difflib
from collections.abc import Mapping, Sequence
from typing import Any

import jax

from dpjax._core.trees import Path, PyTree, listing
from dpjax._embeddings.row_grads import NotOnlyLookedUp, find_sites, lookups_of


def _slash_name(keys: Sequence[Any]) -> str:
    """A leaf's keys as users write them: `embed/embedding`, without the box that Flax adds."""
    boxed = keys and str(keys[-1]) in (".value", "[.value]", "['.value']")
    return jax.tree_util.keystr(tuple(keys[:-1] if boxed else keys), simple=True, separator="/")


def find_tables(params: PyTree, names: Sequence[str]) -> dict[Path, str]:
    """The user's name for each table."""
    leaves = jax.tree.leaves_with_path(params) if names else []
    known, tables = {_slash_name(keys): (keys, x) for keys, x in leaves}, {}
    for name in names:
        found = known.get(name.strip("/"), known.get(name.removesuffix("/value")))
        if found is None:
            nearest = difflib.get_close_matches(name, known, n=5, cutoff=0)
            raise ValueError(
                f"sparse names {name!r}, which is no array in params. The nearest paths are:"
                f"{listing(nearest)}Name each table by its keys, joined with '/'."
            )
        if not found[1].ndim:
            raise ValueError(f"sparse names {name!r}, which is a scalar. Name a table of rows.")
        tables[jax.tree_util.keystr(found[0])] = name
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

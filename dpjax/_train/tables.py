"""Which parameters are embedding tables, and the form that each one's gradient takes."""

import dataclasses
import difflib
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from dpjax._collectives.sparse import SparseRows, dense_is_cheaper
from dpjax._loss.trace import Results, TracedLoss
from dpjax._train.lookups import Found, Table, Unfollowable, follow, lookups_of
from dpjax._trees import PyTree, listing
from dpjax._world.join import AXIS


def find_tables(params: PyTree, paths: Sequence[str]) -> dict[int, str]:
    """The path of each table, by its position among the leaves of `params`."""
    known: dict[str, int] = {}
    leaves = jax.tree.leaves_with_path(params) if paths else []
    for position, (keys, _) in enumerate(leaves):
        boxed = keys and str(keys[-1]) in (".value", "[.value]", "['.value']")  # By Flax.
        known[jax.tree_util.keystr(keys[:-1] if boxed else keys, simple=True, separator="/")] = (
            position
        )
    tables = {}
    for path in paths:
        number = known.get(path.strip("/"), known.get(path.removesuffix("/value")))
        if number is None:
            nearest = difflib.get_close_matches(path, known, n=5, cutoff=0)
            raise ValueError(
                f"sparse names {path!r}, which is no array in params. The nearest paths are:"
                f"{listing(nearest)}Name each table by its keys, joined with '/'."
            )
        if not leaves[number][1].ndim:
            raise ValueError(f"sparse names {path!r}, which is a scalar. Name a table of rows.")
        tables[number] = path
    return tables


@dataclasses.dataclass(frozen=True)
class Tables:
    """The tables whose lookups can be followed. All are updated lazily."""

    paths: dict[int, str]
    by_rows: tuple[int, ...]
    """Those whose gradients travel as rows. The others are small enough to travel whole."""
    zeros: Found
    """The shapes of the lookups in `by_rows`."""
    warnings: tuple[str, ...]
    """Why the other tables that the user named are not here."""


def follow_tables(
    loss: TracedLoss, paths: Sequence[str], args: tuple[PyTree, ...], accumulate: int
) -> Tables:
    tables, leaves = find_tables(args[0], paths), jax.tree.leaves(args)

    def lookups(numbers: Sequence[int]) -> Found:
        run = functools.partial(_follow, loss, numbers)
        return jax.eval_shape(lambda leaves: run(leaves, None)[1], leaves) if numbers else {}

    notes = []
    while True:
        try:
            found = lookups(list(tables))
            break
        except Unfollowable as why:
            notes.append(
                f"the table {tables.pop(why.number)!r} is {why.use}, so it gets a dense gradient "
                "and a dense update. For row updates, only look rows up in it: table[ids], "
                "jnp.take or an Embed layer. Otherwise leave it out of sparse."
            )
    times = accumulate * lax.axis_size(AXIS)
    counts = {n: sum(rows.indices.size for rows in lookups_of(found, n)) for n in tables}
    large = [n for n in tables if not dense_is_cheaper(len(leaves[n]), times * counts[n])]
    zeros = found if len(large) == len(tables) else lookups(large)
    return Tables(tables, tuple(large), zeros, tuple(notes))


def _follow(
    loss: TracedLoss, numbers: Sequence[int], leaves: Sequence[Any], zeros: Found | None
) -> tuple[list[Any], Found]:
    args = [Table(n, x) if n in numbers else x for n, x in enumerate(leaves)]
    return follow(loss.jaxpr, args, zeros)


def differentiate(
    loss: TracedLoss,
    tables: Tables,
    objective: Callable[[Results], jax.Array],
    params: PyTree,
    *rest: PyTree,
) -> tuple[PyTree, Results]:
    """The gradient of `objective(loss(...))`, with `SparseRows` for the tables in `by_rows`."""
    leaves, structure = jax.tree.flatten(params)
    dense = {n: x for n, x in enumerate(leaves) if n not in tables.by_rows}

    def run(dense: dict[int, jax.Array], zeros: Found) -> tuple[jax.Array, tuple[Results, Found]]:
        args = [dense.get(n, x) for n, x in enumerate(leaves)] + jax.tree.leaves(rest)
        outputs, found = _follow(loss, tables.by_rows, args, zeros)
        results = loss.unflatten(outputs)
        return objective(results), (results, found)

    zeros = jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), tables.zeros)
    gradient = jax.grad(run, argnums=(0, 1), has_aux=True, allow_int=True)
    (grads, nudges), (results, found) = gradient(dense, zeros)
    for n in tables.by_rows:
        table = leaves[n]
        indices = [rows.indices.ravel() for rows in lookups_of(found, n)]
        values = [rows.values.reshape(-1, *table.shape[1:]) for rows in lookups_of(nudges, n)]
        indices = indices or [jnp.zeros(0, jnp.int32)]
        values = values or [jnp.zeros((0, *table.shape[1:]), table.dtype)]
        grads[n] = SparseRows(jnp.concatenate(indices), jnp.concatenate(values), len(table))
    return structure.unflatten(grads[n] for n in range(len(leaves))), results

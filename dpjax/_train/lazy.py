"""Updating only the rows of a table that have a gradient, and their optimizer state."""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import optax

from dpjax._collectives.sparse import SparseRows, is_sparse
from dpjax._data.batch import on_rows
from dpjax._train.rowwise import row_owners
from dpjax._trees import PyTree

Update = Callable[[PyTree, PyTree, PyTree], tuple[PyTree, PyTree]]
"""(grads, params, opt_state) -> (params, opt_state)."""


def touched(rows: jax.Array) -> jax.Array:
    """Whether each row has a gradient. What only padding or a masked token looked up has none."""
    return (rows != 0).any(tuple(range(1, rows.ndim)))


def lazily(
    update: Update, plain: Update, optimizer: optax.GradientTransformation, paths: Mapping[int, str]
) -> Update:
    """`update`, shown only the tables' touched rows. `plain` is the optimizer's bare update."""

    def run(grads: PyTree, params: PyTree, opt_state: PyTree) -> tuple[PyTree, PyTree]:
        given = jax.tree.leaves(grads, is_sparse)
        grads = jax.tree.map(lambda g: g.values if is_sparse(g) else g, grads, is_leaf=is_sparse)
        rows = jax.tree.leaves(grads)
        owners = [n if n in paths else None for n in range(len(given))]
        owners += row_owners(optimizer, plain, params, paths, {n: len(rows[n]) for n in paths})
        old, structure = jax.tree.flatten((params, opt_state))
        seen = [x if n is None else _take(x, given[n]) for x, n in zip(old, owners, strict=True)]
        new = jax.tree.leaves(update(grads, *structure.unflatten(seen)))
        moves = {n: touched(rows[n]) for n in paths}
        return structure.unflatten(
            y if n is None else _put(x, y, given[n], moves[n])
            for x, y, n in zip(old, new, owners, strict=True)
        )

    return run


def _take(x: jax.Array, grad: Any) -> jax.Array:
    return x.at[grad.indices].get(mode="clip") if is_sparse(grad) else x


def _put(
    x: jax.Array, rows: jax.Array, grad: SparseRows | jax.Array, moves: jax.Array
) -> jax.Array:
    if not isinstance(grad, SparseRows):
        return jnp.where(on_rows(moves, x), rows, x)
    return x.at[jnp.where(moves, grad.indices, len(x))].set(rows, mode="drop")

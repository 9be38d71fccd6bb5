"""Updating only the rows of a table that have a gradient, and their optimizer state.

Those rows are gathered from the table and from each leaf of the state that has the table's rows.
The optimizer runs on them as if they were the whole table, and the results are scattered back.
"""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import optax

from dpjax._collectives.sparse_rows import SparseRows, is_sparse
from dpjax._core.trees import Path, PyTree, by_path, from_paths
from dpjax._data.batch import on_rows
from dpjax._embeddings.cpu_cache import after_loading, chunk_rows, in_chunks
from dpjax._embeddings.optimizer_check import check_optimizer

ApplyGradients = Callable[[PyTree, PyTree, PyTree], tuple[PyTree, PyTree]]
"""(grads, params, opt_state) -> (params, opt_state)."""


def touched(rows: jax.Array) -> jax.Array:
    """Whether each row has a gradient. What only padding or a masked token looked up has none."""
    return (rows != 0).any(tuple(range(1, rows.ndim)))


def lazily(
    guarded: ApplyGradients,
    plain: ApplyGradients,
    optimizer: optax.GradientTransformation,
    tables: Mapping[Path, str],
    gpu: bool,
) -> ApplyGradients:
    """`guarded`, shown only the tables' touched rows. `plain` is the optimizer's bare update."""

    def run(grads: PyTree, params: PyTree, opt_state: PyTree) -> tuple[PyTree, PyTree]:
        given = by_path(grads, is_sparse)
        counts = {path: len(_values(given[path])) for path in tables}
        chunks = {} if gpu else {p: size for p in tables if (size := chunk_rows(given[p]))}
        of_state, divisible = check_optimizer(optimizer, plain, params, tables, counts, chunks)
        leaves = by_path((params, opt_state))
        of_params = [path if path in tables else None for path in given]
        owners = dict(zip(leaves, of_params + of_state, strict=True))

        def apply(old: dict[Path, Any], given: dict[Path, Any]) -> dict[Path, Any]:
            of = {path: given[table] for path, table in owners.items() if table is not None}
            seen = old | {path: _take(old[path], grad) for path, grad in of.items()}
            rows = from_paths(params, {path: _values(grad) for path, grad in given.items()})
            new = jax.tree.leaves(guarded(rows, *from_paths((params, opt_state), seen)))
            return {
                path: _put(old[path], x, of[path]) if path in of else x
                for path, x in zip(leaves, new, strict=True)
            }

        # XLA drops what is not used of each `apply`.
        new = apply(leaves, given)
        for table in chunks if divisible else ():

            def part(own: dict[Path, Any], rows: SparseRows, table: Path = table) -> PyTree:
                new = apply(leaves | own, given | {table: rows})
                return {path: new[path] for path in own}

            own = {path: x for path, x in leaves.items() if owners[path] == table}
            new |= in_chunks(part, own, given[table], chunks[table])
        return from_paths((params, opt_state), new)

    return run


def _values(grad: Any) -> jax.Array:
    return grad.values if is_sparse(grad) else grad


def _take(x: jax.Array, grad: Any) -> jax.Array:
    if not is_sparse(grad):
        return x
    return x.at[after_loading(grad.indices, x, grad.indices)].get(mode="clip")


def _put(x: jax.Array, rows: jax.Array, grad: SparseRows | jax.Array) -> jax.Array:
    moves = touched(_values(grad))
    if not isinstance(grad, SparseRows):
        return jnp.where(on_rows(moves, x), rows, x)
    return x.at[jnp.where(moves, grad.indices, len(x))].set(rows, mode="drop")

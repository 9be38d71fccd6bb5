"""Updating only the rows of a table that have a gradient, and their optimizer state.

Those rows are gathered from the table and from each leaf of the state that has the table's rows.
The optimizer runs on them as if they were the whole table, and the results are scattered back.

Of a sharded table, each device takes the rows that it owns, and has padding in place of the others.
The optimizer sees those as the shards of one array.
"""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import optax

from dpjax._collectives.groups import Groups
from dpjax._collectives.shards import Shard, is_shard, whole_shapes
from dpjax._collectives.sparse_rows import SparseRows, is_sparse
from dpjax._core.trees import Path, PyTree, by_path, from_paths
from dpjax._data.batch import on_rows
from dpjax._embeddings.cpu_cache import after_loading, chunk_rows, in_chunks
from dpjax._embeddings.optimizer_check import check_optimizer
from dpjax._partition.shards.optimizer import ApplyGradients


def touched(rows: jax.Array) -> jax.Array:
    """Whether each row has a gradient. What only padding or a masked token looked up has none."""
    return (rows != 0).any(tuple(range(1, rows.ndim)))


def lazily(
    guarded: ApplyGradients,
    plain: ApplyGradients,
    optimizer: optax.GradientTransformation,
    tables: Mapping[Path, str],
    chunked: bool,
) -> ApplyGradients:
    """`guarded`, shown only the tables' touched rows. `plain` is the optimizer's bare update."""

    def run(grads: PyTree, params: PyTree, opt_state: PyTree) -> tuple[PyTree, PyTree]:
        given, stored = by_path(grads, _is_node), by_path(params, is_shard)
        given |= {path: owned_rows(given[path], stored[path]) for path in tables}
        counts = {path: _seen(given[path], stored[path]).shape[0] for path in tables}
        chunks = {p: size for p in tables if chunked and (size := chunk_rows(given[p]))}
        like = whole_shapes(params)
        of_state, divisible = check_optimizer(optimizer, plain, like, tables, counts, chunks)
        leaves = by_path((params, opt_state), is_shard)
        structure = jax.tree.structure((params, opt_state), is_shard)
        of_params = [path if path in tables else None for path in given]
        owners = dict(zip(leaves, of_params + of_state, strict=True))

        def apply(old: dict[Path, Any], given: dict[Path, Any]) -> dict[Path, Any]:
            of = {path: given[table] for path, table in owners.items() if table is not None}
            seen = old | {path: _take(old[path], grad) for path, grad in of.items()}
            rows = from_paths(like, {p: _seen(grad, stored[p]) for p, grad in given.items()})
            new = guarded(rows, *structure.unflatten(seen[path] for path in leaves))
            return {
                path: _put(old[path], x, of[path]) if path in of else x
                for path, x in zip(leaves, jax.tree.leaves(new, is_shard), strict=True)
            }

        # XLA drops what is not used of each `apply`.
        new = apply(leaves, given)
        for table in chunks if divisible else ():

            def part(own: dict[Path, Any], rows: SparseRows, table: Path = table) -> PyTree:
                new = apply(leaves | own, given | {table: rows})
                return {path: new[path] for path in own}

            own = {path: x for path, x in leaves.items() if owners[path] == table}
            new |= in_chunks(part, own, given[table], chunks[table])
        return structure.unflatten(new[path] for path in leaves)

    return run


def _is_node(x: Any) -> bool:
    return is_sparse(x) or is_shard(x)


def owned_rows(grad: Any, table: Any) -> Any:
    """A sharded table's gradient, cut to this device's rows and numbered from the first one."""
    if not (is_sparse(grad) and is_shard(table)):
        return grad
    owned = len(table.data)
    indices = grad.indices - owned * Groups(table.shape[0] // owned).place()
    is_own = (indices >= 0) & (indices < owned)
    values = jnp.where(on_rows(is_own, grad.values), grad.values, 0)
    return SparseRows(jnp.where(is_own, indices, owned), values, owned)


def _as_shard(rows: jax.Array, like: Any) -> Any:
    if not is_shard(like):
        return rows
    return Shard(rows, (like.shape[0] // len(like.data) * len(rows), *rows.shape[1:]), 0)


def _seen(grad: Any, table: Any) -> Any:
    """The gradient that the optimizer sees."""
    return _as_shard(grad.values, table) if is_sparse(grad) else grad


def _take(x: Any, grad: Any) -> Any:
    if not is_sparse(grad):
        return x
    data = x.data if is_shard(x) else x
    return _as_shard(data.at[after_loading(grad.indices, data, grad.indices)].get(mode="clip"), x)


def _put(x: Any, rows: Any, grad: Any) -> Any:
    if is_shard(x):
        own = grad.data if is_shard(grad) else grad
        return dataclasses.replace(x, data=_put(x.data, rows.data, own))
    if not is_sparse(grad):
        return jnp.where(on_rows(touched(grad), x), rows, x)
    return x.at[jnp.where(touched(grad.values), grad.indices, len(x))].set(rows, mode="drop")

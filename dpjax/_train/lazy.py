"""Updating only the rows of a table that have a gradient, and their optimizer state."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import lax

from dpjax._collectives.sparse import SparseRows, is_sparse
from dpjax._data.batch import on_rows
from dpjax._train.cache import after_loading
from dpjax._train.rowwise import read_optimizer
from dpjax._trees import PyTree

Leaves = dict[int, Any]
"""By their position in a tree."""
Update = Callable[[PyTree, PyTree, PyTree], tuple[PyTree, PyTree]]
"""(grads, params, opt_state) -> (params, opt_state)."""

# On the CPU, rows are updated this many bytes at a time: they are written back while still in the
# cache, and the loop stops where the padding starts. A GPU would wait for the host in each round.
_CHUNK_BYTES = 64 << 10


def touched(rows: jax.Array) -> jax.Array:
    """Whether each row has a gradient. What only padding or a masked token looked up has none."""
    return (rows != 0).any(tuple(range(1, rows.ndim)))


def lazily(
    update: Update,
    plain: Update,
    optimizer: optax.GradientTransformation,
    paths: Mapping[int, str],
    gpu: bool,
) -> Update:
    """`update`, shown only the tables' touched rows. `plain` is the optimizer's bare update."""

    def run(grads: PyTree, params: PyTree, opt_state: PyTree) -> tuple[PyTree, PyTree]:
        given = dict(enumerate(jax.tree.leaves(grads, is_sparse)))
        counts = {n: len(_values(given[n])) for n in paths}
        chunks = {} if gpu else {n: size for n in paths if (size := _chunk(given[n]))}
        of_state, divisible = read_optimizer(optimizer, plain, params, paths, counts, chunks)
        owners = [n if n in paths else None for n in given] + of_state
        leaves, structure = jax.tree.flatten((params, opt_state))

        def apply(old: Leaves, given: Leaves) -> Leaves:
            pairs = list(zip(old.values(), owners, strict=True))
            seen = [x if n is None else _take(x, given[n]) for x, n in pairs]
            rows = jax.tree.structure(params).unflatten(map(_values, given.values()))
            new = jax.tree.leaves(update(rows, *structure.unflatten(seen)))
            return {
                i: new[i] if n is None else _put(x, new[i], given[n])
                for i, (x, n) in enumerate(pairs)
            }

        # XLA drops what is not used of each `apply`.
        old = dict(enumerate(leaves))
        new = apply(old, given)
        for n in chunks if divisible else ():

            def part(own: Leaves, rows: SparseRows, n: int = n) -> Leaves:
                new = apply(old | own, given | {n: rows})
                return {i: new[i] for i in own}

            own = {i: x for i, x in old.items() if owners[i] == n}
            new |= _in_chunks(part, own, given[n], chunks[n])
        return structure.unflatten(new.values())

    return run


def _chunk(grad: Any) -> int:
    """The rows in a chunk, or 0 where a loop is not worth its cost."""
    if not is_sparse(grad) or not grad.values.size:
        return 0
    size = max(2, _CHUNK_BYTES // grad.values[0].nbytes)
    return size if len(grad.values) > 4 * size else 0


def _in_chunks(
    part: Callable[[Leaves, SparseRows], Leaves], own: Leaves, grad: SparseRows, size: int
) -> Leaves:
    def body(i: jax.Array, own: Leaves) -> Leaves:
        start = jnp.minimum(i * size, len(grad.indices) - size)
        rows = jax.tree.map(lambda x: lax.dynamic_slice_in_dim(x, start, size), grad)
        fresh = start + jnp.arange(size) >= i * size  # The last chunk may reach back.
        indices = jnp.where(fresh, rows.indices, grad.num_rows)
        return part(own, dataclasses.replace(rows, indices=indices))

    count = (grad.indices < grad.num_rows).sum()  # Padding comes last.
    return lax.fori_loop(0, -(-count // size), body, own)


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

"""Two ways to make scattered rows of a table fit the CPU's cache. GPUs use neither.

The update runs in chunks, so that rows are written back while they are still in the cache, and rows
are prefetched before a gather. `benchmarks.step.ablations` measures what each gains.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from dpjax._collectives.sparse_rows import SparseRows, is_sparse
from dpjax._core.trees import PyTree

_CHUNK_BYTES = 64 << 10
_LINE_BYTES = 64
_LONGEST_ROW_BYTES = 1 << 10  # The hardware sees the rest of a longer row coming.
_MOST_BYTES = 2 << 20  # More would push the first rows out again.


def after_loading(indices: jax.Array, table: jax.Array, rows: jax.Array) -> jax.Array:
    """Returns `indices` unchanged, but only once `rows` of `table` are in the cache.

    XLA's gather waits for memory one row at a time. Reading a single number from each cache line
    keeps many loads in flight, and the two passes together take half as long.
    """
    row_bytes = table.shape[-1] * table.dtype.itemsize
    short = table.ndim == 2 and _LINE_BYTES < row_bytes <= _LONGEST_ROW_BYTES
    if not short or not 0 < rows.size * row_bytes <= _MOST_BYTES:
        return indices

    def load(table: jax.Array, rows: jax.Array, indices: jax.Array) -> jax.Array:
        columns = np.arange(0, table.shape[1], _LINE_BYTES // table.dtype.itemsize)
        loaded = table.at[rows.reshape(-1, 1), columns[None]].get(mode="clip")
        first = lax.optimization_barrier(loaded)[0, 0].real
        # Always false. XLA cannot prove that, so it keeps the loads.
        never = (first > 1) & (first < 0)
        return jnp.where(never, jnp.zeros_like(indices), indices)

    return lax.platform_dependent(
        lax.stop_gradient(table), rows, indices, cpu=load, default=lambda *args: args[2]
    )


def chunk_rows(grad: Any) -> int:
    """The rows in a chunk, or 0 where a loop is not worth its cost."""
    if not is_sparse(grad) or not grad.values.size:
        return 0
    size = max(2, _CHUNK_BYTES // grad.values[0].nbytes)
    return size if len(grad.values) > 4 * size else 0


def in_chunks(
    part: Callable[[PyTree, SparseRows], PyTree], own: PyTree, grad: SparseRows, size: int
) -> PyTree:
    """Applies `part` chunk by chunk, up to the padding. A GPU would stall in every round."""

    def body(i: jax.Array, own: PyTree) -> PyTree:
        start = jnp.minimum(i * size, len(grad.indices) - size)
        rows = jax.tree.map(lambda x: lax.dynamic_slice_in_dim(x, start, size), grad)
        fresh = start + jnp.arange(size) >= i * size  # The last chunk may reach back.
        indices = jnp.where(fresh, rows.indices, grad.num_rows)
        return part(own, dataclasses.replace(rows, indices=indices))

    count = (grad.indices < grad.num_rows).sum()  # Padding comes last.
    return lax.fori_loop(0, -(-count // size), body, own)

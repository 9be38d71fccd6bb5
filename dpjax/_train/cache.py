"""Bringing scattered rows of a table into the CPU's cache before they are read."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

_LINE_BYTES = 64
_LONGEST_ROW_BYTES = 1 << 10  # The hardware sees the rest of a longer row coming.
_MOST_BYTES = 2 << 20  # More would push the first rows out again.


def after_loading(indices: jax.Array, table: jax.Array, rows: jax.Array) -> jax.Array:
    """`indices` as they are, but not before `rows` of `table` are in the cache.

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
        never = (first > 1) & (first < 0)  # XLA does not see that, so it keeps the loads.
        return jnp.where(never, jnp.zeros_like(indices), indices)

    return lax.platform_dependent(
        lax.stop_gradient(table), rows, indices, cpu=load, default=lambda *args: args[2]
    )

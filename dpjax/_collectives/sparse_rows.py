"""Sparse rows of a large array, such as an embedding table's gradient, and their all-reduce.

A batch touches few of a table's rows, so all-reducing the dense gradient would send mostly zeros.
Instead each device *merges* its rows, by adding those with the same index. The distinct rows are
all-gathered (`ragged.py`) and merged again, in the same order on every device. A table that is
small next to the batch is all-reduced densely after all.

Shapes are static, so unused entries are *padding*: they have the index `num_rows`, which scatters
drop. A row's *slot* is the position of its index among the sorted, distinct indices.
"""

import dataclasses
from collections.abc import Callable, Hashable
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from dpjax._collectives.all_reduce import all_reduce
from dpjax._collectives.ragged import all_gather_ragged, checks_vma
from dpjax._core.checks import check_count, narrow
from dpjax._core.dtypes import accumulation_dtype, is_inexact


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class SparseRows:
    """Some rows of an array of shape `[num_rows, ...]` that is zero elsewhere. It is a pytree.

    Attributes:
        indices: One integer for each row. Duplicates add, and `num_rows` marks padding. As in JAX,
            a negative index counts from the end, and one out of range is dropped.
        values: The rows, along the first axis.
        num_rows: The length of the whole array.

    Example:
        >>> dpjax.SparseRows(np.array([2, 2, 3]), np.array([1, 4, 9]), 3).to_dense().tolist()
        [0, 0, 5]
    """

    indices: jax.Array
    values: jax.Array
    num_rows: int = dataclasses.field(metadata={"static": True})

    def to_dense(self) -> jax.Array:
        """The whole array."""
        rows = _checked(self)
        return _scatter_add(rows.values, rows.indices, rows.num_rows).astype(rows.values.dtype)


def is_sparse(node: Any) -> bool:
    return isinstance(node, SparseRows)


def map_values(fn: Callable[[jax.Array], jax.Array], x: Any) -> Any:
    """`fn` on the arrays in `x`, or on the values of `SparseRows`."""
    return dataclasses.replace(x, values=fn(x.values)) if is_sparse(x) else jax.tree.map(fn, x)


def dense_is_cheaper(num_rows: int, rows_over_devices: int) -> bool:
    """Whether a dense all-reduce is cheaper than gathering rows.

    It needs no sort, so it wins while the table has up to twice the number of gathered rows.
    """
    return num_rows <= 2 * rows_over_devices


def sparse_all_reduce(
    rows: SparseRows, axis: Hashable, op: Literal["sum", "mean"] = "sum"
) -> SparseRows:
    """The sum or mean of every device's `rows`, bit-identical on all of them.

    Use it inside `shard_map` or `pmap`. Each device sends each distinct row once. The result has
    distinct indices in rising order, then padding with zero values.

    Example:
        >>> def mean(indices):
        ...     rows = dpjax.SparseRows(indices, jnp.ones(2), 3)
        ...     return dpjax.sparse_all_reduce(rows, "i", "mean").to_dense()
        >>> jax.pmap(mean, "i")(np.array([[0, 1], [0, 2]]))[0].tolist()
        [1.0, 0.5, 0.5]
    """
    if op not in ("sum", "mean"):
        raise ValueError(f"op={op!r} is not valid. Pass 'sum' or 'mean'.")
    rows, devices = _checked(rows), lax.axis_size(axis)
    if op == "mean" and not is_inexact(rows.values):
        raise TypeError(f"rows.values is {rows.values.dtype}. Convert it to floats for a mean.")
    if not len(rows.indices):
        return rows
    if dense_is_cheaper(rows.num_rows, devices * len(rows.indices)):
        parts = (rows.values, jnp.ones(len(rows.indices)))
        dense = [_scatter_add(x, rows.indices, rows.num_rows) for x in parts]
        total, hits = all_reduce(dense, axis)
        result = from_dense(total, hits > 0)
    else:
        result = _merge(rows)
        result = _gather_and_merge(result, axis) if devices > 1 or checks_vma(axis) else result
    values = result.values / devices if op == "mean" else result.values
    return dataclasses.replace(result, values=values.astype(rows.values.dtype))


def from_dense(array: jax.Array, keep: jax.Array) -> SparseRows:
    indices = jnp.flatnonzero(keep, size=len(array), fill_value=len(array)).astype(jnp.int32)
    return SparseRows(indices, array.at[indices].get(mode="fill", fill_value=0), len(array))


def _checked(rows: SparseRows) -> SparseRows:
    """`rows` with every index an int32 from 0 to `num_rows`."""
    num_rows = check_count("num_rows", rows.num_rows)
    indices, values = (
        x if isinstance(x, jax.Array) else jnp.asarray(narrow(name, np.asarray(x)))
        for name, x in (("indices", rows.indices), ("values", rows.values))
    )
    if indices.ndim != 1 or indices.shape != values.shape[:1]:
        raise ValueError(
            f"SparseRows has indices of shape {indices.shape} and values of shape {values.shape}. "
            "Pass one flat index for each row of values."
        )
    if is_inexact(indices) and indices.size:
        raise TypeError(f"SparseRows has indices of dtype {indices.dtype}. Pass integers.")
    if num_rows >= 2**31 - 1:
        raise ValueError(f"num_rows={num_rows} is beyond 32-bit indices. Split the table.")
    indices = as_row_numbers(indices, -num_rows - 1, num_rows)
    indices = jnp.where(indices < 0, indices + num_rows, indices)
    return SparseRows(jnp.where(indices < 0, num_rows, indices), values, num_rows)


def as_row_numbers(indices: jax.Array, low: int, high: int) -> jax.Array:
    """Integers of any dtype, clipped and as int32."""
    if indices.dtype.itemsize < 4:
        indices = indices.astype(jnp.int32)
    signed = jnp.issubdtype(indices.dtype, jnp.signedinteger)
    return jnp.clip(indices, low if signed else 0, high).astype(jnp.int32)


def _scatter_add(values: jax.Array, slots: jax.Array, length: int) -> jax.Array:
    values = values.astype(accumulation_dtype(values.dtype))
    zeros = jnp.zeros_like(values, shape=(length, *values.shape[1:]))
    return zeros.at[slots].add(values, mode="drop")


def distinct_indices(indices: jax.Array, num_rows: int) -> tuple[jax.Array, jax.Array]:
    """The distinct indices, sorted and padded, and each index's slot among them."""
    ordered, order = lax.sort_key_val(indices, jnp.arange(len(indices)), is_stable=False)
    slots = jnp.cumsum(ordered != jnp.concatenate([ordered[:1], ordered[:-1]]))
    slots = jnp.where(ordered < num_rows, slots, len(indices))
    distinct = jnp.full_like(indices, num_rows).at[slots].set(ordered, mode="drop")
    return distinct, jnp.zeros_like(slots).at[order].set(slots, unique_indices=True)


def _merge(rows: SparseRows) -> SparseRows:
    distinct, slots = distinct_indices(rows.indices, rows.num_rows)
    return SparseRows(distinct, _scatter_add(rows.values, slots, len(slots)), rows.num_rows)


def _gather_and_merge(own: SparseRows, axis: Hashable) -> SparseRows:
    count = (own.indices < own.num_rows).sum()
    method: Any = "sum" if checks_vma(axis) else "auto"  # The result must be typed as replicated.
    gathered = all_gather_ragged((own.indices, own.values), count, axis, method=method)
    indices, values = gathered.values
    indices = jnp.where(jnp.arange(len(indices)) < gathered.total, indices, own.num_rows)
    distinct, slots = distinct_indices(indices, own.num_rows)

    # One device's rows at a time. In one scatter a GPU would add duplicates in any order, and
    # replicas would drift apart in the last bit.
    def add(device: jax.Array, total: jax.Array) -> jax.Array:
        where, rows = (
            lax.dynamic_slice_in_dim(x, gathered.offsets[device], len(own.indices))
            for x in (slots, values)
        )
        where = jnp.where(jnp.arange(len(where)) < gathered.sizes[device], where, len(total))
        return total.at[where].add(rows, mode="drop")

    total = lax.fori_loop(0, len(gathered.sizes), add, jnp.zeros_like(values))
    return SparseRows(distinct, total, own.num_rows)

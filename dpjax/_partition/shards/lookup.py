"""Looking up rows of a sharded table, without gathering it.

Each device sends its distinct ids to the devices that own those rows, and gets the rows back. The
gradient goes the other way. How many ids go to one owner depends on the data, and a buffer for the
worst case would be as many times too large as there are owners. So they travel in *rounds* of a
fixed size, until every device has all of its rows.

A table that is cut along another axis needs no rounds: every device has a part of every row.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend import core

from dpjax._collectives.groups import Groups
from dpjax._collectives.sparse_rows import as_row_numbers, distinct_indices
from dpjax._core.dtypes import accumulation_dtype, is_floating
from dpjax._core.topology import AXIS, link_of, traced_platform
from dpjax._jaxpr.atoms import shape_of
from dpjax._jaxpr.interpret import bind
from dpjax._partition.shards.gather import moved
from dpjax._partition.shards.weights import Weight, summed_across

Fetch = Callable[[jax.Array], jax.Array]
"""A function from sorted, distinct ids, padded with the table's length, to their rows."""


def look_up(eqn: core.JaxprEqn, table: Weight, indices: list[Any], fetch: Fetch) -> Any:
    """The equation's result if it reads few rows of `table`, and otherwise None."""
    length, params = table.shape[0], eqn.params

    def is_few(count: int) -> bool:
        return is_floating(table) and not table.is_padded and 2 * count + table.groups.size < length

    if eqn.primitive is lax.gather_p:
        dims, count = params["dimension_numbers"], math.prod(shape_of(eqn.invars[1])[:-1])
        by_row = 0 in dims.start_index_map and not dims.operand_batching_dims
        if by_row and params["slice_sizes"][0] == 1 and is_few(count):
            return _gather(eqn, length, indices[0], fetch)
        return None
    if eqn.primitive not in (lax.slice_p, lax.dynamic_slice_p):
        return None
    count, *row = shape_of(eqn.outvars[0])
    if tuple(row) != table.shape[1:] or not (count and is_few(count)):
        return None
    if eqn.primitive is lax.dynamic_slice_p:
        start, stride = as_row_numbers(jnp.asarray(indices[0]), 0, length - count), 1
    else:
        start, stride = params["start_indices"][0], (params["strides"] or [1])[0]
    return fetch(start + stride * jnp.arange(count, dtype=jnp.int32))


def _gather(eqn: core.JaxprEqn, length: int, indices: jax.Array, fetch: Fetch) -> jax.Array:
    """The same operation on a small table, which holds only the rows that are needed."""
    column = eqn.params["dimension_numbers"].start_index_map.index(0)
    indices = as_row_numbers(indices, -1, max(shape_of(eqn.invars[0])))
    ids = indices[..., column]
    # The small table starts and ends as the large one does, so ids out of range do the same in it.
    wanted = jnp.append(jnp.clip(ids, 0, length - 1), jnp.array([0, length - 1], jnp.int32))
    distinct, slots = distinct_indices(wanted, length)
    rows = fetch(distinct)
    rows = jnp.concatenate([rows, rows[slots[-1:]]])
    own = slots[:-2].reshape(ids.shape).astype(jnp.int32)
    own = jnp.where(ids < 0, -1, jnp.where(ids < length, own, len(rows)))
    return bind(eqn, [rows, indices.at[..., column].set(own)])[0]


def fetch_rows(table: Weight, ids: jax.Array) -> jax.Array:
    """The table's rows at `ids`, which are as a `Fetch` takes them.

    The rows for padding are zero.
    """
    with jax.named_scope("dpjax_lookup"):
        return _from_owners(table, ids) if table.dim == 0 else _from_all(table, ids)


def _from_all(table: Weight, ids: jax.Array) -> jax.Array:
    within = table.groups.within
    everyone = lax.all_gather(ids, tiled=True, **within)
    data = summed_across(table.data, table.groups)
    parts = data.at[everyone].get(mode="fill", fill_value=0).astype(table.wire)
    rows = lax.all_to_all(parts, split_axis=0, concat_axis=table.dim, tiled=True, **within)
    return rows.astype(table.dtype)


def round_size(ids: int, row_bytes: int, shards: int) -> int:
    """How many rows go to each owner in one round."""
    link, even = link_of(traced_platform(), shards), ids / shards
    # A round should outlast its latency. With a margin, evenly spread ids need only one.
    worth = 4 * link.latency * link.bandwidth / (shards * row_bytes)
    return math.ceil(min(max(worth, even / 8), even + 4 * math.sqrt(even), ids))


def _exchange(x: jax.Array, groups: Groups) -> jax.Array:
    return moved(functools.partial(lax.all_to_all, split_axis=0, concat_axis=0, **groups.within), x)


def _from_owners(table: Weight, ids: jax.Array) -> jax.Array:
    groups, wire, dtype, stored = table.groups, table.wire, table.dtype, table.data.dtype
    owned, *row = table.data.shape
    size = min(owned, round_size(len(ids), max(1, math.prod(row)) * wire.itemsize, groups.size))

    def in_rounds(ids: jax.Array, move: Callable[..., jax.Array], first: jax.Array) -> jax.Array:
        """Calls `move` in each round, until every device's ids have been served.

        `move` gets the slots in `ids` that go to each owner, and the rows that each asks for.
        """
        bounds = jnp.searchsorted(ids, owned * jnp.arange(groups.size + 1), method="compare_all")

        def one(number: jax.Array, result: jax.Array) -> jax.Array:
            slots = bounds[:-1, None] + number * size + jnp.arange(size)
            slots = jnp.where(slots < bounds[1:, None], slots, len(ids))
            asked = (ids % owned).at[slots].get(mode="fill", fill_value=owned)
            return move(result, slots, _exchange(asked, groups))

        return lax.fori_loop(0, -(-lax.pmax(jnp.diff(bounds).max(), AXIS) // size), one, first)

    def forward(data: jax.Array, ids: jax.Array) -> jax.Array:
        def move(rows: jax.Array, slots: jax.Array, asked: jax.Array) -> jax.Array:
            own = data.at[asked].get(mode="fill", fill_value=0).astype(wire)
            return rows.at[slots].set(_exchange(own, groups), mode="drop")

        return in_rounds(ids, move, jnp.zeros((len(ids), *row), wire)).astype(dtype)

    def backward(ids: jax.Array, grad: jax.Array) -> tuple[jax.Array, None]:
        def move(total: jax.Array, slots: jax.Array, asked: jax.Array) -> jax.Array:
            rows = _exchange(grad.at[slots].get(mode="fill", fill_value=0), groups)
            return total.at[asked].add(rows.astype(total.dtype), mode="drop")

        with jax.named_scope("dpjax_lookup"):
            total = in_rounds(ids, move, jnp.zeros((owned, *row), accumulation_dtype(stored)))
            return groups.sum_across(total).astype(stored), None

    rule = jax.custom_vjp(forward)
    rule.defvjp(lambda data, ids: (forward(data, ids), ids), backward)
    return rule(table.data, ids)

"""One micro-batch of one device as a part of the global batch, and what it exchanges with the rest.

Gradients follow one convention: the objective is the sum of every part's. A per-row value has its
whole cotangent, and a value that all devices share has a share of it on each.
"""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from dpjax._collectives.all_reduce import all_reduce, gather_by_sum
from dpjax._core.dtypes import accumulation_dtype, is_inexact, is_key
from dpjax._core.topology import AXIS
from dpjax._rows.facts import Fact, RowAxis
from dpjax._rows.layouts import EVERY_COMPONENT

MICRO = "dpjax_micro_batch"
"""The axis of a `vmap` over a device's micro-batches."""


class Part(NamedTuple):
    mask: jax.Array
    places: jax.Array
    """Each row's position among the real rows of the global batch. Padding has a real row's."""
    number: jax.Array
    """Of this part, among all devices' micro-batches."""
    real_rows: jax.Array
    """Of the global batch."""
    order: jax.Array | None = None
    """Where the real rows are among all parts' rows, if their number is known when tracing."""
    exchanged: Mapping[str, Any] | None = None
    """Values from other parts, if those were exchanged before the loop over micro-batches."""


def parts_of(masks: jax.Array) -> Part:
    """This device's parts, stacked, from the masks of its micro-batches.

    This takes a small collective, which JAX drops unless the places or the count are used.
    """
    device, counts = lax.axis_index(AXIS), gather_by_sum(masks.sum(dtype=jnp.int32), AXIS)
    before = jnp.where(jnp.arange(len(counts)) < device, counts, 0).sum(dtype=jnp.int32)
    places = before + jnp.cumsum(masks.ravel(), dtype=jnp.int32).reshape(masks.shape) - 1
    numbers = device * len(masks) + jnp.arange(len(masks), dtype=jnp.int32)
    count = jnp.full(len(masks), counts.sum(dtype=jnp.int32))
    return Part(masks, jnp.maximum(places, 0), numbers, count)


def with_order(parts: Part, count: int) -> Part:
    everyone = lax.all_gather(parts.mask.ravel(), AXIS, tiled=True)
    order = jnp.flatnonzero(everyone, size=count) if count < len(everyone) else jnp.arange(count)
    return parts._replace(order=jnp.broadcast_to(order, (len(parts.mask), count)))


def blocks_of(x: Any, rows: RowAxis, count: int) -> Any:
    """`x` with its row axis as (outer, rows, inner)."""
    before, length, after = x.shape[: rows.axis], x.shape[rows.axis], x.shape[rows.axis + 1 :]
    inner = rows.inner or length // count
    return x.reshape(*before, length // (count * inner), count, inner, *after)


def _take(blocks: Any, rows: RowAxis, which: jax.Array) -> jax.Array:
    taken = blocks.at[(slice(None),) * (rows.axis + 1) + (which,)].get(mode="clip")
    return lax.collapse(taken, rows.axis, rows.axis + 3)


def spread(values: jax.Array, rows: RowAxis, shape: Sequence[int]) -> jax.Array:
    """One value for each row, repeated so that it broadcasts against an array of `shape`."""
    if len(values) == 1:
        return values[0]
    length = shape[rows.axis]
    inner = rows.inner or length // len(values)
    flat = jnp.broadcast_to(values[:, None], (length // (len(values) * inner), len(values), inner))
    return flat.reshape([length if d == rows.axis else 1 for d in range(len(shape))])


def masked(x: Any, rows: RowAxis, mask: jax.Array, op: str = "sum") -> jax.Array:
    """`x` with padding that `op` ignores. Selected, not multiplied: zero times NaN is NaN."""
    return jnp.where(spread(mask, rows, jnp.shape(x)), x, neutral(op, jax.typeof(x).dtype))


def neutral(op: str, dtype: Any) -> jax.Array:
    if op == "sum" or dtype == jnp.bool_:
        return jnp.array(op == "min", dtype)
    if jnp.issubdtype(dtype, jnp.integer):
        return jnp.array(jnp.iinfo(dtype).min if op == "max" else jnp.iinfo(dtype).max, dtype)
    finite = dtype.itemsize == 1  # Most 8-bit floats have no infinity.
    largest = float(jnp.finfo(dtype).max) if finite else jnp.inf
    return jnp.array(-largest if op == "max" else largest, dtype)


def own_rows(x: Any, rows: RowAxis, part: Part) -> jax.Array:
    """This part's rows of a value that has all the real rows."""
    assert part.order is not None
    return _take(blocks_of(jnp.asarray(x), rows, len(part.order)), rows, part.places)


def all_rows(x: Any, rows: RowAxis, part: Part, axes: Sequence[Hashable]) -> jax.Array:
    """The real rows of all parts, in order."""
    assert part.order is not None
    if is_key(x):
        data = all_rows(jax.random.key_data(x), rows, part, axes)
        return jax.random.wrap_key_data(data, impl=jax.random.key_impl(x))
    # The gradient of a gather is a sum, which half precision would round at every device.
    blocks = blocks_of(
        jnp.asarray(x, accumulation_dtype(x.dtype) if is_inexact(x) else None), rows, len(part.mask)
    )
    for axis in axes:
        blocks = lax.all_gather(blocks, axis, axis=rows.axis + 1, tiled=True)
    return _take(blocks, rows, part.order).astype(x.dtype)


def global_positions(x: Any, fact: Fact, part: Part) -> jax.Array:
    """`x`, whose entries at `fact.own_index` count along this part's rows, counting along all."""
    assert fact.rows and fact.rows.inner
    x, inner, rows = jnp.asarray(x), fact.rows.inner, len(part.mask)
    outer, place = x // (rows * inner), spread(part.places, fact.rows, x.shape)
    positions = ((outer * part.real_rows + place) * inner + x % inner).astype(x.dtype)
    if fact.own_index == EVERY_COMPONENT:
        return positions
    return jnp.where(jnp.array([i in fact.own_index for i in range(x.shape[-1])]), positions, x)


class Term(NamedTuple):
    """One part's reduction over its real rows."""

    value: jax.Array
    ties: jax.Array | None = None
    """Of a maximum or minimum with a gradient: how many entries reach it, and share that."""
    estimate: jax.Array | None = None
    """Of an integer sum, if it was asked for: the sum in floats, which do not wrap."""


def totals(values: Sequence[jax.Array], ops: Sequence[str], axes: Any = AXIS) -> list[jax.Array]:
    """Each value combined over `axes` by its op, with one collective for each op."""
    results = list(values)
    if lax.axis_size(axes) == 1:
        return results
    for op in sorted(set(ops)):
        own = [i for i in range(len(ops)) if ops[i] == op]
        given = [as_floats(values[i]) if op == "sum" else lax.stop_gradient(values[i]) for i in own]
        for i, total in zip(own, all_reduce(given, axes, op), strict=True):  # type: ignore[arg-type]
            results[i] = from_floats(total, values[i]) if op == "sum" else total
    return results


def as_floats(x: jax.Array) -> jax.Array:
    """A small integer array as its bytes, whose sums are exact in float32 up to 65,536 devices.

    A count can then share the collective of the floats beside it.
    """
    if not jnp.issubdtype(x.dtype, jnp.integer) or x.size > 1024:
        return x
    shifts = jnp.arange(0, 8 * x.dtype.itemsize, 8, dtype=x.dtype)
    return (x[..., None] >> shifts).astype(jnp.uint8).astype(jnp.float32)


def from_floats(total: jax.Array, like: Any) -> jax.Array:
    if total.shape == like.shape:
        return total
    shifts = jnp.arange(0, 8 * like.dtype.itemsize, 8, dtype=like.dtype)
    return (total.astype(jnp.int32).astype(like.dtype) << shifts).sum(-1, dtype=like.dtype)


def shares(stacked: Term, op: str, axes: Any = AXIS) -> tuple[jax.Array, jax.Array]:
    """The extreme of all devices' stacked terms, and each term's share of its gradient."""
    # Were XLA to compute them twice, the last bit might differ, and no term would be the extreme.
    values = lax.optimization_barrier(lax.stop_gradient(stacked.value))
    (total,) = totals([getattr(values, op)(0)], [op], axes)
    ties = jnp.where(values == total, stacked.ties, 0)  # type: ignore[arg-type]
    return total, ties / totals([ties.sum(0)], ["sum"], axes)[0]


def carried(value: jax.Array, share: jax.Array) -> jax.Array:
    """What carries a term's share of the gradient. One that lost may be infinite."""
    return jnp.where(share > 0, value, 0) * share


def on_first_device(x: jax.Array) -> jax.Array:
    """A share of a value that every device has whole, such that the shares add up exactly."""
    return jnp.where(lax.axis_index(AXIS) == 0, x, jnp.zeros_like(x))


def _changing_cotangent(change: Any) -> Any:
    @jax.custom_vjp
    def identity(x: jax.Array) -> jax.Array:
        return x

    identity.defvjp(lambda x: (x, None), lambda _, cotangent: (change(cotangent),))
    return identity


whole_cotangent = _changing_cotangent(lambda x: all_reduce(x, AXIS))
"""Whatever made the argument sees its whole cotangent, and not this device's share."""
shared_cotangent = _changing_cotangent(on_first_device)
"""Back from whole cotangents to shares."""

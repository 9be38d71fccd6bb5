"""The all-gather of a different, traced number of rows from each device.

Each device has a *buffer* of fixed length, of which only the first `count` rows are real.
All-gathering whole buffers costs the worst case every time. Instead the devices first exchange
their counts, the *sizes*, and then move only about that many rows, in chunks (`rounds.py`). A chunk
moves in one of three ways:

- `from_all` all-gathers the same rows of every buffer. It serves the *common rows*, which nearly
  all devices have, and whole buffers when those are small.
- `from_one` broadcasts rows of one device. It serves what a device has beyond the common rows.
- `by_sum` all-reduces rows of the result, to which all but their owner contribute zeros. It sends
  twice the bytes, but its program does not grow with the number of devices.

A GPU would wait for the host in every round of such a loop. So there, all rows move in one chunk:
by `from_all` or `by_sum`, whichever sends less.

JAX cannot differentiate a loop with a traced trip count in reverse, hence the custom VJP.
"""

import functools
import math
from collections.abc import Hashable
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from dpjax._collectives.all_reduce import all_reduce, gather_by_sum
from dpjax._collectives.guard import raise_if
from dpjax._collectives.packing import bitcast_pack, bitcast_unpack
from dpjax._collectives.rounds import Rows, broadcast, chunk_sizes, in_chunks, read, write
from dpjax._core.checks import check_count
from dpjax._core.dtypes import is_inexact, is_key
from dpjax._core.topology import traced_platform
from dpjax._core.trees import PyTree, listing, named_leaves

# Padding up to this many bytes over all devices costs less than the rounds that would avoid it.
_SMALL_BYTES = 256 << 10
# A program holds one broadcast for each possible source. Above this, that compiles too slowly.
_MOST_SOURCES = 8
_SCOPE = "dpjax_gather"


class Ragged(NamedTuple):
    """The result of `all_gather_ragged`, the same on every device.

    Attributes:
        values: The rows, packed in device order, with zeros after them.
        sizes: Each device's number of rows.
        offsets: Where each device's rows start.
        total: The number of rows.

    Example:
        >>> def count(x):
        ...     gathered: dpjax.Ragged = dpjax.all_gather_ragged(x, 1, "i")
        ...     return gathered.total
        >>> jax.pmap(count, "i")(np.ones((2, 5))).tolist()
        [2, 2]
    """

    values: PyTree
    sizes: jax.Array
    offsets: jax.Array
    total: jax.Array


def all_gather_ragged(
    x: PyTree,
    count: Any,
    axis: Hashable,
    *,
    capacity: int | None = None,
    method: Literal["auto", "padded", "sum"] = "auto",
) -> Ragged:
    """The first `count` rows of every device's `x`, on every device. Differentiable.

    Use it inside `shard_map`, `pmap` or a loss function. New counts never recompile.

    Args:
        x: A pytree of arrays with the same first axis.
        count: This device's number of rows, which may be traced. A traced count outside the range
            from 0 to that axis's length is clipped to it.
        axis: The mapped axis.
        capacity: The length of the result, by default the worst case. If the total is larger, the
            program fails.
        method: With "auto", traffic follows the counts on the CPU, and `capacity` on GPUs.
            "padded" is one all-gather of the whole buffers. "sum" sends twice the minimum, and is
            the one whose result `check_vma` knows to be replicated.

    Example:
        >>> gather = jax.pmap(lambda x, n: dpjax.all_gather_ragged(x, n, "i").values, "i")
        >>> gather(np.array([[1, 9], [2, 3]]), np.array([1, 2]))[0].tolist()
        [1, 2, 3, 0]
    """
    if method not in ("auto", "padded", "sum"):
        raise ValueError(f"method={method!r} is not valid. Pass 'auto', 'padded' or 'sum'.")
    x = jax.tree.map(jnp.asarray, x)
    rows = _buffer_rows(x)
    worst = rows * lax.axis_size(axis)
    capacity = worst if capacity is None else check_count("capacity", capacity, 0)
    with jax.named_scope(_SCOPE):
        sizes = gather_by_sum(_checked_count(count, rows), axis)
    total = sizes.sum(dtype=sizes.dtype)
    if capacity < worst:
        # Every device raises, so the message says where the rows came from.
        message = (
            f"all_gather_ragged got {{}} rows, more than capacity={capacity}. Raise capacity. "
            "Device {} has the most, {}."
        )
        raise_if(total > capacity, message, total, sizes.argmax(), sizes.max())
    leaves, structure = jax.tree.flatten(x)
    with jax.named_scope(_SCOPE):
        values = _gather([_varying(leaf, axis) for leaf in leaves], sizes, axis, capacity, method)
    return Ragged(structure.unflatten(values), sizes, _offsets(sizes), total)


def _buffer_rows(x: PyTree) -> int:
    if any(map(is_key, jax.tree.leaves(x))):
        raise TypeError("x holds random keys. Gather their jax.random.key_data.")
    shapes = {name: leaf.shape for name, leaf in named_leaves(x, "x").items()}
    if len({shape[:1] for shape in shapes.values()}) != 1 or () in shapes.values():
        lines = listing(f"{name}: {shape}" for name, shape in shapes.items())
        raise ValueError(f"the leaves of x have these shapes:{lines}Give them one first axis.")
    return next(iter(shapes.values()))[0]


def _checked_count(count: Any, rows: int) -> jax.Array:
    if jnp.ndim(count) or not jnp.issubdtype(jnp.result_type(count), jnp.integer):
        raise TypeError(f"count is {jax.typeof(count)}. Pass one integer, such as mask.sum().")
    if isinstance(count, int | np.integer) and not 0 <= count <= rows:
        raise ValueError(f"count={count}, but x has {rows} rows. Pass a count from 0 to {rows}.")
    return jnp.clip(jnp.asarray(count).astype(jnp.int32), 0, rows)


def _varying(x: jax.Array, axis: Hashable) -> jax.Array:
    """Types `x` as varying over `axis`: under `check_vma`, a loop's carry cannot change type."""
    names = axis if isinstance(axis, tuple) else (axis,)
    missing = tuple(n for n in names if n not in jax.typeof(x).manual_axis_type.varying)
    return lax.pcast(x, missing, to="varying") if missing else x


def checks_vma(axis: Hashable) -> bool:
    """Whether `shard_map` tracks which values vary over `axis`, as with `check_vma=True`."""
    return bool(jax.typeof(lax.axis_index(axis)).manual_axis_type.varying)


def _offsets(sizes: jax.Array) -> jax.Array:
    return jnp.cumsum(sizes, dtype=sizes.dtype) - sizes


def _row_bytes(leaves: Rows) -> int:
    return sum(math.prod(x.shape[1:]) * x.dtype.itemsize for x in leaves)


def _zeros(leaves: Rows, rows: int) -> Rows:
    return [jnp.zeros_like(x, shape=(rows, *x.shape[1:])) for x in leaves]


@functools.partial(jax.custom_vjp, nondiff_argnums=(2, 3, 4))
def _gather(leaves: Rows, sizes: jax.Array, axis: Hashable, capacity: int, method: str) -> Rows:
    devices, rows, row_bytes = len(sizes), len(leaves[0]), _row_bytes(leaves)
    offsets, me = _offsets(sizes), lax.axis_index(axis)
    out = _zeros(leaves, capacity)
    if 0 in (rows, row_bytes, capacity):
        return out

    def from_all(out: Rows, at: jax.Array) -> Rows:
        words = bitcast_pack(read(leaves, at))
        chunks = bitcast_unpack([lax.all_gather(x, axis, tiled=True) for x in words], leaves)
        places, valid = offsets[:, None] + at[None], at[None] < sizes[:, None]
        return write(out, places.ravel(), valid.ravel(), chunks)

    def from_all_counting(carry: Any, _: Any, at: jax.Array) -> tuple[Rows, jax.Array]:
        return from_all(carry[0], at), at[-1:].astype(sizes.dtype) + 1

    def from_one(out: Rows, source: jax.Array, at: jax.Array) -> Rows:
        chunks = bitcast_unpack(broadcast(bitcast_pack(read(leaves, at)), source, axis), leaves)
        return write(out, offsets[source] + at, at < sizes[source], chunks)

    def by_sum(out: Rows, _: Any, at: jax.Array) -> Rows:
        own = at - offsets[me]
        words = bitcast_pack(read(leaves, own, (own >= 0) & (own < sizes[me])))
        return write(out, at, at < sizes.sum(), bitcast_unpack(lax.psum(words, axis), leaves))

    zero, on_gpu = jnp.zeros(1, sizes.dtype), traced_platform() == "gpu"
    if method == "sum":
        out = [jnp.zeros(x.shape, x.dtype) for x in out]  # Typed as replicated, as a psum is.
        if on_gpu:
            return by_sum(out, None, jnp.arange(capacity))
        return in_chunks(zero, sizes.sum()[None], chunk_sizes(capacity, row_bytes), by_sum, out)
    if method == "auto" and on_gpu and 2 * capacity < devices * rows:
        return by_sum(out, None, jnp.arange(capacity))
    if method == "padded" or on_gpu or devices == 1 or devices * rows * row_bytes <= _SMALL_BYTES:
        return from_all(out, jnp.arange(rows))
    common = _common_rows(sizes, _SMALL_BYTES // 2 // row_bytes)
    share = chunk_sizes(min(rows, -(-capacity // devices)), row_bytes)
    # The last chunk may run past `common`. `done` counts the rows that need not be sent again.
    out, done = in_chunks(zero, common[None], share, from_all_counting, (out, zero))
    if devices <= _MOST_SOURCES:
        starts = jnp.broadcast_to(done, sizes.shape)
        return in_chunks(starts, sizes, chunk_sizes(min(rows, capacity), row_bytes), from_one, out)
    # With this many devices, the all-gather has brought either every row or none.
    stop = jnp.where(done < sizes.max(), sizes.sum(), 0)
    return in_chunks(zero, stop, chunk_sizes(capacity, row_bytes), by_sum, out)


def _common_rows(sizes: jax.Array, free_rows: int) -> jax.Array:
    """How many rows of every device go by all-gather, padding the devices that have fewer."""
    if len(sizes) > _MOST_SOURCES:  # The alternative, a psum, sends every row twice.
        return jnp.where(sizes.max() <= sizes.sum() // len(sizes) * 2, sizes.max(), 0)
    padding = jnp.maximum(sizes[:, None] - sizes[None], 0).sum(1)
    return jnp.where(padding <= jnp.maximum(sizes.sum() // 10, free_rows), sizes, 0).max()


def _forward(leaves: Rows, sizes: jax.Array, *static: Any) -> tuple[Rows, Any]:
    # An empty array carries the buffer's length to the backward pass.
    return _gather(leaves, sizes, *static), (sizes, jnp.zeros((len(leaves[0]), 0)))


def _backward(axis: Hashable, capacity: int, method: str, saved: Any, cotangents: Rows) -> Any:
    """All-reduces the result's cotangents, of which each device keeps its own rows."""
    sizes, buffer = saved
    me = lax.axis_index(axis)
    floats = [x for x in cotangents if is_inexact(x)]
    summed = method == "sum" and checks_vma(axis)  # JAX has summed a replicated value's cotangent.

    def add_up(grads: Rows, _: Any, at: jax.Array) -> Rows:
        own = at - _offsets(sizes)[me]
        chunks = read(floats, at) if summed else all_reduce(read(floats, at), axis)
        return write(grads, own, (own >= 0) & (own < sizes[me]), chunks)

    floats = [_varying(x, axis) for x in floats]
    grads, row_bytes = _zeros(floats, len(buffer)), _row_bytes(floats)
    if capacity * row_bytes > _SMALL_BYTES and method != "padded" and traced_platform() == "cpu":
        zero = jnp.zeros(1, sizes.dtype)
        grads = in_chunks(zero, sizes.sum()[None], chunk_sizes(capacity, row_bytes), add_up, grads)
    elif 0 not in (capacity, row_bytes, len(buffer)):
        grads = add_up(grads, None, jnp.arange(capacity))
    results = iter(grads)
    return [next(results) if is_inexact(x) else None for x in cotangents], None


_gather.defvjp(_forward, _backward)

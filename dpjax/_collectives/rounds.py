"""Moving a traced number of rows with collectives of fixed shapes.

A collective's shape is fixed when it is compiled, but a loop's trip count may be traced. So rows
move in *chunks* of a fixed size, one in each *round* of a loop. Large chunks would waste traffic on
padding, and small ones would need many rounds, so there is one loop for each of a few *chunk
sizes*, largest first, and each takes what the last left over.

A chunk from one device is broadcast along a binomial tree of `ppermute`s, in which each device
receives the bytes once. A masked `psum` would send them twice.
"""

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

Rows = list[jax.Array]
"""Arrays with the same first axis."""
Pairs = tuple[tuple[int, int], ...]
"""The (sender, receiver) pairs of one `ppermute`."""

_LARGEST_BYTES = 2 << 20
_SMALLEST_BYTES = 32 << 10
_SLACK = 16  # A chunk may overshoot by 1/16 of its range, to save rounds of smaller chunks.


def chunk_sizes(rows: int, row_bytes: int) -> list[int]:
    """The sizes of chunks, in rows, each a quarter of the last."""
    sizes = [max(1, min(rows, _LARGEST_BYTES // row_bytes))]
    while sizes[-1] > 1 and sizes[-1] * row_bytes > _SMALLEST_BYTES:
        sizes.append(-(-sizes[-1] // 4))
    return sizes


def in_chunks(
    starts: jax.Array,
    stops: jax.Array,
    sizes: Sequence[int],
    move: Callable[[Any, jax.Array, jax.Array], Any],
    carry: Any,
) -> Any:
    """Covers every range of rows with chunks, calling `move(carry, which range, rows)` on each.

    The ranges must be the same on all devices. A range's last chunk may run past its stop.
    """

    def body(size: int, ends: jax.Array, firsts: jax.Array, i: jax.Array, carry: Any) -> Any:
        which = (i >= ends).sum()
        return move(carry, which, firsts[which] + i * size + jnp.arange(size))

    slack = jnp.maximum(stops - starts, 0) // _SLACK
    for size in sizes:
        left = jnp.maximum(stops - starts, 0)
        # Only the smallest size must round up. The others leave their remainder to the next.
        spare = size - 1 if size == sizes[-1] else jnp.minimum(slack, size // 2)
        counts = (left + spare) // size
        # One loop serves all ranges: range r takes the `counts[r]` rounds before round `ends[r]`.
        ends = jnp.cumsum(counts)
        firsts = starts - (ends - counts) * size
        carry = lax.fori_loop(0, ends[-1], functools.partial(body, size, ends, firsts), carry)
        starts = starts + counts * size
    return carry


def read(arrays: Rows, rows: jax.Array, valid: jax.Array | bool = True) -> Rows:
    """The given rows, with zeros where not `valid` or out of range."""
    rows = jnp.where(valid, rows, len(arrays[0]))
    return [x.at[rows].get(mode="fill", fill_value=0) for x in arrays]


def write(arrays: Rows, rows: jax.Array, valid: jax.Array, chunks: Rows) -> Rows:
    rows = jnp.where(valid, rows, len(arrays[0]))
    return [x.at[rows].set(chunk, mode="drop") for x, chunk in zip(arrays, chunks, strict=True)]


def broadcast_tree(source: int, devices: int) -> list[Pairs]:
    """The hops that take a value from `source` to all. The number of holders doubles in each."""
    hops = []
    for holders in (1 << n for n in range((devices - 1).bit_length())):
        senders = range(source, source + min(holders, devices - holders))
        hops.append(tuple((i % devices, (i + holders) % devices) for i in senders))
    return hops


def broadcast(chunks: Rows, source: jax.Array, axis: Hashable) -> Rows:
    """Device `source`'s chunks on every device. `source` may be traced."""
    devices = lax.axis_size(axis)

    def from_root(root: int, x: jax.Array) -> jax.Array:
        place = (lax.axis_index(axis) - root) % devices
        for n, pairs in enumerate(broadcast_tree(root, devices)):
            x = jnp.where(place < 1 << n, x, lax.ppermute(x, axis, pairs))
        return x

    # `ppermute` needs static pairs, so there is a branch for each possible source.
    branches = [lambda xs, root=root: [from_root(root, x) for x in xs] for root in range(devices)]
    return lax.switch(source, branches, chunks)

"""Moving a traced number of rows with programs of fixed sizes: a loop for each size of piece."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from dpjax._collectives.broadcast import broadcast

Rows = list[jax.Array]
"""Arrays with the same first axis."""

_LARGEST_BYTES = 2 << 20
_SMALLEST_BYTES = 32 << 10
_SLACK = 16  # A sixteenth more rows than asked is worth a saved round.


def tiers(rows: int, row_bytes: int) -> list[int]:
    """The sizes of pieces, in rows, each a quarter of the last."""
    sizes = [max(1, min(rows, _LARGEST_BYTES // row_bytes))]
    while sizes[-1] > 1 and sizes[-1] * row_bytes > _SMALLEST_BYTES:
        sizes.append(-(-sizes[-1] // 4))
    return sizes


def in_pieces(
    starts: jax.Array,
    stops: jax.Array,
    sizes: Sequence[int],
    move: Callable[[Any, jax.Array, jax.Array], Any],
    carry: Any,
) -> Any:
    """Covers every range of rows with pieces, calling `move(carry, which range, rows)` on each.

    The ranges must be the same on all devices. A range's last piece may run past its stop.
    """
    slack = jnp.maximum(stops - starts, 0) // _SLACK
    for size in sizes:
        left = jnp.maximum(stops - starts, 0)
        spare = size - 1 if size == sizes[-1] else jnp.minimum(slack, size // 2)
        counts = (left + spare) // size
        ends = jnp.cumsum(counts)
        firsts = starts - (ends - counts) * size

        def body(
            i: jax.Array, carry: Any, size: int = size, ends: Any = ends, firsts: Any = firsts
        ) -> Any:
            which = (i >= ends).sum()
            return move(carry, which, firsts[which] + i * size + jnp.arange(size))

        carry = lax.fori_loop(0, ends[-1], body, carry)
        starts = starts + counts * size
    return carry


def read(arrays: Rows, rows: jax.Array, valid: jax.Array | bool = True) -> Rows:
    """The given rows, with zeros where not `valid` or out of range."""
    rows = jnp.where(valid, rows, len(arrays[0]))
    return [x.at[rows].get(mode="fill", fill_value=0) for x in arrays]


def write(arrays: Rows, rows: jax.Array, valid: jax.Array, pieces: Rows) -> Rows:
    rows = jnp.where(valid, rows, len(arrays[0]))
    return [x.at[rows].set(piece, mode="drop") for x, piece in zip(arrays, pieces, strict=True)]


def from_device(pieces: Rows, source: jax.Array, axis: Hashable) -> Rows:
    """A broadcast from a traced `source`. `ppermute` needs static pairs, hence the switch."""
    branches = [
        lambda pieces, s=s: [broadcast(x, s, axis) for x in pieces]
        for s in range(lax.axis_size(axis))
    ]
    return lax.switch(source, branches, pieces)

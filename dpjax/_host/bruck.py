"""Bruck's collectives, which take ceil(log2 N) hops for any number of processes N.

In each hop every process sends one message, to the process a power of two away. Gloo's own go round
a ring or between all pairs, and so send N² messages. These functions run under `shard_map`.
"""

import jax
import jax.numpy as jnp
from jax import lax

from dpjax._core.topology import AXIS


def all_gather(block: jax.Array) -> jax.Array:
    """Every process's flat block, end to end in rank order."""
    held = block[None]  # Row i is from the process i places after this one.
    for distance, count in _hops():
        held = jnp.concatenate([held, _rotate(held[:count], -distance)])
    return jnp.roll(held, lax.axis_index(AXIS), axis=0).ravel()


def reduce_scatter(blocks: jax.Array) -> jax.Array:
    """This process's block of the bitwise or of all processes' `blocks`: `all_gather` reversed."""
    held = jnp.roll(blocks.reshape(lax.axis_size(AXIS), -1), -lax.axis_index(AXIS), axis=0)
    for distance, count in reversed(_hops()):
        received = _rotate(held[distance:], distance)
        held = jnp.concatenate([held[:count] | received, held[count:distance]])
    return held[0]


def _hops() -> list[tuple[int, int]]:
    """How far each hop goes, and how many blocks it carries."""
    size = lax.axis_size(AXIS)
    return [(1 << n, min(1 << n, size - (1 << n))) for n in range((size - 1).bit_length())]


def _rotate(x: jax.Array, distance: int) -> jax.Array:
    size = lax.axis_size(AXIS)
    return lax.ppermute(x, AXIS, [(i, (i + distance) % size) for i in range(size)])

"""A broadcast in which each device receives the bytes once; a masked psum sends them twice."""

from collections.abc import Hashable

import jax
import jax.numpy as jnp
from jax import lax

Pairs = tuple[tuple[int, int], ...]
"""Who sends to whom in one round."""


def tree(source: int, devices: int) -> list[Pairs]:
    """The rounds that take a value from `source` to all. The number of holders doubles in each."""
    rounds = []
    for holders in (1 << n for n in range((devices - 1).bit_length())):
        senders = range(source, source + min(holders, devices - holders))
        rounds.append(tuple((i % devices, (i + holders) % devices) for i in senders))
    return rounds


def broadcast(x: jax.Array, source: int, axis: Hashable) -> jax.Array:
    """Device `source`'s `x` on every device."""
    devices = lax.axis_size(axis)
    place = (lax.axis_index(axis) - source) % devices
    for n, pairs in enumerate(tree(source, devices)):
        x = jnp.where(place < 1 << n, x, lax.ppermute(x, axis, pairs))
    return x

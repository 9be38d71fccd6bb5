"""A broadcast in which each device receives the bytes once; a masked psum sends them twice."""

from collections.abc import Hashable

import jax
import jax.numpy as jnp
from jax import lax


def broadcast(x: jax.Array, source: int, axis: Hashable) -> jax.Array:
    """Device `source`'s `x` on every device. The number of holders doubles each round."""
    devices = lax.axis_size(axis)
    place = (lax.axis_index(axis) - source) % devices
    holders = 1
    while holders < devices:
        senders = range(source, source + min(holders, devices - holders))
        pairs = [(i % devices, (i + holders) % devices) for i in senders]
        x = jnp.where(place < holders, x, lax.ppermute(x, axis, pairs))
        holders *= 2
    return x

"""Sending a bucket in 16 bits: the dtype on the wire, its range and its rounding."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from dpjax._core.topology import Topology
from dpjax._reducers.types import Grads


def longest_chain(wire: Any) -> int:
    """The most devices that NCCL may sum in `wire`.

    It rounds after each addition, and at four times this many terms a sum would stop growing.
    """
    return 1 << (jnp.finfo(wire).nmant - 1)


def in_range(
    reduce: Callable[[Grads], Grads], grads: Grads, wire: Any, topology: Topology
) -> Grads:
    """`reduce(grads)`. For float16, each leaf is scaled so that its largest possible sum fits."""
    if wire != jnp.float16:
        return reduce(grads)
    own = jnp.stack([jnp.where(jnp.isfinite(x), abs(x), 0).max() for x in grads.values()])
    exponents = jnp.frexp(lax.pmax(own, topology.replica_axis))[1]
    top, limit = 15 - (topology.replicas - 1).bit_length(), -jnp.finfo(own.dtype).minexp
    powers = jnp.ldexp(jnp.ones_like(own), jnp.clip(top - exponents, -limit, limit))
    scales = dict(zip(grads, powers, strict=True))
    totals = reduce({path: x * scales[path] for path, x in grads.items()})
    return jax.tree.map(lambda scale, x: jax.tree.map(lambda x: x / scale, x), scales, totals)


def as_bits(collective: Callable[[jax.Array], jax.Array], x: jax.Array, wire: Any) -> jax.Array:
    """Runs a collective that only moves `x`, in `wire`.

    It gets integers, since the CPU would widen the floats.
    """
    if not wire:
        return collective(x)
    return collective(x.astype(wire).view(jnp.uint16)).view(wire).astype(x.dtype)

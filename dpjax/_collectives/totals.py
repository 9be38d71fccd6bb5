"""Combining a loss's sums, maxima and minima over the devices, in few collectives."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from dpjax._collectives.all_reduce import all_reduce
from dpjax._core.topology import AXIS


def over_devices(terms: Sequence[jax.Array], ops: Sequence[Any]) -> list[jax.Array]:
    """Each term combined over all devices by its op, with one collective for each op."""
    results = list(terms)
    if lax.axis_size(AXIS) == 1:
        return results
    for op in sorted(set(ops)):
        own = [i for i in range(len(ops)) if ops[i] == op]
        given = [as_floats(terms[i]) if op == "sum" else lax.stop_gradient(terms[i]) for i in own]
        for i, total in zip(own, all_reduce(given, AXIS, op), strict=True):
            results[i] = from_floats(total, terms[i]) if op == "sum" else total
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
    """The inverse of `as_floats`, for a sum of its results."""
    if total.shape == like.shape:
        return total
    shifts = jnp.arange(0, 8 * like.dtype.itemsize, 8, dtype=like.dtype)
    return (total.astype(jnp.int32).astype(like.dtype) << shifts).sum(-1, dtype=like.dtype)

"""Two ways to make an all-reduce faster between CPU hosts. GPUs use neither.

`benchmarks.step.ablations` measures what each gains.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from dpjax._core.topology import Link, Topology
from dpjax._runtime.compat import barriers_stop_fusion


def keep_alive(x: jax.Array, total: jax.Array, topology: Topology) -> jax.Array:
    """`total`, the all-reduce of `x`, in a form that can overlap with the backward pass."""
    if topology.link.gpu or not topology.link.overlaps:
        return total
    # This select is always false. It keeps x's buffer alive; otherwise XLA reuses it in the
    # backward pass, which must then wait for the all-reduce.
    return jnp.where(lax.axis_index(topology.replica_axis) < 0, x, total)


def can_exchange(link: Link) -> bool:
    return link.devices == 2 and not link.gpu and barriers_stop_fusion()


def exchange(x: jax.Array, wire: Any, topology: Topology) -> jax.Array:
    """The sum over two devices, each of which sends its 16 bits to the other.

    Of Gloo's collectives only the all-reduce keeps a slow link busy both ways. So the bits are
    summed as integers, which wrap around: that sum less one's own bits is the other's.
    """
    # Without the barrier, XLA fuses the product that made `x` into the addition below. That skips a
    # rounding of each device's own term, and the replicas drift apart.
    own = lax.optimization_barrier(x.astype(wire).view(jnp.uint16))
    other = lax.psum(own, topology.replica_axis) - own
    return own.view(wire).astype(x.dtype) + other.view(wire).astype(x.dtype)

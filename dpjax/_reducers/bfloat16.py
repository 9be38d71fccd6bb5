"""For GPUs: gradients that were computed in bfloat16 are sent in it, and added in float32.

NCCL's own sum would round to bfloat16 after each addition. So an all-to-all only moves the numbers,
and each GPU adds up its shard in float32. One all-to-all among all GPUs would put most of the bytes
on the network, so there are *levels*: first within each host, and then between hosts. The sum is
rounded once for each level, where a ring rounds it once for each GPU.
"""

import dataclasses
import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from dpjax._collectives.all_reduce import packed
from dpjax._collectives.groups import Groups
from dpjax._collectives.shards import flat_padded
from dpjax._core.topology import AXIS, Link, Topology, devices_per_host
from dpjax._reducers.all_reduce import AllReduce
from dpjax._reducers.reduce_scatter import ReduceScatter
from dpjax._reducers.types import Communicator, Grads, States

_ALIGNMENT = 8  # Numbers in 16 bytes. NCCL is slower on a part that starts anywhere else.
_MOST_HOSTS = 64  # In one level. An all-to-all needs a connection and a message for each pair.


@dataclasses.dataclass(frozen=True)
class Bfloat16AllReduce(AllReduce):
    """An all-reduce that sends bfloat16 and adds in float32.

    The sum is rounded to bfloat16, as one device would round it, and all-gathered.
    """

    wire: Any = jnp.bfloat16

    def reduce(self, grads: Grads, states: States, comm: Communicator) -> tuple[Grads, States]:
        link = comm.topology.link
        narrow = {path: x.astype(self.wire) for path, x in grads.items()}
        levels = _levels(np.arange(link.devices)[None], link)
        totals = packed(functools.partial(_all_reduce, levels), narrow)
        return {path: totals[path].astype(x.dtype) for path, x in grads.items()}, states

    def algorithm(self, link: Link) -> str:
        return "all-to-all, all-gather"


@dataclasses.dataclass(frozen=True)
class Bfloat16ReduceScatter(ReduceScatter):
    wire: Any = jnp.bfloat16

    def scatter(self, rows: jax.Array, topology: Topology) -> jax.Array:
        levels = _levels(Groups(topology.shards).grid, topology.link)
        count = levels.ndim - 1
        shards = rows.astype(self.wire).reshape(*levels.shape[1:], *rows.shape[1:])
        own = _summed_shard(jnp.moveaxis(shards, range(count), range(count)[::-1]), levels)
        return self.across_groups(own, topology).astype(rows.dtype)

    def algorithm(self, link: Link) -> str:
        return "all-to-all"


def _levels(groups: np.ndarray, link: Link) -> np.ndarray:
    """`groups`, with each row of devices folded to have an axis for each level.

    The last axis runs within a host. A level of one device is left out.
    """
    per_host = math.gcd(*map(devices_per_host, groups // link.per_host))
    hosts = groups.shape[1] // per_host
    near = max(n for n in range(1, _MOST_HOSTS + 1) if hosts % n == 0)
    return groups.reshape(len(groups), *(n for n in (hosts // near, near, per_host) if n > 1))


def _summed_shard(x: jax.Array, levels: np.ndarray) -> jax.Array:
    """The float32 sum of `x[p, h]` over a group, on the GPU at place p of its host h."""
    wire = x.dtype
    for axis in reversed(range(1, levels.ndim)):
        peers = np.moveaxis(levels, axis, -1).reshape(-1, levels.shape[axis]).tolist()
        parts = lax.all_to_all(x.astype(wire), AXIS, 0, 0, axis_index_groups=peers, tiled=True)
        x = parts.sum(0, dtype=jnp.float32)
    return x


def _all_reduce(levels: np.ndarray, x: jax.Array) -> jax.Array:
    shards = flat_padded(x, levels[0].size * _ALIGNMENT).reshape(*levels[0].T.shape, -1)
    own = _summed_shard(shards, levels).astype(x.dtype)
    # Each group lists its GPUs in the order of their shards, which saves a transposition.
    peers = [group.T.ravel().tolist() for group in levels]
    total = lax.all_gather(own, AXIS, axis_index_groups=peers, tiled=True)
    return total[: x.size].reshape(x.shape)

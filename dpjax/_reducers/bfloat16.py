"""For GPUs: gradients that were computed in bfloat16 are sent in it, and added in float32.

NCCL's own sum would round to bfloat16 after each addition. So an all-to-all only moves the numbers,
and each GPU adds up its shard in float32. Between hosts an all-to-all would put most of the bytes
on the network, so it stays within each host, and the hosts' sums are reduce-scattered in float32.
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
from dpjax._core.topology import GPUS_PER_HOST, Link, Topology
from dpjax._reducers.all_reduce import AllReduce
from dpjax._reducers.reduce_scatter import ReduceScatter
from dpjax._reducers.types import Communicator, Grads, States

_ALIGNMENT = 8  # Numbers in 16 bytes. NCCL is slower on a part that starts anywhere else.


@dataclasses.dataclass(frozen=True)
class Bfloat16AllReduce(AllReduce):
    """An all-reduce that sends bfloat16 and adds in float32.

    The sum is rounded to bfloat16 once, as one device would round it, and all-gathered.
    """

    wire: Any = jnp.bfloat16

    def reduce(self, grads: Grads, states: States, comm: Communicator) -> tuple[Grads, States]:
        narrow = {path: x.astype(self.wire) for path, x in grads.items()}
        totals = packed(functools.partial(_all_reduce, comm.topology), narrow)
        return {path: totals[path].astype(x.dtype) for path, x in grads.items()}, states

    def algorithm(self, link: Link) -> str:
        return f"{_first_steps(link)}, all-gather"


@dataclasses.dataclass(frozen=True)
class Bfloat16ReduceScatter(ReduceScatter):
    wire: Any = jnp.bfloat16

    def scatter(self, rows: jax.Array, topology: Topology) -> jax.Array:
        groups, shape = Groups(topology.shards), (*_grid(len(rows)).shape, *rows.shape[1:])
        by_place = rows.astype(self.wire).reshape(shape).swapaxes(0, 1)
        return groups.sum_across(_summed_shard(by_place, groups)).astype(rows.dtype)

    def algorithm(self, link: Link) -> str:
        return _first_steps(link)


def _first_steps(link: Link) -> str:
    return "all-to-all" if len(_grid(link.devices)) == 1 else "all-to-all, reduce-scatter"


def _grid(devices: int) -> np.ndarray:
    """The devices' numbers, with a row for each host."""
    per_host = devices if devices <= GPUS_PER_HOST else math.gcd(devices, GPUS_PER_HOST)
    return np.arange(devices).reshape(-1, per_host)


def _summed_shard(x: jax.Array, groups: Groups) -> jax.Array:
    """The float32 sum of `x[p, h]` over a group, on the GPU at place p of host h."""
    grid = _grid(groups.size)
    parts = lax.all_to_all(x, split_axis=0, concat_axis=0, tiled=True, **groups.among(grid))
    own = parts.sum(0, dtype=jnp.float32)
    if len(grid) == 1:
        return own[0]
    return lax.psum_scatter(own, **groups.among(grid.T))


def _all_reduce(topology: Topology, x: jax.Array) -> jax.Array:
    axis, grid = topology.replica_axis, _grid(topology.replicas)
    shards = flat_padded(x, grid.size * _ALIGNMENT).reshape(*grid.T.shape, -1)
    own = _summed_shard(shards, Groups(grid.size)).astype(x.dtype)
    # The group lists the GPUs in the order of their shards, which saves a transposition.
    total = lax.all_gather(own, axis, axis_index_groups=[grid.T.ravel().tolist()], tiled=True)
    return total[: x.size].reshape(x.shape)

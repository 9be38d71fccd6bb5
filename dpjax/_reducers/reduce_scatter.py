"""The reduce-scatter of a bucket, for a sharded optimizer: each device gets a shard of each sum."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from dpjax._collectives.packing import split_bucket
from dpjax._collectives.shards import Shard, stacked_shards
from dpjax._core.topology import GPUS_PER_HOST, Link, Topology
from dpjax._reducers.types import Communicator, Grads, Reducer, Stage, States
from dpjax._reducers.wire import as_bits, in_range, longest_chain


@dataclasses.dataclass(frozen=True)
class ReduceScatter(Reducer):
    """Gives `Shard`s."""

    wire: Any = None
    stage = Stage.BUCKETS

    def reduce(self, grads: Grads, states: States, comm: Communicator) -> tuple[Grads, States]:
        topology, shards = comm.topology, comm.topology.shards

        def reduce(grads: Grads) -> Grads:
            stacks = [stacked_shards(x, shards) for x in grads.values()]
            rows = jnp.concatenate([x.reshape(shards, -1) for x in stacks], 1)
            flat = self.scatter(rows, topology)
            totals = split_bucket(flat, [math.prod(x.shape[1:]) for x in stacks])
            return {
                path: Shard(total.reshape(stack.shape[1:]), grads[path].shape)
                for path, total, stack in zip(grads, totals, stacks, strict=True)
            }

        return in_range(reduce, grads, self.wire, topology), states

    def scatter(self, rows: jax.Array, topology: Topology) -> jax.Array:
        return reduce_scatter(rows, self.wire, topology.shard_axis, topology.link)

    def algorithm(self, link: Link) -> str:
        return "reduce-scatter"


def reduce_scatter(rows: jax.Array, wire: Any, axis: str, link: Link) -> jax.Array:
    """On device i, the sum of all devices' row i."""
    if not link.gpu:
        return as_bits(lambda x: lax.all_to_all(x, axis, 0, 0), rows, wire).sum(0)
    x = rows.astype(wire or rows.dtype)
    if not wire or len(rows) <= longest_chain(wire):
        return lax.psum_scatter(x, axis).astype(rows.dtype)
    # Two shorter chains of roundings: within hosts, and then between them.
    grid = np.arange(len(rows)).reshape(-1, math.gcd(len(rows), GPUS_PER_HOST))
    x = lax.psum_scatter(x[grid.T], axis, axis_index_groups=grid.tolist())
    x = x if len(grid) <= longest_chain(wire) else x.astype(rows.dtype)
    return lax.psum_scatter(x, axis, axis_index_groups=grid.T.tolist()).astype(rows.dtype)

"""The reduce-scatter of a bucket, for a sharded optimizer: each device gets a shard of each sum."""

import dataclasses
import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from dpjax._collectives.groups import Groups
from dpjax._collectives.packing import split_bucket
from dpjax._collectives.shards import Shard, stacked_shards
from dpjax._core.placement import axis_of
from dpjax._core.topology import Link, Topology
from dpjax._reducers.types import Communicator, Grads, Reducer, Stage, States
from dpjax._reducers.wire import as_bits, in_range, longest_chain


@dataclasses.dataclass(frozen=True)
class ReduceScatter(Reducer):
    """The reducer that leaves each device a `Shard` of each summed gradient."""

    wire: Any = None
    stage = Stage.BUCKETS

    def reduce(self, grads: Grads, states: States, comm: Communicator) -> tuple[Grads, States]:
        topology, shards, rule = comm.topology, comm.topology.shards, comm.sharding
        assert rule
        dims = {path: axis_of(rule(x)) for path, x in grads.items()}

        def reduce(grads: Grads) -> Grads:
            stacks = [stacked_shards(x, dims[path], shards) for path, x in grads.items()]
            rows = jnp.concatenate([x.reshape(shards, -1) for x in stacks], 1)
            flat = self.scatter(rows, topology)
            totals = split_bucket(flat, [math.prod(x.shape[1:]) for x in stacks])
            return {
                path: Shard(total.reshape(stack.shape[1:]), grads[path].shape, dims[path])
                for path, total, stack in zip(grads, totals, stacks, strict=True)
            }

        return in_range(reduce, grads, self.wire, topology), states

    def scatter(self, rows: jax.Array, topology: Topology) -> jax.Array:
        """Returns, on the device at place i of each group, the sum of all devices' row i."""
        own = reduce_scatter(rows, self.wire, Groups(topology.shards), topology.link)
        return self.across_groups(own, topology).astype(rows.dtype)

    def across_groups(self, own: jax.Array, topology: Topology) -> jax.Array:
        """The sum of the groups' shards, sent in `wire` unless that would round too often."""
        groups = Groups(topology.shards)
        narrow = (
            self.wire and topology.link.gpu and 1 < len(groups.grid) <= longest_chain(self.wire)
        )
        return groups.sum_across(own.astype(self.wire) if narrow else own)

    def algorithm(self, link: Link) -> str:
        return "reduce-scatter"


def reduce_scatter(rows: jax.Array, wire: Any, groups: Groups, link: Link) -> jax.Array:
    """Returns, on the device at place i, the sum of row i within its group."""
    if not link.gpu:
        exchange = functools.partial(lax.all_to_all, split_axis=0, concat_axis=0, **groups.within)
        return as_bits(exchange, rows, wire).sum(0)
    x = rows.astype(wire or rows.dtype)
    if not wire or len(rows) <= longest_chain(wire):
        return lax.psum_scatter(x, **groups.within).astype(rows.dtype)
    # Two shorter chains of roundings: within hosts, and then between them.
    grid = np.arange(len(rows)).reshape(
        -1, math.gcd(len(rows), min(link.per_host, longest_chain(wire)))
    )
    x = lax.psum_scatter(x[grid.T], **groups.among(grid))
    x = x if len(grid) <= longest_chain(wire) else x.astype(rows.dtype)
    return lax.psum_scatter(x, **groups.among(grid.T)).astype(rows.dtype)

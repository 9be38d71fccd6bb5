"""A sharded parameter's gradient, reduce-scattered in the backward pass where it appears."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp

from dpjax._collectives.shards import Shard, stacked_shards
from dpjax._core.dtypes import accumulation_dtype, is_floating
from dpjax._core.topology import Link, Topology
from dpjax._reducers.bfloat16 import Bfloat16ReduceScatter
from dpjax._reducers.reduce_scatter import ReduceScatter
from dpjax._reducers.types import Communicator, Grads, Reducer, Stage, States
from dpjax._reducers.wire import in_range


@dataclasses.dataclass(frozen=True)
class ReducedAtUse(Reducer):
    """The reducer for gradients that `scatter` has summed already.

    It only wraps them as `Shard`s.
    """

    dim: int
    wire: Any = None
    stage = Stage.SUMS

    def reduce(self, grads: Grads, states: States, comm: Communicator) -> tuple[Grads, States]:
        def shard(x: jax.Array) -> Shard:
            shape = [
                n * comm.topology.shards if i == self.dim else n for i, n in enumerate(x.shape)
            ]
            return Shard(x, tuple(shape), self.dim)

        return {path: shard(x) for path, x in grads.items()}, states

    def algorithm(self, link: Link) -> str:
        return "reduce-scatter at each use"


def scatter(topology: Topology, wire: Any, grad: jax.Array, dim: int) -> jax.Array:
    """This device's shard of the sum over all devices. `wire` is the compression's dtype."""
    reducer = ReduceScatter(wire if is_floating(grad) else None)
    if not wire and grad.dtype == jnp.bfloat16:
        reducer = Bfloat16ReduceScatter() if topology.link.gpu else ReduceScatter(jnp.bfloat16)

    def reduce(grads: Grads) -> Grads:
        return {"": reducer.scatter(stacked_shards(grads[""], dim, topology.shards), topology)}

    wide = {"": grad.astype(accumulation_dtype(grad.dtype))}
    return in_range(reduce, wide, reducer.wire, topology)[""]

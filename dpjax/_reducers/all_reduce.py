"""The default reducer: one all-reduce for each bucket, optionally in 16 bits."""

import dataclasses
import functools
from typing import Any

import jax
from jax import lax

from dpjax._collectives.all_reduce import packed
from dpjax._collectives.groups import Groups
from dpjax._collectives.shards import flat_padded
from dpjax._core.topology import Link, Topology
from dpjax._reducers import gloo
from dpjax._reducers.reduce_scatter import reduce_scatter
from dpjax._reducers.types import Communicator, Grads, Reducer, Stage, States
from dpjax._reducers.wire import as_bits, in_range, longest_chain


@dataclasses.dataclass(frozen=True)
class AllReduce(Reducer):
    wire: Any = None
    stage = Stage.BUCKETS

    def reduce(self, grads: Grads, states: States, comm: Communicator) -> tuple[Grads, States]:
        topology = comm.topology
        algorithm = _ALGORITHMS[self.algorithm(topology.link)]
        reduce = functools.partial(packed, lambda x: algorithm(x, self.wire, topology))
        return in_range(reduce, grads, self.wire, topology), states

    def algorithm(self, link: Link) -> str:
        if not self.wire or (link.gpu and link.devices <= longest_chain(self.wire)):
            return "all-reduce"
        # On the CPU, XLA would widen a 16-bit all-reduce. On many GPUs, it would round too often.
        return "pairwise exchange" if gloo.can_exchange(link) else "reduce-scatter, all-gather"


def all_reduce_leaves(leaves: Grads, comm: Communicator, label: str) -> Grads:
    """All-reduces `leaves` exactly, for other reducers.

    `explain` lists the buckets under `label`.
    """
    named = {label + path: x for path, x in leaves.items()}
    totals = comm.in_buckets(named, dict.fromkeys(named, AllReduce()))
    return {path: totals[label + path] for path in leaves}


def _psum(x: jax.Array, wire: Any, topology: Topology) -> jax.Array:
    total = lax.psum(x.astype(wire or x.dtype), topology.replica_axis).astype(x.dtype)
    return gloo.keep_alive(x, total, topology)


def _in_two_halves(x: jax.Array, wire: Any, topology: Topology) -> jax.Array:
    axis, rows = topology.replica_axis, flat_padded(x, topology.replicas)
    everyone = Groups(topology.replicas)
    own = reduce_scatter(rows.reshape(topology.replicas, -1), wire, everyone, topology.link)
    total = as_bits(lambda x: lax.all_gather(x, axis, tiled=True), own, wire)
    return total[: x.size].reshape(x.shape)


_ALGORITHMS = {
    "all-reduce": _psum,
    "pairwise exchange": gloo.exchange,
    "reduce-scatter, all-gather": _in_two_halves,
}

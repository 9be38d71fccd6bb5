"""The maximum over devices and micro-batches, for the scales of Flax's FP8 layers."""

import dataclasses

import jax

from dpjax._collectives.all_reduce import all_reduce
from dpjax._core.topology import Link
from dpjax._reducers.types import Communicator, Grads, Reducer, Stage, States


@dataclasses.dataclass(frozen=True)
class Max(Reducer):
    """The reducer for FP8 scales, which takes their maximum.

    Such a leaf's "gradient" is its next value, and grows with the largest activation seen.
    """

    stage = Stage.SUMS
    adds = False

    def reduce(self, grads: Grads, states: States, comm: Communicator) -> tuple[Grads, States]:
        own = {path: x.max(0) for path, x in grads.items()}
        with jax.named_scope("dpjax_extremes"):
            return all_reduce(own, comm.topology.replica_axis, "max"), states

    def algorithm(self, link: Link) -> str:
        return "maximum"

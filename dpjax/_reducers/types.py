"""What a reducer is, and the communicator that it works with.

A reducer combines gradients over devices. Like an Optax transformation it is a pair of pure
functions, `init` and `reduce`, and its state is part of the training state. The planner gives each
parameter one reducer. Equal reducers are called together, so that their leaves share collectives.

Each device differentiates a *sum* over its rows. The *denominator*, such as the number of tokens,
is known only after the last bucket, so a reducer's `Stage` says on which side of that it runs.
"""

import abc
import dataclasses
import enum
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from dpjax._collectives.all_reduce import reduce_buckets
from dpjax._collectives.buckets import Bucket, plan_buckets
from dpjax._collectives.cost_model import BucketLimits
from dpjax._core.dtypes import is_floating
from dpjax._core.placement import ShardingRule
from dpjax._core.state import ReducerState
from dpjax._core.topology import Link, Topology
from dpjax._core.trees import Path

Grads = dict[Path, Any]
States = dict[Path, ReducerState]


class Stage(enum.Enum):
    BUCKETS = enum.auto()
    """It runs in the backward pass, on one bucket of undivided sums at a time, without state."""
    SUMS = enum.auto()
    """It runs after the buckets, on all of its undivided sums."""
    GRADIENTS = enum.auto()
    """It runs after the division, when the sum of the devices' arrays is the gradient."""


class Reducer(abc.ABC):
    """A way to combine gradients over devices.

    Subclasses are frozen dataclasses, so that equal settings compare equal.
    """

    stage = Stage.GRADIENTS
    adds = True
    """Whether micro-batches' gradients are added. Otherwise `reduce` gets them concatenated."""
    wire: Any = None
    """The dtype that a bucket is sent in, if that is not its own."""

    def accepts(self, leaf: jax.ShapeDtypeStruct) -> bool:
        """Whether it can compress this parameter. The others are all-reduced as they are."""
        return is_floating(leaf)

    def init(self, leaf: jax.ShapeDtypeStruct) -> ReducerState | None:
        """One device's first state for one parameter."""
        return None

    @abc.abstractmethod
    def reduce(self, grads: Grads, states: States, comm: "Communicator") -> tuple[Grads, States]:
        """The combined gradients, with the same bits on every device, and the next states."""

    def algorithm(self, link: Link) -> str:
        """What `explain` calls it."""
        return type(self).__name__


class BucketRecord(NamedTuple):
    """One bucket's line in `explain`."""

    names: tuple[str, ...]
    dtype: np.dtype
    nbytes: int
    algorithm: str
    times: int = 1
    """The number of layers, if it is reduced inside a scan."""


@dataclasses.dataclass(frozen=True)
class Communicator:
    """The devices and bucket sizes of one trace of a step, with a record of its buckets."""

    topology: Topology
    limits: BucketLimits
    chains: bool = False
    """Whether each bucket waits for the one before."""
    sharding: ShardingRule | None = None
    records: list[BucketRecord] = dataclasses.field(default_factory=list)

    def in_buckets(self, leaves: Grads, reducers: Mapping[str, Reducer]) -> Grads:
        """Reduces each leaf with its reducer, bucket by bucket.

        The keys of `leaves` are their names in `explain`, in the order that they are computed.
        """
        link = self.topology.link

        def reduce(bucket: Bucket, parts: Grads) -> Grads:
            reducer = reducers[bucket.leaves[0]]
            self.record(bucket, reducer)
            return reducer.reduce(parts, {}, self)[0]

        # A single device has nothing to send, so packing would be all cost.
        buckets: tuple[Bucket, ...] = ()
        if link.devices > 1:
            buckets = plan_buckets(leaves, self.limits, reducers, self.chains)
        return reduce_buckets(
            leaves, buckets, reduce, self.chains, len(self.records), "dpjax_bucket"
        )

    def record(self, bucket: Bucket, reducer: Reducer, times: int = 1) -> None:
        dtype = np.dtype(reducer.wire or bucket.dtype)
        nbytes = bucket.nbytes // bucket.dtype.itemsize * dtype.itemsize
        algorithm = reducer.algorithm(self.topology.link)
        self.records.append(BucketRecord(bucket.leaves, dtype, nbytes, algorithm, times))

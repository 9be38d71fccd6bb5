"""How a leaf of the training state is stored on the devices."""

import dataclasses
import math
from typing import Any

from jax.sharding import PartitionSpec as P

from dpjax._core.dtypes import is_inexact
from dpjax._core.topology import Topology


@dataclasses.dataclass(frozen=True)
class Replicated:
    """Every device has the whole leaf."""

    def spec(self, topology: Topology) -> P:
        return P()


@dataclasses.dataclass(frozen=True)
class Sharded:
    """Every device has one shard, cut along `dim`. With None, the leaf is flattened and padded."""

    dim: int | None

    def spec(self, topology: Topology) -> P:
        return P(*[None] * (self.dim or 0), topology.shard_axis)


@dataclasses.dataclass(frozen=True)
class PerDevice:
    """Every device has a value of its own. They are stacked along the first axis."""

    def spec(self, topology: Topology) -> P:
        return P(topology.replica_axis)


Placement = Replicated | Sharded | PerDevice
REPLICATED = Replicated()


def should_shard(x: Any, shards: int) -> bool:
    """Counters and other tiny leaves stay replicated."""
    return is_inexact(x) and math.prod(x.shape) >= shards


def shard_dim(shape: tuple[int, ...], shards: int) -> int | None:
    """The first axis that divides evenly."""
    return next((dim for dim, length in enumerate(shape) if length % shards == 0), None)

"""How a leaf of the training state is stored on the devices."""

import dataclasses
import itertools
import math
from collections.abc import Iterable
from typing import Any

from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

from dpjax._core.dtypes import is_inexact
from dpjax._core.topology import AXIS, HYBRID_AXES, Topology

_LONG_AXIS = 256  # Longer than any usual stack of layers.


@dataclasses.dataclass(frozen=True)
class Replicated:
    """Every device has the whole leaf."""

    def spec(self, topology: Topology) -> P:
        return P()


@dataclasses.dataclass(frozen=True)
class Sharded:
    """Every device has one shard, cut along `dim`. With None, the leaf is flattened and padded."""

    dim: int | None

    def spec(self, topology: Topology) -> P | NamedSharding:
        """A spec of the step's mesh cannot describe groups, so those get a whole sharding."""
        before = [None] * (self.dim or 0)
        if topology.shards == topology.replicas:
            return P(*before, AXIS)
        return NamedSharding(topology.hybrid_mesh, P(*before, HYBRID_AXES[1]))


@dataclasses.dataclass(frozen=True)
class PerDevice:
    """Every device has a value of its own. They are stacked along the first axis."""

    def spec(self, topology: Topology) -> P:
        return P(topology.replica_axis)


Placement = Replicated | Sharded | PerDevice
REPLICATED = Replicated()


@dataclasses.dataclass(frozen=True)
class ShardingRule:
    """Places a leaf by its shape alone, so a parameter, its gradient and its moments agree."""

    shards: int
    smallest: int
    """The fewest numbers in a sharded leaf. Counters and other tiny leaves stay replicated."""
    avoids_layers: bool = False
    """Whether to pass over short axes. The loss is not traced yet, and a short axis may stack
    layers, which must be gathered one at a time. Of the rest, the first needs no transposition."""
    table_lengths: frozenset[int] = frozenset()
    """What has a sparse table's rows is cut into whole rows, or not at all."""
    other_shapes: frozenset[tuple[int, ...]] = frozenset()
    """Of parameters that are no tables, and may be as long as one by chance."""

    def __call__(self, x: Any) -> Placement:
        shape = tuple(x.shape)
        dims = [dim for dim, length in enumerate(shape) if length % self.shards == 0]
        if shape and shape[0] in self.table_lengths and shape not in self.other_shapes:
            return Sharded(0) if 0 in dims else REPLICATED
        if not is_inexact(x) or math.prod(shape) < self.smallest:
            return REPLICATED
        if self.avoids_layers:
            dims.sort(key=lambda dim: -min(shape[dim], _LONG_AXIS))
        return Sharded(dims[0] if dims else None)


def smallest_sharded(sizes: Iterable[int], shards: int) -> int:
    """Small parameters stay whole, to save gathers, while they add under 4% to a device's share."""
    sizes = sorted(sizes)
    budget = 0.04 * sum(sizes) / (shards - 1)
    pairs = zip(sizes, itertools.accumulate(sizes), strict=True)
    return max(shards, min(next(size for size, total in pairs if total > budget), 1 << 20))


def stored_shards(x: Any) -> tuple[int, int] | None:
    """(axis, number of shards) if `x` has a sharding that `Sharded` could have given it."""
    sharding = getattr(x, "sharding", None)
    if not isinstance(sharding, NamedSharding):
        return None
    axis = {(AXIS,): AXIS, HYBRID_AXES: HYBRID_AXES[1]}.get(sharding.mesh.axis_names)
    used = {name: dim for dim, name in enumerate(sharding.spec) if name is not None}
    if list(used) != [axis] or sharding.mesh.shape[axis] == 1:
        return None
    return used[axis], sharding.mesh.shape[axis]

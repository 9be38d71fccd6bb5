"""Placements: how a value is spread over the devices, in the state and inside a step."""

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
    """Every device has the whole value."""

    def spec(self, topology: Topology) -> P:
        return P()


@dataclasses.dataclass(frozen=True)
class Split:
    """Every device has one shard of the value, cut along `axis`."""

    axis: int
    inner: int | None = 1
    """For the batch axis, how many consecutive entries belong to one row.

    After a reshape the axis may stand for (outer, rows, inner), flattened. None means that the
    value is constant along the axis, so that any reading is right.
    """

    def spec(self, topology: Topology) -> P | NamedSharding:
        """A spec of the step's mesh cannot describe groups, so those get a whole sharding."""
        before = [None] * self.axis
        if topology.shards == topology.replicas:
            return P(*before, AXIS)
        return NamedSharding(topology.hybrid_mesh, P(*before, HYBRID_AXES[1]))


@dataclasses.dataclass(frozen=True)
class Flattened:
    """No axis of the value divides evenly, so it is flattened, padded and then split."""

    def spec(self, topology: Topology) -> P | NamedSharding:
        return Split(0).spec(topology)


@dataclasses.dataclass(frozen=True)
class Partial:
    """Every device has one term of the value, and the terms combine by `op`."""

    op: str = "sum"


@dataclasses.dataclass(frozen=True)
class PerDevice:
    """Every device has a value of its own. They are stacked along the first axis."""

    def spec(self, topology: Topology) -> P:
        return P(topology.replica_axis)


Stored = Replicated | Split | Flattened | PerDevice
"""The placements of the state's leaves."""
Placement = Replicated | Split | Flattened | Partial
"""The placements of values inside a step."""
REPLICATED, FLATTENED = Replicated(), Flattened()


def axis_of(placement: Stored | Placement) -> int | None:
    """The axis that a value is split along, if it has one."""
    return placement.axis if isinstance(placement, Split) else None


def split_along(dim: int | None) -> Split | Flattened:
    return FLATTENED if dim is None else Split(dim)


@dataclasses.dataclass(frozen=True)
class ShardingRule:
    """Places a leaf by its shape alone, so a parameter, its gradient and its moments agree."""

    shards: int
    smallest: int
    """The fewest numbers in a sharded leaf. Counters and other tiny leaves stay replicated."""
    table_lengths: frozenset[int] = frozenset()
    """The sparse tables' numbers of rows.

    A leaf of such a length is split along its first axis, or not at all.
    """
    other_shapes: frozenset[tuple[int, ...]] = frozenset()
    """The shapes of parameters that are not tables, and may be as long as one by chance."""

    def __call__(self, x: Any) -> Stored:
        shape = tuple(x.shape)
        dims = [dim for dim, length in enumerate(shape) if length % self.shards == 0]
        if shape and shape[0] in self.table_lengths and shape not in self.other_shapes:
            return Split(0) if 0 in dims else REPLICATED
        if not is_inexact(x) or math.prod(shape) < self.smallest:
            return REPLICATED
        # The loss is not traced yet, and a short axis may stack layers, which are gathered and
        # reduced one at a time. Of the long axes, the first needs no transposition.
        dims.sort(key=lambda dim: -min(shape[dim], _LONG_AXIS))
        return Split(dims[0]) if dims else FLATTENED


def smallest_sharded(sizes: Iterable[int], shards: int) -> int:
    """The size from which a parameter is sharded.

    Small parameters stay whole, to save gathers, while they add under 4% to a device's share.
    """
    sizes = sorted(sizes)
    budget = 0.04 * sum(sizes) / (shards - 1)
    pairs = zip(sizes, itertools.accumulate(sizes), strict=True)
    return max(shards, min(next(size for size, total in pairs if total > budget), 1 << 20))


def stored_shards(x: Any) -> tuple[int, int] | None:
    """(axis, number of shards) if `x` has a sharding that `Split` could have given it."""
    sharding = getattr(x, "sharding", None)
    if not isinstance(sharding, NamedSharding):
        return None
    axis = {(AXIS,): AXIS, HYBRID_AXES: HYBRID_AXES[1]}.get(sharding.mesh.axis_names)
    used = {name: dim for dim, name in enumerate(sharding.spec) if name is not None}
    if list(used) != [axis] or sharding.mesh.shape[axis] == 1:
        return None
    return used[axis], sharding.mesh.shape[axis]

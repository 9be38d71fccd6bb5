"""Collectives among the devices that hold the shards of one array.

Consecutive devices form a *group*, which holds each sharded array once. Usually there is one group.
Hybrid sharding has several, and a sum over all devices is then a sum *within* each group and one
*across* the groups.
"""

import dataclasses
from typing import Any

import jax
import numpy as np
from jax import lax

from dpjax._core.topology import AXIS


@dataclasses.dataclass(frozen=True)
class Groups:
    """The mesh's devices in consecutive groups of `size`. Its methods work only inside a step."""

    size: int

    @property
    def grid(self) -> np.ndarray:
        """The devices' numbers, with a row for each group."""
        return np.arange(lax.axis_size(AXIS)).reshape(-1, self.size)

    @property
    def within(self) -> dict[str, Any]:
        """The arguments that keep a collective of `lax` within each group."""
        grid = self.grid
        return {"axis_name": AXIS, "axis_index_groups": grid.tolist() if len(grid) > 1 else None}

    def among(self, places: np.ndarray) -> dict[str, Any]:
        """The arguments that keep a collective within smaller sets of devices.

        Each row of `places` is one such set, in each group.
        """
        devices = self.grid[:, places].reshape(-1, places.shape[1])
        return {"axis_name": AXIS, "axis_index_groups": devices.tolist()}

    def place(self) -> jax.Array:
        """This device's number in its group."""
        index = lax.axis_index(AXIS)
        return index % self.size if len(self.grid) > 1 else index

    def sum_across(self, x: jax.Array) -> jax.Array:
        """Sums `x` over the devices that have this device's number, one in each group."""
        grid = self.grid
        return lax.psum(x, AXIS, axis_index_groups=grid.T.tolist()) if len(grid) > 1 else x

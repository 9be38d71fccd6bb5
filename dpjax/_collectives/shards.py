"""Cutting arrays into one shard for each device, and putting them together again.

An array is cut along an axis that divides evenly. If none does, it is flattened and padded.
JAX has no sharding for that, so the state holds such a leaf as a `Shard` node, which remembers the
true shape.
"""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import Mesh

from dpjax._collectives.buckets import plan_buckets
from dpjax._collectives.cost_model import BucketLimits
from dpjax._collectives.groups import Groups
from dpjax._collectives.packing import bitcast_pack, bitcast_unpack
from dpjax._core.trees import Path, PyTree, by_path
from dpjax._runtime.mesh import replicated, using

Shape = tuple[int, ...]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Shard:
    """This device's shard of an array of `shape`. Outside a step, `data` is all the shards."""

    data: jax.Array
    shape: Shape = dataclasses.field(metadata={"static": True})
    dim: int | None = dataclasses.field(default=None, metadata={"static": True})


def is_shard(node: Any) -> bool:
    return isinstance(node, Shard)


def flat_padded(x: jax.Array, shards: int) -> jax.Array:
    return jnp.pad(x.ravel(), (0, -x.size % shards))


def _divisible(x: jax.Array, dim: int | None, shards: int) -> tuple[jax.Array, int]:
    return (flat_padded(x, shards), 0) if dim is None else (x, dim)


def in_shape(x: jax.Array, shape: Shape) -> jax.Array:
    return x if x.shape == shape else x[: math.prod(shape)].reshape(shape)


def stacked_shards(x: jax.Array, dim: int | None, shards: int) -> jax.Array:
    """Every device's shard of `x`, along a new first axis."""
    x, dim = _divisible(x, dim, shards)
    return jnp.moveaxis(x.reshape(*x.shape[:dim], shards, -1, *x.shape[dim + 1 :]), dim, 0)


def own_shard(x: jax.Array, dim: int | None, groups: Groups) -> Shard:
    even, axis = _divisible(x, dim, groups.size)
    length = even.shape[axis] // groups.size
    start = groups.place() * length
    data = lax.dynamic_slice_in_dim(even, start, length, axis, allow_negative_indices=False)
    return Shard(data, x.shape, dim)


def whole_shapes(tree: PyTree) -> PyTree:
    """The shapes of the whole arrays."""

    def one(x: Any) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(x.shape, (x.data if is_shard(x) else x).dtype)

    return jax.tree.map(one, tree, is_leaf=is_shard)


def padded_with(shard: Shard, value: Any, groups: Groups) -> jax.Array:
    """The shard's data, with `value` in any padding."""
    if shard.dim is not None:
        return shard.data
    real = math.prod(shard.shape) - groups.place() * shard.data.size
    padding = jnp.array(value, shard.data.dtype)
    return jnp.where(jnp.arange(shard.data.size) < real, shard.data, padding)


def all_gather_shards(
    shards: Mapping[Any, Shard], groups: Groups, limits: BucketLimits
) -> dict[Any, jax.Array]:
    """The whole arrays, on every device, by one all-gather for each bucket."""
    shapes = {key: whole_shapes(x) for key, x in shards.items()}
    results = {}
    for bucket in plan_buckets(shapes, limits):
        own = [shards[key].data[None] for key in bucket.leaves]
        with jax.named_scope("dpjax_shards"):
            words = bitcast_pack(own)
            gathered = [lax.all_gather(x, tiled=True, **groups.within) for x in words]
        for key, x in zip(bucket.leaves, bitcast_unpack(gathered, own), strict=True):
            dim = shards[key].dim or 0
            x = lax.collapse(jnp.moveaxis(x, 0, dim), dim, dim + 2)
            results[key] = in_shape(x, shapes[key].shape)
    return results


def unpadded(tree: PyTree, mesh: Mesh) -> PyTree:
    """Outside a step, `tree` with each `Shard` node replaced by a replicated array of its shape."""
    leaves = by_path(tree, is_shard)
    if not (padded := {path: x for path, x in leaves.items() if is_shard(x)}):
        return tree
    with using(mesh):
        leaves |= jax.jit(_unpad, out_shardings=replicated(mesh))(padded)
    return jax.tree.structure(tree, is_shard).unflatten(leaves.values())


def _unpad(shards: dict[Path, Shard]) -> dict[Path, jax.Array]:
    return {path: in_shape(shard.data, shard.shape) for path, shard in shards.items()}

"""Arrays cut into one piece for each device."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import Mesh

from dpjax._collectives.costs import Sizes
from dpjax._collectives.plan import plan_buckets
from dpjax._collectives.words import from_words, to_words
from dpjax._trees import PyTree
from dpjax._world.join import AXIS
from dpjax._world.mesh import replicated, using

Shape = tuple[int, ...]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Piece:
    """This device's piece of an array of `shape`, cut along the first axis that divides evenly.

    If none does, the array is flattened and padded first. Outside a step, `data` is all pieces.
    """

    data: jax.Array
    shape: Shape = dataclasses.field(metadata={"static": True})


def is_piece(node: Any) -> bool:
    return isinstance(node, Piece)


def even_axis(shape: Shape, devices: int) -> int | None:
    return next((axis for axis, length in enumerate(shape) if length % devices == 0), None)


def cuttable(x: jax.Array, devices: int) -> tuple[jax.Array, int]:
    """`x` in a shape that divides evenly, and along which axis."""
    axis = even_axis(x.shape, devices)
    return (jnp.pad(x.ravel(), (0, -x.size % devices)), 0) if axis is None else (x, axis)


def uncut(x: jax.Array, shape: Shape) -> jax.Array:
    """The inverse of `cuttable`."""
    return x if x.shape == shape else x[: math.prod(shape)].reshape(shape)


def all_pieces(x: jax.Array) -> jax.Array:
    """Every device's piece of `x`, along a new first axis."""
    devices = lax.axis_size(AXIS)
    x, axis = cuttable(x, devices)
    return jnp.moveaxis(x.reshape(*x.shape[:axis], devices, -1, *x.shape[axis + 1 :]), axis, 0)


def own_piece(x: jax.Array) -> Piece:
    even, axis = cuttable(x, lax.axis_size(AXIS))
    length = even.shape[axis] // lax.axis_size(AXIS)
    start = lax.axis_index(AXIS) * length
    data = lax.dynamic_slice_in_dim(even, start, length, axis, allow_negative_indices=False)
    return Piece(data, x.shape)


def padded_with(piece: Piece, value: Any) -> jax.Array:
    """The piece's data, with `value` in any padding."""
    if even_axis(piece.shape, lax.axis_size(AXIS)) is not None:
        return piece.data
    real = math.prod(piece.shape) - lax.axis_index(AXIS) * piece.data.size
    return jnp.where(jnp.arange(piece.data.size) < real, piece.data, piece.data.dtype.type(value))


def wholes(pieces: Sequence[Piece], sizes: Sizes) -> list[jax.Array]:
    """The arrays, on every device, by one all-gather for each bucket."""
    shapes = [jax.ShapeDtypeStruct(piece.shape, piece.data.dtype) for piece in pieces]
    results = {}
    for bucket in plan_buckets(shapes, sizes):
        own = [pieces[i].data[None] for i in bucket.leaves]
        gathered = [lax.all_gather(words, AXIS, tiled=True) for words in to_words(own)]
        for i, x in zip(bucket.leaves, from_words(gathered, own), strict=True):
            axis = even_axis(pieces[i].shape, len(x)) or 0
            x = lax.collapse(jnp.moveaxis(x, 0, axis), axis, axis + 2)
            results[i] = uncut(x, pieces[i].shape)
    return [results[i] for i in range(len(pieces))]


def unpadded(tree: PyTree, mesh: Mesh) -> PyTree:
    """Outside a step, `tree` with each leaf in its own shape. Padded ones end on every device."""
    leaves, structure = jax.tree.flatten(tree, is_piece)
    padded = {i: x for i, x in enumerate(leaves) if is_piece(x)}
    if not padded:
        return tree
    with using(mesh):
        whole = jax.jit(_uncut_all, out_shardings=replicated(mesh))(padded)
    return structure.unflatten(whole.get(i, x) for i, x in enumerate(leaves))


def _uncut_all(pieces: dict[int, Piece]) -> dict[int, jax.Array]:
    return {i: uncut(piece.data, piece.shape) for i, piece in pieces.items()}

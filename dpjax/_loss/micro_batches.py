"""A device's rows as micro-batches, each with its context."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from dpjax._core.topology import AXIS
from dpjax._core.trees import PyTree
from dpjax._data.batch import Batch, fill_padding
from dpjax._data.rows import repeat_to
from dpjax._loss.rewrite import Rewritten
from dpjax._loss.traces import Args
from dpjax._loss.types import Context
from dpjax._partition.rows.parts import Part, parts_of, with_order


class MicroBatch(NamedTuple):
    data: PyTree
    key: jax.Array | None
    """The micro-batch's random key, or None if all parts share the key of one device."""
    row_keys: jax.Array
    part: Part

    def args(self, params: PyTree, ctx: Context) -> Args:
        key = ctx.key if self.key is None else self.key
        own = {"key": key, "mask": self.part.mask, "row_keys": self.row_keys}
        return params, self.data, dataclasses.replace(ctx, **own)


def row_keys(key: jax.Array, places: jax.Array) -> jax.Array:
    key = jax.random.fold_in(key, np.uint32(2**32 - 1))  # No device has this number.
    return jax.vmap(jax.random.fold_in, (None, 0))(key, places.ravel()).reshape(places.shape)


def micro_batches(batch: Batch, key: jax.Array, accumulate: int, shared_key: bool) -> MicroBatch:
    """This device's micro-batches, stacked along a new first axis."""
    rows = -(-len(batch.mask) // accumulate)

    def split(x: jax.Array) -> jax.Array:
        return repeat_to(x, accumulate * rows).reshape(accumulate, rows, *x.shape[1:])

    parts = parts_of(split(jnp.pad(batch.mask, (0, accumulate * rows - len(batch.mask)))))
    keys = None
    if not shared_key:
        device_key = jax.random.fold_in(key, lax.axis_index(AXIS))
        keys = jax.vmap(jax.random.fold_in, (None, 0))(device_key, jnp.arange(accumulate))
    return MicroBatch(jax.tree.map(split, batch.data), keys, row_keys(key, parts.places), parts)


def _with_twins(micro: MicroBatch) -> MicroBatch:
    """`micro`, in which each row of padding has the data, the place and the key of one real row.

    One row's data at another's place may give NaN where no real row does, as the distance to itself
    off the diagonal does under a square root. A mask would not keep that out of the gradient.
    """
    rows = micro.data, micro.row_keys, micro.part.places
    flat = jax.tree.map(lambda x: x.reshape(micro.part.mask.size, *x.shape[2:]), rows)
    filled = fill_padding(Batch(flat, micro.part.mask.ravel())).data
    data, keys, places = jax.tree.map(lambda x, like: x.reshape(like.shape), filled, rows)
    return micro._replace(data=data, row_keys=keys, part=micro.part._replace(places=places))


def last_of(micro: MicroBatch) -> MicroBatch:
    return jax.tree.map(lambda x: x[-1], micro)


def prepared_for(fn: Rewritten, micro: MicroBatch) -> MicroBatch:
    """`micro`, with what `fn` needs to know of the rows' places in the global batch."""
    may_be_padded = (fn.whole_rows or 0) < fn.setting.parts * micro.part.mask.shape[1]
    if may_be_padded and (fn.whole_rows or fn.uses_positions):
        micro = _with_twins(micro)
    return micro._replace(part=with_order(micro.part, fn.whole_rows)) if fn.whole_rows else micro

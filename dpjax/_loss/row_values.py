"""Moving `PerRow` values between the whole batch and a device's rows.

A value that rows carry is stored for `length` rows, split over the devices if that divides. If the
padded batch has exactly that many rows, each keeps its position and nothing is sent. Otherwise the
real rows take the stored values in order, which costs two all-gathers.
"""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import Mesh

from dpjax._collectives.guard import raise_if
from dpjax._core.per_row import Rows
from dpjax._core.topology import AXIS
from dpjax._core.trees import PyTree
from dpjax._data.batch import Batch, on_rows
from dpjax._loss.padding import mask_on_host
from dpjax._partition.rows.parts import parts_of
from dpjax._runtime.compat import is_tracing

_MOST_COMPILED_CUTS = 8


def _gathered(x: jax.Array) -> jax.Array:
    with jax.named_scope("dpjax_per_row"):
        return lax.all_gather(x, AXIS, tiled=True)


def _keeps_positions(mask: jax.Array, length: int | None) -> bool:
    return len(mask) * lax.axis_size(AXIS) == length


def _positions(mask: jax.Array, length: int | None) -> jax.Array:
    if _keeps_positions(mask, length):
        return lax.axis_index(AXIS) * len(mask) + jnp.arange(len(mask))
    return parts_of(mask[None]).places[0]


def read_carried(stored: Rows, mask: jax.Array, length: int | None) -> Rows:
    """The values of this device's rows."""

    def one(x: jax.Array) -> jax.Array:
        if _keeps_positions(mask, length) and len(x) == len(mask):
            return x
        whole = x if len(x) == length else _gathered(x)
        return whole.at[_positions(mask, length)].get(mode="clip")

    return {name: one(x) for name, x in stored.items()}


def write_carried(stored: Rows, new: Rows, mask: jax.Array, length: int | None) -> Rows:
    """`stored`, with the `new` values of the real rows."""

    def one(x: jax.Array, new: jax.Array) -> jax.Array:
        if _keeps_positions(mask, length) and len(x) == len(mask):
            return jnp.where(on_rows(mask, x), new, x)
        start = 0 if len(x) == length else lax.axis_index(AXIS) * len(x)
        where = _gathered(jnp.where(mask, _positions(mask, length), -1)) - start
        return x.at[jnp.where(where >= 0, where, len(x))].set(_gathered(new), mode="drop")

    return {name: one(x, new[name]) for name, x in stored.items()}


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class PaddedRows:
    """An array of all real rows and then padding.

    A program's shapes cannot depend on the number of real rows.
    """

    values: jax.Array


def in_batch_order(own: jax.Array, mask: jax.Array) -> PaddedRows:
    masks = _gathered(mask)
    return PaddedRows(_gathered(own)[jnp.flatnonzero(masks, size=len(masks))])


def _real_rows(batch: Batch, mesh: Mesh) -> np.ndarray | None:
    """The mask, unless only the user's own compiled program will know it."""
    return None if batch._real is None and is_tracing() else mask_on_host(batch, mesh)


def without_padding(results: PyTree, batch: Batch, mesh: Mesh, compiled: set[int]) -> PyTree:
    """`results` with an array for each `PaddedRows`, cut to the real rows if those are known.

    Cutting on the devices compiles for each count, and cutting on the host waits for the step. So
    the first few counts, which this adds to `compiled`, do the former.
    """
    mask = _real_rows(batch, mesh)
    count = None if mask is None or mask.all() else int(mask.sum())
    if count is not None and len(compiled) < _MOST_COMPILED_CUTS:
        compiled.add(count)

    def one(x: Any) -> Any:
        if not isinstance(x, PaddedRows):
            return x
        if count is None or count in compiled or is_tracing():
            return x.values if count is None else x.values[:count]
        rows = np.asarray(x.values)[:count]
        return jax.make_array_from_callback(rows.shape, x.values.sharding, rows.__getitem__)

    return jax.tree.map(one, results, is_leaf=lambda x: isinstance(x, PaddedRows))


def refuse_other_rows(length: int, batch: Batch, mesh: Mesh) -> None:
    """Raises on every process unless it is certain which stored value each row has."""
    if batch.mask.shape[0] == length:
        return
    message = (
        f"the model state has PerRow values for {length} rows, and this batch has {{}} that cannot "
        "be matched with them. Give init one value for each row of the whole batch. A shorter "
        "batch may lack only its last rows, or use one size with shard_batches(size=...)."
    )
    # With fewer rows on each device, a process's rows would take the values of the one before it.
    in_place = not mesh.is_multi_process or batch.mask.shape[0] == length + -length % mesh.size
    known = _real_rows(batch, mesh)
    mask = batch.mask if known is None else known
    count, has_no_gap = mask.sum(), (mask[1:] <= mask[:-1]).all()
    is_wrong = (count > length) | ((count < length) & ~(has_no_gap & in_place))
    if known is None:
        raise_if(is_wrong, message, count)
    elif is_wrong:
        raise ValueError(message.format(count))

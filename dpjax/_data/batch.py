"""Rows on devices, with the mask that tells real ones from padding."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import Mesh

from dpjax._collectives.all_reduce import all_reduce, gather_by_sum
from dpjax._core.dtypes import is_key
from dpjax._core.topology import AXIS
from dpjax._core.trees import PyTree
from dpjax._data.rows import repeat_to
from dpjax._runtime.mesh import by_rows


@dataclasses.dataclass(frozen=True, eq=False)
class Batch:
    """A global batch, split by rows over the devices. It is a pytree.

    Attributes:
        data: The user's pytree, padded so that every device has the same number of rows.
        mask: True for real rows.

    Example:
        >>> batch = dpjax.shard({"x": np.arange(3.0)})
        >>> np.asarray(batch.data["x"])[np.asarray(batch.mask)]
        array([0., 1., 2.], dtype=float32)
    """

    data: PyTree
    mask: jax.Array
    # True if every padding row is known to be a copy of a real row, so `fill_padding` can skip it.
    _filled: bool = dataclasses.field(default=False, init=False, repr=False)
    # Each device's number of real rows, where the host knows them all. It is no part of the
    # pytree, or a short batch would compile anew.
    _real: tuple[int, ...] | None = dataclasses.field(default=None, init=False, repr=False)
    # The cursor of the stream that it came from, and the position after it. See `positions.py`.
    _origin: Any = dataclasses.field(default=None, init=False, repr=False)


def known_batch(data: PyTree, mask: Any, filled: bool, real: Sequence[int] | None = None) -> Batch:
    """A `Batch` with its private fields set, which the public constructor cannot do."""
    batch = Batch(data, mask)
    vars(batch).update(_filled=filled, _real=real and tuple(real))
    return batch


_KEYS = jax.tree_util.GetAttrKey("data"), jax.tree_util.GetAttrKey("mask")
jax.tree_util.register_pytree_with_keys(
    Batch,
    lambda batch: (tuple(zip(_KEYS, (batch.data, batch.mask), strict=True)), batch._filled),
    lambda filled, children: known_batch(*children, filled=filled),  # type: ignore[misc]
    lambda batch: ((batch.data, batch.mask), batch._filled),
)


def prefix_mask(real: Sequence[int], per_device: int) -> np.ndarray:
    """The global mask when each device's first `real[device]` rows are real."""
    return (np.arange(per_device) < np.array(real)[:, None]).ravel()


def split_count(count: int, per_device: int, devices: int) -> list[int]:
    """How many of `count` rows each device gets, when they are filled in order."""
    return [min(per_device, max(0, count - i * per_device)) for i in range(devices)]


def place(rows: PyTree, mesh: Mesh, per_device: int, real: Sequence[int], known: bool) -> Batch:
    """Pads this process's `rows` and puts them on its devices.

    `real` is each device's number of real rows. Unless `known`, only this process's are right.
    """
    data = jax.tree.map(lambda x: _place_leaf(x, mesh, per_device), rows)
    flags = prefix_mask(real, per_device)
    mask = jax.make_array_from_callback(flags.shape, by_rows(mesh), flags.__getitem__)
    return known_batch(data, mask, known and any(real), real if known else None)


def _place_leaf(x: Any, mesh: Mesh, per_device: int) -> jax.Array:
    devices = mesh.local_devices
    if isinstance(x, jax.Array) and len(x) == per_device * mesh.size and not mesh.is_multi_process:
        return jax.device_put(x, by_rows(mesh))
    x = repeat_to(np.asarray(x), per_device * len(devices))
    parts = jax.device_put(list(x.reshape(len(devices), per_device, *x.shape[1:])), devices)
    shape = (per_device * mesh.size, *x.shape[1:])
    return jax.make_array_from_single_device_arrays(shape, by_rows(mesh), parts)


def local_blocks(x: jax.Array) -> dict[int, np.ndarray]:
    """This process's parts of an array that is split by rows, by their first row."""
    blocks = {shard.index[0].start or 0: np.asarray(shard.data) for shard in x.addressable_shards}
    return dict(sorted(blocks.items()))


def fill_padding(batch: Batch) -> Batch:
    """Inside a step, overwrites masked rows with a real one, from another device if need be.

    A mask keeps a NaN out of the loss, but not out of the gradient.
    """
    if batch._filled:
        return batch
    if any(map(is_key, jax.tree.leaves(batch.data))):
        return _with_key_data(fill_padding, batch)
    mine = jax.tree.map(lambda x: x[jnp.argmax(batch.mask)], batch.data)
    has_rows = gather_by_sum(batch.mask.any(), AXIS) > 0
    lender = lax.axis_index(AXIS) == jnp.argmax(has_rows)

    def borrow() -> PyTree:
        return all_reduce(jax.tree.map(lambda x: jnp.where(lender, x, x.dtype.type(0)), mine), AXIS)

    spare = lax.cond(has_rows.all(), lambda: mine, borrow)
    data = jax.tree.map(lambda x, row: jnp.where(on_rows(batch.mask, x), x, row), batch.data, spare)
    return Batch(data, batch.mask)


def _with_key_data(fn: Callable[[Batch], Batch], batch: Batch) -> Batch:
    """`fn` of a batch whose random keys are integers meanwhile, since keys cannot be summed."""

    def wrapped(x: jax.Array, like: jax.Array) -> jax.Array:
        return jax.random.wrap_key_data(x, impl=jax.random.key_impl(like)) if is_key(like) else x

    data = jax.tree.map(lambda x: jax.random.key_data(x) if is_key(x) else x, batch.data)
    return Batch(jax.tree.map(wrapped, fn(Batch(data, batch.mask)).data, batch.data), batch.mask)


def on_rows(mask: Any, x: Any) -> Any:
    """`mask` with axes added at its end, so that it broadcasts against `x`."""
    return mask.reshape(mask.shape + (1,) * (x.ndim - mask.ndim))


def aligned_mask(mask: Any, x: Any) -> jax.Array | None:
    """A mask of the leading axes, such as `ctx.mask`, made to broadcast as Flax's masks do."""
    if mask is None:
        return None
    mask = jnp.asarray(mask, bool)
    return on_rows(mask, x) if mask.shape == x.shape[: mask.ndim] else mask

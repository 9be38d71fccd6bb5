"""Rows on devices, with the mask that tells real ones from padding."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P

from dpjax._collectives.all_reduce import all_reduce, gather_by_sum
from dpjax._core.dtypes import is_key
from dpjax._core.topology import AXIS
from dpjax._core.trees import PyTree
from dpjax._data.lengths import Padder
from dpjax._data.positions import TICKET_WORDS, Ticket, ticket_words
from dpjax._data.rows import as_arrays, count_rows, repeat_to
from dpjax._runtime.mesh import by_rows


@dataclasses.dataclass(frozen=True, eq=False)
class Batch:
    """A global batch, split by rows over the devices. It is a pytree.

    Attributes:
        data: The user's pytree, padded so that every device has the same number of rows.
        mask: True for real rows. Without one, every row is real. Inside your own `jit`,
            `Batch(data)` is how arrays that hold the rows of all processes go into a step.
        position: Where the batch lies in its data, as an array whose layout is not public.
            `dataclasses.replace(batch, data=...)` keeps it.

    Example:
        >>> batch = dpjax.shard({"x": np.arange(3.0)})
        >>> np.asarray(batch.data["x"])[np.asarray(batch.mask)]
        array([0., 1., 2.], dtype=float32)
    """

    data: PyTree
    mask: jax.Array = None  # type: ignore[assignment]
    position: jax.Array | None = dataclasses.field(default=None, kw_only=True, repr=False)
    # True if every padding row is known to be a copy of a real row, so `fill_padding` can skip it.
    _filled: bool = dataclasses.field(default=False, init=False, repr=False)
    # The rest is known only to the host. It is no part of the pytree, or each batch would compile.
    # Each device's number of real rows, where the host knows them all.
    _real: tuple[int, ...] | None = dataclasses.field(default=None, init=False, repr=False)
    # The ticket whose words `position` holds.
    _ticket: Ticket | None = dataclasses.field(default=None, kw_only=True, repr=False)
    # The padder that has padded the batch's sequences, if any.
    _padder: Padder | None = dataclasses.field(default=None, kw_only=True, repr=False)
    # True if each process brought its own rows, so that their results are listed by rank.
    _by_rank: bool = dataclasses.field(default=False, kw_only=True, repr=False)

    def __post_init__(self) -> None:
        if self.mask is None:
            rows = count_rows(as_arrays(self.data, "batch"), "batch")
            vars(self).update(mask=np.ones(rows, bool), _filled=True)


def known_batch(
    data: PyTree, mask: Any, position: Any, filled: bool, real: Sequence[int] | None = None
) -> Batch:
    """A `Batch` with its private fields set, which the public constructor cannot do."""
    batch = object.__new__(Batch)
    vars(batch).update(data=data, mask=mask, position=position)
    vars(batch).update(_filled=filled, _real=real and tuple(real))
    return batch


def _children(batch: Batch) -> tuple[Any, ...]:
    return batch.data, batch.mask, batch.position


_KEYS = tuple(map(jax.tree_util.GetAttrKey, ("data", "mask", "position")))
jax.tree_util.register_pytree_with_keys(
    Batch,
    lambda batch: (tuple(zip(_KEYS, _children(batch), strict=True)), batch._filled),
    lambda filled, children: known_batch(*children, filled=filled),  # type: ignore[misc]
    lambda batch: (_children(batch), batch._filled),
)


def ticket_copies(ticket: Ticket | None, mesh: Mesh) -> np.ndarray:
    """A batch's `position`: one copy for each device, so that it splits as the rows do."""
    return np.tile(ticket_words(ticket), mesh.size)


def ticket_on_devices(batch: Batch, mesh: Mesh) -> jax.Array | None:
    """Inside `jit`, the words of the batch's ticket. None if it has none, or not a whole one."""
    copies = batch.position
    if copies is None or copies.dtype != np.uint32 or copies.shape != (TICKET_WORDS * mesh.size,):
        return None
    specs: Any = {"in_specs": P(AXIS), "out_specs": P()}
    return jax.shard_map(lambda own: own, mesh=mesh, check_vma=False, **specs)(copies)


def ticket_of(batch: Any) -> Ticket | None:
    """The batch's ticket.

    It is None for plain arrays, and for a batch that is not as its stream made it.
    """
    return batch._ticket if isinstance(batch, Batch) else None


def note_trained(batch: Any) -> None:
    """Tells the batch's loop that it was used, and not only looked at."""
    if ticket := ticket_of(batch):
        ticket.loop.trained = ticket.after


def prefix_mask(real: Sequence[int], per_device: int) -> np.ndarray:
    """The global mask when each device's first `real[device]` rows are real."""
    return (np.arange(per_device) < np.array(real)[:, None]).ravel()


def split_count(count: int, per_device: int, devices: int) -> list[int]:
    """How many of `count` rows each device gets, when they are filled in order."""
    return [min(per_device, max(0, count - i * per_device)) for i in range(devices)]


def place(
    rows: PyTree,
    mesh: Mesh,
    per_device: int,
    real: Sequence[int],
    known: bool,
    ticket: Ticket | None = None,
    padder: Padder | None = None,
    by_rank: bool = True,
) -> Batch:
    """Pads this process's `rows` and puts them on its devices.

    `real` is each device's number of real rows. Unless `known`, only this process's are right.
    """
    data = jax.tree.map(lambda x: _place_leaf(x, mesh, per_device), rows)
    mask, position = (
        jax.make_array_from_callback(x.shape, by_rows(mesh), x.__getitem__)
        for x in (prefix_mask(real, per_device), ticket_copies(ticket, mesh))
    )
    batch = known_batch(data, mask, position, known and any(real), real if known else None)
    vars(batch).update(_ticket=ticket, _padder=padder, _by_rank=by_rank)
    return batch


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

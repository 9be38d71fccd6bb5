"""One global batch from each process's own rows.

A compiled step needs the same number of rows on every device, but processes may have different
numbers of rows, or none. So each process makes an *offer*, and the offers are all-gathered. All
then pad to the same *rows per device*, and a mask marks the *real* rows. Padding repeats real rows,
since zeros can be NaN in a model. A process with no rows borrows one from another.

Every process reads every offer for each batch, so an offer is only a few integers: the row count, a
checksum of the rows' dtypes and shapes, one of their values, and the lengths of the axes that
are to be padded.

A loader that has ended says so, and its process takes part with padding until all have ended.
"""

import functools
from collections.abc import Callable
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from dpjax import host
from dpjax._core.agreement import checksum, require_same
from dpjax._core.checks import MOST_ROWS, check_count
from dpjax._core.trees import PyTree
from dpjax._data.batch import (
    Batch,
    known_batch,
    local_blocks,
    place,
    prefix_mask,
    split_count,
    ticket_copies,
    ticket_of,
)
from dpjax._data.lengths import Padder, flat_lengths, padder_for
from dpjax._data.positions import Ticket
from dpjax._data.rows import as_arrays, count_rows, own_rows, repeat_to, row_count, row_types
from dpjax._data.same_rows import SameRows
from dpjax._host.exchange import exchange
from dpjax._runtime.compat import is_tracing
from dpjax._runtime.mesh import by_rows, data_mesh, owners
from dpjax._runtime.world import init

RowCounts = dict[Any, set[int]]
"""The rows per device that have been used so far, for each type of row."""
_ENDED = -1  # In place of a row count.


def shard(
    batch: PyTree,
    *,
    size: int | None = None,
    pad: PyTree = None,
    pad_side: Literal["right", "left"] = "right",
    mesh: Mesh | None = None,
) -> Batch:
    """Pads this process's rows and places them on its devices. Every process calls it.

    Args:
        batch: A pytree of arrays with the same first axis: any number of rows, zero too.
        size: The most rows that any process passes. It fixes the shape, and saves the exchange of
            counts between processes, unless there is a `pad`.
        pad: A fill value for sequences of any length, or a pytree prefix of them, in which None
            or a missing key leaves a leaf alone. Further axes are padded to the longest on any
            process. So that few shapes compile, the second axis is rounded up in each leaf that
            `pad` names. One value for all leaves rounds only matrices of signed integers, which
            are taken for tokens, and the leaves that are as long as those.
        pad_side: "left" puts the fill before the values.
        mesh: The devices to use, if not all of the job's.

    Example:
        >>> int(dpjax.shard({"x": np.ones((5, 2))}, size=16).mask.sum())
        5
    """
    size = None if size is None else check_count("size", size, most=MOST_ROWS)
    padder = padder_for(pad, pad_side, single_batch=True)
    return to_batch(batch, data_mesh(mesh), size=size, padder=padder)


def to_batch(
    batch: PyTree,
    mesh: Mesh,
    *,
    size: int | None = None,
    sizes: RowCounts | None = None,
    padder: Padder | None = None,
    same_rows: SameRows | None = None,
) -> Batch:
    """Whatever a step accepts, as a `Batch` on `mesh`."""
    if isinstance(batch, Batch) and _lies_on(batch.mask, mesh):
        return batch
    is_whole, ticket = isinstance(batch, Batch) and _is_without_mask(batch), ticket_of(batch)
    if is_whole:
        batch = batch.data
    elif isinstance(batch, Batch):
        if any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves(batch)):
            return _with_masked_padding(batch, mesh)
        batch = _real_rows(batch)
    if is_tracing() or any(map(_is_global, jax.tree.leaves(batch))):
        return _from_global(batch, mesh, is_whole and is_tracing())
    if size is None or padder or init().size == 1:
        fetch = functools.partial(own_rows, batch)
        return shard_together(fetch, mesh, size, sizes, padder, same_rows, ticket)  # type: ignore[return-value]
    # `size` fixes the shape, so no counts are exchanged, and the other processes' stay unknown.
    rows = _at_most(own_rows(batch), size)
    counts = [size] * init().size
    per_device = _rows_per_device(counts, mesh)
    counts[init().rank] = row_count(rows)
    return place(rows, mesh, per_device, _real_counts(counts, per_device, mesh), known=False)


def shard_together(
    fetch: Callable[[], PyTree | None],
    mesh: Mesh,
    size: int | None,
    sizes: RowCounts | None,
    padder: Padder | None,
    same_rows: SameRows | None,
    ticket: Ticket | None = None,
) -> Batch | None:
    """Exchanges counts, then places the rows that `fetch` returns. None if no process has any.

    A short batch is padded to one of `sizes`, so that it needs no program of its own.
    """
    rows = None
    types: dict[str, str] = {}
    same_rows = same_rows if init().size > 1 else None

    def offer() -> np.ndarray:
        nonlocal rows, types
        if (rows := fetch()) is None:
            return np.array([_ENDED, 0, 0], "<i8")
        shapes = padder.shapes(rows) if padder else {}
        count, types = row_count(_at_most(rows, size)), row_types(rows, shapes)
        digest = int(checksum(repr(sorted(types.items()))), 16)
        values = same_rows.checksum(rows) if same_rows else 0
        return np.array([count, digest, values, *flat_lengths(shapes)], "<i8")

    call = "shard (for loaders of different lengths, use shard_batches)"
    terms = {"call": call, "size": str(size), "pad": repr(padder)}
    offers = exchange(lambda: (terms, [offer().view(np.uint8)]))
    offered, digests, values = np.stack([own[:24] for own in offers]).view("<i8").T
    if (offered == _ENDED).all():
        return None
    counts = np.maximum(offered, 0).tolist()
    # An empty array's dtype is often accidental, so it counts only if no process has rows.
    ranks = np.flatnonzero(offered > 0 if any(counts) else offered == 0).tolist()
    if (digests[ranks] != digests[ranks[0]]).any():
        everyone = host.all_gather_object(types)
        advice = "Give rows the same dtypes and shapes everywhere. For sequences, pass pad=."
        require_same({rank: everyone[rank] for rank in ranks}, advice)
    if same_rows:
        same_rows.compare(values, rows)
    if len(ranks) < len(offers):
        borrowed = host.broadcast_object(jax.tree.map(lambda x: x[:1], rows), root=ranks[0])
        rows = rows if init().rank in ranks else borrowed
    if padder:
        rows = padder.padded(rows, np.stack([offers[rank] for rank in ranks]).view("<i8")[:, 3:])
    per_device = _rows_per_device(counts if size is None else [size] * len(counts), mesh)
    if sizes is not None:
        used = sizes.setdefault(tuple(row_types(rows).items()), set())
        per_device = min((n for n in used if n >= per_device), default=per_device)
        used.add(per_device)
    real = _real_counts(counts, per_device, mesh)
    return place(rows, mesh, per_device, real, known=True, ticket=ticket, padder=padder)


def _at_most(rows: PyTree, size: int | None) -> PyTree:
    if size is not None and row_count(rows) > size:
        raise ValueError(
            f"the batch has {row_count(rows)} rows, more than size={size}. "
            "Set size to the most rows that one process passes."
        )
    return rows


def _rows_per_device(counts: list[int], mesh: Mesh) -> int:
    return max(1, int(np.ceil(np.array(counts) / np.bincount(owners(mesh))).max()))


def _real_counts(counts: list[int], per_device: int, mesh: Mesh) -> list[int]:
    """Each device's number of real rows, from each process's."""
    devices = np.bincount(owners(mesh)).tolist()
    shares = [iter(split_count(c, per_device, d)) for c, d in zip(counts, devices, strict=True)]
    return [next(shares[rank]) for rank in owners(mesh)]


def _is_without_mask(batch: Batch) -> bool:
    """Whether the batch was built as `Batch(data)`, with no mask.

    It may have been through a `jit` or a `scan` since, which keep all but the mask's values.
    """
    if not batch._filled or batch._real is not None or batch.position is not None:
        return False
    with jax.ensure_compile_time_eval():  # A traced function may have closed over the batch.
        return isinstance(batch.mask, jax.core.Tracer) or bool(batch.mask.all())


def _with_masked_padding(batch: Batch, mesh: Mesh) -> Batch:
    """A batch of all processes' rows, with as many more as the devices need to divide it."""
    rows = count_rows(Batch(batch.data, batch.mask), "batch")
    padding = -rows % mesh.size
    data = jax.tree.map(lambda x: repeat_to(x, rows + padding), batch.data)
    return Batch(data, jnp.pad(batch.mask, (0, padding)))


def _lies_on(mask: Any, mesh: Mesh) -> bool:
    if isinstance(mask, jax.core.Tracer):
        return not mask.size % mesh.size
    if isinstance(mask, jax.ShapeDtypeStruct):
        return True
    return isinstance(mask, jax.Array) and mask.sharding.is_equivalent_to(by_rows(mesh), 1)


def _is_global(x: Any) -> bool:
    if isinstance(x, jax.Array):
        return not x.is_fully_addressable
    return isinstance(x, jax.ShapeDtypeStruct)


def _real_rows(batch: Batch) -> PyTree:
    """This process's real rows of a batch that was built by hand, or for another mesh."""
    parts = as_arrays({"data": batch.data, "mask": batch.mask}, "batch")
    count_rows(parts, "batch")
    if _is_global(batch.mask):
        mesh = data_mesh(batch.mask.sharding.mesh)  # type: ignore[attr-defined]
        padded = _with_masked_padding(Batch(**parts), mesh)
        parts = jax.device_put({"data": padded.data, "mask": padded.mask}, by_rows(mesh))
        parts = jax.tree.map(lambda x: np.concatenate(list(local_blocks(x).values())), parts)
    return jax.tree.map(lambda x: np.asarray(x)[np.asarray(parts["mask"], bool)], parts["data"])


def _from_global(batch: PyTree, mesh: Mesh, is_promised: bool) -> Batch:
    """A batch from arrays that already hold every process's rows, traced or abstract ones too.

    A traced array does not show that it does, so with several processes it must be promised.
    """
    rows = as_arrays(batch, "batch")
    count = count_rows(rows, "batch")
    local = is_tracing() or not all(map(_is_global, jax.tree.leaves(rows)))
    if init().size > 1 and local and not is_promised:
        raise ValueError(
            "dpjax cannot tell whether these arrays hold one process's rows or those of all. "
            "For all processes' rows, made inside your jit, pass dpjax.Batch(data). For this "
            "process's own rows, call dpjax.shard outside jit, and pass the Batch in."
        )
    per_device = max(1, -(-count // mesh.size))
    real = split_count(count, per_device, mesh.size)

    def pad(rows: PyTree) -> tuple[PyTree, Any, Any]:
        padded = jax.tree.map(lambda x: repeat_to(x, per_device * mesh.size), rows)
        return padded, prefix_mask(real, per_device), ticket_copies(None, mesh)

    if any(isinstance(x, jax.ShapeDtypeStruct) for x in jax.tree.leaves(rows)):
        data, mask, position = jax.eval_shape(pad, rows)
    else:
        parts = pad(rows)
        data, mask, position = parts if is_tracing() else jax.device_put(parts, by_rows(mesh))
    return known_batch(data, mask, position, filled=count > 0, real=real)

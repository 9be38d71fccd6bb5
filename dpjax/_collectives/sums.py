"""Summing one bucket over the data axis: by which algorithm, and in which type on the wire."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from dpjax._collectives.costs import Link
from dpjax._collectives.pieces import Piece, all_pieces
from dpjax._collectives.plan import Bucket
from dpjax._collectives.reduce import packed
from dpjax._world.compat import barriers_stop_fusion
from dpjax._world.h100 import GPUS_PER_HOST
from dpjax._world.join import AXIS

WIRES = {"bf16": jnp.bfloat16, "fp16": jnp.float16}
_SWAP_BYTES = 128 << 10


def _longest_chain(wire: Any) -> int:
    """NCCL rounds after each addition, and a type stops counting at four times this many terms."""
    return 1 << (jnp.finfo(wire).nmant - 1)


def algorithm(bucket: Bucket, link: Link) -> str:
    if bucket.way.scatter:
        return "scatter"
    pair = link.devices == 2 and not link.gpu and barriers_stop_fusion()
    if pair and bucket.way.wire:
        return "swap by psum"
    if pair and link.swaps and bucket.nbytes >= _SWAP_BYTES:
        return "swap"
    # On the CPU, XLA would widen a half-precision psum again.
    if bucket.way.wire and not (
        link.gpu and link.devices <= _longest_chain(WIRES[bucket.way.wire])
    ):
        return "scatter, gather"
    return "psum"


def sum_bucket(link: Link, bucket: Bucket, parts: list[jax.Array]) -> list[Any]:
    """Each part's sum, the same bits on every device, or with `scatter` a `Piece` of it."""
    wire = WIRES.get(bucket.way.wire or "")
    if wire == jnp.float16:
        scales = list(_scales(parts))
        parts = [x * scale for x, scale in zip(parts, scales, strict=True)]
    totals: list[Any]
    if bucket.way.scatter:
        totals = _scatter_parts(parts, link, wire)
    else:
        totals = packed(functools.partial(_SUMS[algorithm(bucket, link)], link, wire), parts)
    if wire == jnp.float16:
        totals = jax.tree.map(lambda s, x: jax.tree.map(lambda x: x / s, x), scales, totals)
    return totals


def _scales(parts: list[jax.Array]) -> jax.Array:
    """For each part, the power of two that puts the largest possible sum just inside float16."""
    own = jnp.stack([jnp.where(jnp.isfinite(x), abs(x), 0).max() for x in parts])
    exponents = jnp.frexp(lax.pmax(own, AXIS))[1]
    top, limit = 15 - (lax.axis_size(AXIS) - 1).bit_length(), -jnp.finfo(own.dtype).minexp
    return jnp.ldexp(jnp.ones_like(own), jnp.clip(top - exponents, -limit, limit))


def _moved(collective: Any, x: jax.Array, wire: Any) -> jax.Array:
    """A collective that only moves `x`. As integers, narrow floats stay narrow on the CPU."""
    if not wire:
        return collective(x)
    return collective(x.astype(wire).view(jnp.uint16)).view(wire).astype(x.dtype)


def _psum(link: Link, wire: Any, x: jax.Array) -> jax.Array:
    total = lax.psum(x.astype(wire or x.dtype), AXIS).astype(x.dtype)
    if link.gpu or not link.overlaps:
        return total
    # Never chosen, `x` still keeps its memory until the update. Otherwise XLA gives that to the
    # backward pass, which must then wait for the collective.
    return jnp.where(lax.axis_index(AXIS) < 0, x, total)


def _swap(link: Link, wire: Any, x: jax.Array) -> jax.Array:
    # XLA would compute `x` again in each part of the update, and fuse a product into this sum,
    # which then rounds differently on the two devices.
    x = lax.optimization_barrier(x)
    return x + lax.ppermute(x, AXIS, [(0, 1), (1, 0)])


def _swap_by_psum(link: Link, wire: Any, x: jax.Array) -> jax.Array:
    # Of Gloo's collectives only psum keeps a slow link busy both ways. The wrapped sum of two
    # devices' bits, less one's own, is the other's.
    own = lax.optimization_barrier(x.astype(wire).view(jnp.uint16))
    other = lax.psum(own, AXIS) - own
    return own.view(wire).astype(x.dtype) + other.view(wire).astype(x.dtype)


def _scatter_gather(link: Link, wire: Any, x: jax.Array) -> jax.Array:
    rows = jnp.pad(x.ravel(), (0, -x.size % link.devices)).reshape(link.devices, -1)
    total = _moved(lambda x: lax.all_gather(x, AXIS, tiled=True), _scatter(link, wire, rows), wire)
    return total[: x.size].reshape(x.shape)


_SUMS = {
    "psum": _psum,
    "swap": _swap,
    "swap by psum": _swap_by_psum,
    "scatter, gather": _scatter_gather,
}


def _scatter(link: Link, wire: Any, rows: jax.Array) -> jax.Array:
    """On device i, the sum of all devices' row i."""
    if not link.gpu:
        return _moved(lambda x: lax.all_to_all(x, AXIS, 0, 0), rows, wire).sum(0)
    x = rows.astype(wire or rows.dtype)
    if not wire or link.devices <= _longest_chain(wire):
        return lax.psum_scatter(x, AXIS).astype(rows.dtype)
    # Within hosts, and then between them.
    near = math.gcd(link.devices, GPUS_PER_HOST)
    grid = np.arange(link.devices).reshape(-1, near)
    x = lax.psum_scatter(x[grid.T], AXIS, axis_index_groups=grid.tolist())
    x = x if len(grid) <= _longest_chain(wire) else x.astype(rows.dtype)
    return lax.psum_scatter(x, AXIS, axis_index_groups=grid.T.tolist()).astype(rows.dtype)


def _scatter_parts(parts: list[jax.Array], link: Link, wire: Any) -> list[Piece]:
    cut = [all_pieces(x) for x in parts]
    flat = _scatter(link, wire, jnp.concatenate([x.reshape(link.devices, -1) for x in cut], 1))
    totals = lax.split(flat, [math.prod(x.shape[1:]) for x in cut])
    return [
        Piece(total.reshape(pieces.shape[1:]), x.shape)
        for total, pieces, x in zip(totals, cut, parts, strict=True)
    ]

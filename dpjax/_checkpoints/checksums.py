"""Sums over arrays, computed on their shards, that do not depend on how an array is split."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from dpjax import host
from dpjax._core.dtypes import is_inexact


class Sums(NamedTuple):
    """The checksum, fingerprint and finiteness of one array."""

    checksum: int | None
    """The array's checksum, or None if its replicas differ."""
    fingerprint: tuple[int, ...]
    """A hash of the array's contents. It is zeros unless a fingerprint was asked for."""
    is_finite: bool


def _words(x: jax.Array, size: int | None) -> tuple[jax.Array, jax.Array]:
    """The bits of `x`, with zeros from element `size` on, and each word's place."""
    if size is not None:
        x = jnp.where(jnp.arange(x.size, dtype=jnp.uint32) < np.uint32(size), x, x.dtype.type(0))
    x = jnp.stack([x.real, x.imag], -1) if jnp.iscomplexobj(x) else x
    x = x.astype(jnp.uint8) if x.dtype == bool else x
    if jax.dtypes.itemsize_bits(x.dtype) < 8:  # Such as int4, which float32 holds exactly.
        x = x.astype(jnp.float32)
    words = lax.bitcast_convert_type(x, f"uint{min(32, 8 * x.dtype.itemsize)}")
    # Places in the flattened array. Flattening would gather one that is sharded.
    places = jnp.zeros((), jnp.uint32)
    for dim, length in enumerate(words.shape):
        places = places * length + lax.broadcasted_iota(jnp.uint32, words.shape, dim)
    return words.astype(jnp.uint32), places


def _not_finite(x: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    """1 for each word of an element that is NaN or infinite. `shape` is that of the words."""
    flags = ~jnp.isfinite(x) if is_inexact(x) else jnp.zeros(x.shape, bool)
    return lax.broadcast_in_dim(flags.astype(jnp.uint32), shape, range(x.ndim))


def _mixed(x: jax.Array) -> jax.Array:
    """A bijection in which every bit changes many others. The constants are MurmurHash3's."""
    for shift, factor in ((16, 0x85EBCA6B), (13, 0xC2B2AE35)):
        x = (x ^ (x >> shift)) * np.uint32(factor)
    return x ^ (x >> 16)


def _totals(*terms: jax.Array) -> jax.Array:
    """Sums each of two or more terms, all in one reduction.

    XLA's CPU backend fuses that with what computes them, while it writes a lone sum's terms to
    memory first, which takes ten times as long.
    """
    zeros, axes = (np.uint32(0),) * len(terms), range(terms[0].ndim)
    return jnp.stack(lax.reduce(terms, zeros, lambda a, b: tuple(map(lax.add, a, b)), axes))


@functools.partial(jax.jit, static_argnums=(1, 2))
def sums(
    arrays: Sequence[jax.Array], sizes: Sequence[int | None], fingerprinted: Sequence[bool]
) -> jax.Array:
    """For each array a checksum, a count of what is not finite, and two words of fingerprint.

    The checksum finds damage. It is linear, so it cannot tell an array from its negative, and only
    the fingerprint may decide that an array has been saved before.
    """

    def one(x: jax.Array, size: int | None, has_fingerprint: bool) -> jax.Array:
        words, places = _words(x, size)
        # Odd weights, so that a change in any one word changes the sum.
        weighted = words * (2 * places + 1)
        faults = _not_finite(x, words.shape)
        if has_fingerprint:
            first = _mixed(words ^ (places * np.uint32(0x9E3779B1)))
            return _totals(weighted, faults, first, _mixed(first + places))
        return jnp.pad(_totals(weighted, faults), (0, 2))

    return jnp.stack(list(map(one, arrays, sizes, fingerprinted)))


def on_all_replicas(
    arrays: Mapping[Any, jax.Array], sizes: Mapping[Any, int], fingerprinted: Sequence[Any] = ()
) -> dict[Any, Sums]:
    """The `Sums` of each array, compared across the replicas of all processes.

    `sizes` has the unpadded number of elements of each padded array.
    """
    groups: dict[Any, list[Any]] = {}  # One program cannot take arrays on different devices.
    for key, x in arrays.items():
        devices = getattr(getattr(x.sharding, "mesh", None), "device_ids", None)
        groups.setdefault(x.sharding if devices is None else tuple(devices.flat), []).append(key)
    found: dict[Any, set[tuple[int, ...]]] = {key: set() for key in arrays}
    marked = set(fingerprinted)
    for keys in groups.values():
        static = tuple(map(sizes.get, keys)), tuple(key in marked for key in keys)
        with jax.set_mesh(None):
            result = sums([arrays[key] for key in keys], *static)
        own = {np.asarray(shard.data).tobytes() for shard in result.addressable_shards}
        for version in set().union(*host.all_gather_object(own)):
            rows = np.frombuffer(version, np.uint32).reshape(result.shape).tolist()
            for key, row in zip(keys, rows, strict=True):
                found[key].add(tuple(row))
    return {key: _agreed(rows) for key, rows in found.items()}


def _agreed(rows: set[tuple[int, ...]]) -> Sums:
    checksum, _, *fingerprint = min(rows)
    is_finite = not any(faults for _, faults, *_ in rows)
    return Sums(checksum if len(rows) == 1 else None, tuple(fingerprint), is_finite)

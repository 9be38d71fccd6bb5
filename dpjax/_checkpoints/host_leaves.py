"""Pytrees other than a `TrainState`, whose leaves may be numbers, NumPy arrays or on one device.

Such leaves are saved as replicated arrays, and come back as what the argument of `restore` has.
Devices may hold no 64-bit types, so those travel as their bits, in a last axis of uint32.
"""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from dpjax._checkpoints import format as contents
from dpjax._checkpoints.format import Manifest, name_of
from dpjax._collectives.shards import is_shard
from dpjax._core.checks import narrow
from dpjax._core.trees import PyTree

_ON_HOST = np.ndarray | np.generic | int | float | complex


def _map(fn: Any, tree: PyTree, *rest: PyTree) -> PyTree:
    """`jax.tree.map` with each leaf's name in the manifest as the first argument."""
    names = map(name_of, contents.flatten(tree))
    return jax.tree.map(lambda *leaves: fn(next(names), *leaves), tree, *rest, is_leaf=is_shard)


def wide_dtypes(tree: PyTree) -> dict[str, str]:
    """By name, the dtypes of the leaves that a device could not hold exactly."""
    leaves = contents.flatten(tree).items()
    dtypes = {name_of(k): np.asarray(x).dtype for k, x in leaves if isinstance(x, _ON_HOST)}
    return {k: x.name for k, x in dtypes.items() if jax.dtypes.canonicalize_dtype(x) != x}


def not_finite(tree: PyTree, wide: Mapping[str, str]) -> list[str]:
    """The names of the `wide` leaves that hold a NaN or an infinity, which their words hide."""
    named = {name_of(keys): x for keys, x in contents.flatten(tree).items()}
    return [name for name in wide if not np.isfinite(named[name]).all()]


def as_words(tree: PyTree, wide: Mapping[str, str]) -> PyTree:
    def one(name: str, x: Any) -> Any:
        return np.array(x, wide[name], order="C")[..., None].view(np.uint32) if name in wide else x

    return _map(one, tree)


def shapes_as_saved(tree: PyTree, manifest: Manifest, whole: Any) -> PyTree:
    """The shapes to read for `tree`. `whole` is the sharding that replicates."""
    wide = manifest.get("wide", {})

    def one(name: str, x: Any) -> Any:
        if is_shard(x) or (name not in wide and is_global(x)):
            return x
        like = np.asarray(x) if isinstance(x, _ON_HOST) else x
        if name in wide and _is_same_kind(np.dtype(wide[name]), like.dtype):
            words = np.dtype(wide[name]).itemsize // 4
            return jax.ShapeDtypeStruct((*like.shape, words), np.uint32, sharding=whole)
        dtype = jax.dtypes.canonicalize_dtype(like.dtype, allow_extended_dtype=True)
        return jax.ShapeDtypeStruct(like.shape, dtype, sharding=whole)

    return _map(one, tree)


def as_given(loaded: PyTree, given: PyTree, manifest: Manifest) -> PyTree:
    """`loaded`, with each leaf of the same kind as in `given`, which came from `kinds`."""
    wide = manifest.get("wide", {})

    def one(name: str, x: Any, like: Any) -> Any:
        if is_shard(x) or (name not in wide and is_global(like)):
            return x
        if jax.dtypes.issubdtype(x.dtype, jax.dtypes.prng_key):
            data = _placed(np.array(jax.random.key_data(x)), like)
            return jax.random.wrap_key_data(data, impl=jax.random.key_impl(x))
        value = np.array(x).view(wide[name])[..., 0] if name in wide else np.array(x)
        if not isinstance(like, _ON_HOST):
            return _placed(narrow(name, value), like)
        if not isinstance(like, np.ndarray | np.generic):
            return value.item()
        value = value.astype(like.dtype) if name not in wide else value
        return value if isinstance(like, np.ndarray) else value[()]

    return _map(one, loaded, given)


def kinds(tree: PyTree) -> PyTree:
    """`tree` without its values on devices. An array that JAX may still move has no sharding."""

    def one(x: Any) -> Any:
        if not isinstance(x, jax.Array):
            return x
        return jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=x.sharding if x.committed else None)

    return jax.tree.map(one, tree)


def is_global(x: Any) -> bool:
    return isinstance(getattr(x, "sharding", None), jax.NamedSharding)


def _is_same_kind(a: np.dtype, b: Any) -> bool:
    return a.kind == getattr(b, "kind", None) and b.itemsize >= 4


def _placed(value: np.ndarray, like: jax.ShapeDtypeStruct) -> jax.Array:
    return jnp.asarray(value) if like.sharding is None else jax.device_put(value, like.sharding)

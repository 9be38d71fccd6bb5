"""The fused all-reduce."""

import functools
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from dpjax._collectives.buckets import Bucket, plan_buckets
from dpjax._collectives.cost_model import BucketBytes, bucket_limits, check_bucket_bytes
from dpjax._collectives.packing import split_bucket
from dpjax._core.checks import narrow
from dpjax._core.dtypes import accumulation_bytes, accumulation_dtype, is_inexact, is_key
from dpjax._core.topology import link_of, traced_platform
from dpjax._core.trees import PyTree, named_leaves


def gather_by_sum(x: jax.Array, axis: Hashable) -> jax.Array:
    """An all-gather for small values, whose result `check_vma` knows to be replicated."""
    mine = jnp.arange(lax.axis_size(axis)) == lax.axis_index(axis)
    return lax.psum(jnp.where(mine.reshape(-1, *[1] * x.ndim), x, 0), axis)


def _product(x: jax.Array, axis: Hashable) -> jax.Array:
    return gather_by_sum(x, axis).prod(0, dtype=x.dtype)


def _extreme(largest: bool, x: jax.Array, axis: Hashable) -> jax.Array:
    collective = lax.pmax if largest else lax.pmin
    if not is_inexact(x):
        return collective(x, axis)
    # Back ends drop NaN on some devices and not on others. As integers in the same order, with NaN
    # at the winning end, floats compare alike everywhere.
    kind = jnp.iinfo(f"int{8 * x.dtype.itemsize}")

    def mirror(bits: jax.Array) -> jax.Array:
        return jnp.where(bits < 0, bits ^ kind.max, bits)

    keys = jnp.where(jnp.isnan(x), kind.max if largest else kind.min, mirror(x.view(kind.dtype)))
    return mirror(collective(keys, axis)).view(x.dtype)


_COLLECTIVES: dict[str, Callable[[jax.Array, Hashable], jax.Array]] = {
    "sum": lax.psum,
    "mean": lax.psum,
    "min": functools.partial(_extreme, False),
    "max": functools.partial(_extreme, True),
    "prod": _product,
}


def all_reduce(
    tree: PyTree,
    axis: Hashable,
    op: Literal["sum", "mean", "min", "max", "prod"] = "sum",
    *,
    bucket_bytes: BucketBytes = "auto",
) -> PyTree:
    """Reduces every leaf over the devices of `axis`, with one collective for each bucket.

    Use it inside `shard_map` or `pmap`. Dtypes are kept: half precision is reduced in float32 and
    rounded once, the mean of integers is rounded down, and the sum of booleans is their "or".

    Args:
        tree: Arrays or scalars.
        axis: The mapped axis, or a tuple of them.
        op: "sum", "mean", "min", "max" or "prod".
        bucket_bytes: The most bytes in a bucket. A leaf of over half that goes alone, uncopied.

    Example:
        >>> x = np.arange(jax.device_count())
        >>> jax.pmap(lambda x: dpjax.all_reduce({"x": x}, "i", "min"), "i")(x)["x"][0].item()
        0
    """
    if op not in _COLLECTIVES:
        raise ValueError(f"op={op!r} is not valid. Pass one of {', '.join(_COLLECTIVES)}.")
    leaves = [_checked(name, x, op) for name, x in named_leaves(tree, "tree").items()]
    devices = lax.axis_size(axis)
    parts: list[Any] = leaves
    if op == "mean":
        # Integers are reduced as quotient and remainder, so that their sum cannot overflow.
        parts = [x if is_inexact(x) else jnp.divmod(_at_least_32(x), devices) for x in leaves]
    flat, structure = jax.tree.flatten(parts)
    link, total = link_of(traced_platform(), devices), sum(map(accumulation_bytes, flat))
    numbered = dict(enumerate(flat))
    buckets = plan_buckets(numbered, bucket_limits(check_bucket_bytes(bucket_bytes), link, total))

    def reduce(_: Bucket, parts: dict[int, jax.Array]) -> dict[int, jax.Array]:
        # Users may differentiate this, and only a static split has a cheap gradient.
        return packed(lambda x: _COLLECTIVES[op](x, axis), parts, lax.split)

    totals = structure.unflatten(reduce_buckets(numbered, buckets, reduce).values())
    if op == "mean":
        totals = [t[0] + t[1] // devices if isinstance(t, tuple) else t / devices for t in totals]
    results = [total.astype(x.dtype) for total, x in zip(totals, leaves, strict=True)]
    return jax.tree.structure(tree).unflatten(results)


def reduce_buckets(
    leaves: Mapping[Any, jax.Array],
    buckets: Sequence[Bucket],
    reduce: Callable[[Bucket, dict[Any, jax.Array]], dict[Any, Any]],
    in_order: bool = False,
    first_number: int = 0,
    scope: str = "dpjax_all_reduce",
) -> dict[Any, Any]:
    """`leaves` in their accumulation dtypes, with `reduce` applied to those of each bucket.

    With `in_order`, no bucket starts before the previous one has finished. Otherwise XLA's GPU
    scheduler may put early buckets after the last one, where no compute is left to overlap them.
    """
    results = {
        key: x.astype(accumulation_dtype(x.dtype)) if x.size else jnp.zeros(x.shape, x.dtype)
        for key, x in leaves.items()
    }
    previous: dict[Any, Any] = {}
    for number, bucket in enumerate(buckets, first_number):
        parts = [results[key] for key in bucket.leaves]
        if in_order and previous:
            parts, previous = lax.optimization_barrier((parts, previous))
            results |= previous
        with jax.named_scope(f"{scope}_{number}"):
            previous = reduce(bucket, dict(zip(bucket.leaves, parts, strict=True)))
        results |= previous
    return results


def packed(
    collective: Callable[[jax.Array], jax.Array],
    parts: Mapping[Any, jax.Array],
    split: Callable[[jax.Array, list[int]], Sequence[jax.Array]] = split_bucket,
) -> dict[Any, jax.Array]:
    """An elementwise `collective` on all of `parts` at once, as one flat array."""
    if len(parts) == 1:
        return {key: collective(x) for key, x in parts.items()}
    flat = collective(lax.concatenate([x.ravel() for x in parts.values()], 0))
    pieces = split(flat, [x.size for x in parts.values()])
    return {key: y.reshape(x.shape) for (key, x), y in zip(parts.items(), pieces, strict=True)}


def _at_least_32(x: jax.Array) -> jax.Array:
    return x.astype(jnp.int32) if x.dtype.itemsize < 4 else x


def _checked(name: str, leaf: Any, op: str) -> jax.Array:
    if is_key(leaf):
        raise TypeError(f"{name} is a random key, which has no {op}. Leave it out of the tree.")
    x = leaf if isinstance(leaf, jax.Array) else jnp.asarray(narrow(name, np.asarray(leaf)))
    if (op == "mean" and x.dtype == bool) or (op in ("min", "max") and jnp.iscomplexobj(x)):
        raise TypeError(f"{name} is {x.dtype}, which has no {op}. Convert it to a real float.")
    return x

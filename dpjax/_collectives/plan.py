"""Which leaves travel together. Plain data, from shapes and dtypes alone."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, Literal

import jax.numpy as jnp
import numpy as np

from dpjax._checks import check_count

BucketBytes = int | Literal["auto"]

_AUTO_BYTES = 4 << 20


@dataclasses.dataclass(frozen=True)
class Bucket:
    """Leaves, by position, that share one collective."""

    dtype: np.dtype
    leaves: tuple[int, ...]
    nbytes: int


def wide(dtype: Any) -> np.dtype:
    """The dtype that sums are taken in: bfloat16 stops counting at 256, float16 at 2,048."""
    dtype = np.dtype(dtype)
    if jnp.issubdtype(dtype, jnp.floating) and dtype.itemsize < 4:
        return np.dtype(np.float32)
    return np.dtype(np.int32) if dtype == np.bool_ else dtype


def bucket_limit(bucket_bytes: BucketBytes) -> int:
    return _AUTO_BYTES if bucket_bytes == "auto" else check_count("bucket_bytes", bucket_bytes)


def plan_buckets(leaves: Sequence[Any], limit: int) -> tuple[Bucket, ...]:
    """Fills buckets of at most `limit` bytes, in order. Empty leaves are in none.

    A leaf of over half the limit goes alone: copying it would cost more than a collective saves.
    """
    groups: list[list[int]] = []
    filling: dict[np.dtype, tuple[list[int], int]] = {}
    sizes = [math.prod(x.shape) * wide(x.dtype).itemsize for x in leaves]
    for i, (leaf, size) in enumerate(zip(leaves, sizes, strict=True)):
        if size > limit // 2:
            groups.append([i])
        elif size:
            group, used = filling.get(wide(leaf.dtype), ([], 0))
            if not group or used + size > limit:
                group, used = [], 0
                groups.append(group)
            group.append(i)
            filling[wide(leaf.dtype)] = group, used + size
    return tuple(
        Bucket(wide(leaves[group[0]].dtype), tuple(group), sum(sizes[i] for i in group))
        for group in groups
    )

"""Which leaves travel together. Plain data, from shapes and dtypes alone."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from dpjax._collectives.costs import Sizes


class Way(NamedTuple):
    """How a leaf travels."""

    wire: str | None = None
    """The name of its compression, "bf16" or "fp16"."""
    scatter: bool = False
    """Whether each device gets only its piece of the sum."""


@dataclasses.dataclass(frozen=True)
class Bucket:
    """Leaves, by position, that share one collective."""

    dtype: np.dtype
    leaves: tuple[int, ...]
    nbytes: int
    """Before any compression."""
    way: Way


def wide(dtype: Any) -> np.dtype:
    """The dtype that sums are taken in: bfloat16 stops counting at 256, float16 at 2,048."""
    dtype = np.dtype(dtype)
    if jnp.issubdtype(dtype, jnp.floating) and dtype.itemsize < 4:
        return np.dtype(np.float32)
    return np.dtype(np.int32) if dtype == np.bool_ else dtype


def wide_bytes(x: Any) -> int:
    return math.prod(x.shape) * wide(x.dtype).itemsize


def _from_the_end(leaves: Sequence[Any], sizes: Sizes, order: list[int]) -> list[int]:
    """`order` reversed, with a huge leaf near its end moved ahead of as many bytes as it has.

    Nothing would hide an embedding, whose gradient comes last. But it needs no other weight's
    gradient, so XLA can compute those while it travels.
    """
    result, later = [], 0
    held: list[int] = []
    for i in reversed(order):
        size = wide_bytes(leaves[i])
        huge = sizes.last < sizes.largest < size
        if held and (huge or later >= wide_bytes(leaves[held[0]])):
            later += wide_bytes(leaves[held[0]])
            result.append(held.pop())
        (held if huge else result).append(i)
        later += 0 if huge else size
    return result + held


def plan_buckets(
    leaves: Sequence[Any], sizes: Sizes, ways: dict[int, Way] | None = None
) -> tuple[Bucket, ...]:
    """Buckets in the order that they fill. Empty leaves are in none.

    `ways` has the positions of the leaves to send, in the order that they come to exist.
    """
    ways = dict.fromkeys(range(len(leaves)), Way()) if ways is None else ways
    groups: list[list[int]] = []
    filling: dict[Any, tuple[list[int], int]] = {}
    later = 0
    for i in _from_the_end(leaves, sizes, list(ways)):
        size, kind = wide_bytes(leaves[i]), (wide(leaves[i].dtype), ways[i])
        if size > sizes.alone:
            groups.append([i])
        elif size:
            group, room = filling.get(kind, ([], 0))
            if size > room:
                group, room = [], min(sizes.largest, max(sizes.last, later))
                groups.append(group)
            group.append(i)
            filling[kind] = group, room - size
        later += size
    return tuple(
        Bucket(
            wide(leaves[group[0]].dtype),
            tuple(group[::-1]),
            sum(wide_bytes(leaves[i]) for i in group),
            ways[group[0]],
        )
        for group in groups[::-1]
    )

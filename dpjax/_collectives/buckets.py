"""Grouping leaves into buckets, each of which takes one collective.

A collective for each leaf would pay the latency hundreds of times, and one for all could not start
before the backward pass ends. So buckets are filled from the last leaf backwards: the last bucket
is small, and each earlier one may be as large as all that follow it, up to a limit. The result is
plain data, from shapes and dtypes alone.
"""

import dataclasses
from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np

from dpjax._collectives.cost_model import BucketLimits
from dpjax._core.dtypes import accumulation_bytes, accumulation_dtype


@dataclasses.dataclass(frozen=True)
class Bucket:
    leaves: tuple[Any, ...]
    """The keys of the bucket's leaves."""
    dtype: np.dtype
    nbytes: int
    """The bucket's size in bytes, before any compression."""


def plan_buckets(
    leaves: Mapping[Any, Any],
    limits: BucketLimits,
    kinds: Mapping[Any, Hashable] | None = None,
    chained: bool = False,
) -> tuple[Bucket, ...]:
    """Buckets in the order that they fill, for `leaves` in the order that they are computed.

    Leaves share a bucket only if their dtypes and `kinds` are equal. Empty leaves are in none.
    `chained` buckets will wait for each other, which decides the order of the backward pass.
    """
    sizes = {key: accumulation_bytes(x) for key, x in leaves.items()}
    dtypes = {key: accumulation_dtype(x.dtype) for key, x in leaves.items()}
    groups: list[list[Any]] = []
    filling: dict[Any, tuple[list[Any], int]] = {}
    later = 0
    for key in _last_first(sizes, limits) if chained else reversed(sizes):
        size, kind = sizes[key], (dtypes[key], kinds[key] if kinds else None)
        if size > limits.alone:
            groups.append([key])
        elif size:
            group, room = filling.get(kind, ([], 0))
            if size > room:
                group, room = [], min(limits.largest, max(limits.last, later))
                groups.append(group)
            group.append(key)
            filling[kind] = group, room - size
        # A large leaf at the end is an embedding. No compute comes with it to hide other buckets.
        later += size if chained or later or size <= limits.alone else 0
    return tuple(
        Bucket(tuple(group[::-1]), dtypes[group[0]], sum(sizes[key] for key in group))
        for group in groups[::-1]
    )


def _last_first(sizes: dict[Any, int], limits: BucketLimits) -> list[Any]:
    """The keys reversed, with a huge leaf near the end moved ahead of as many bytes as it has.

    An embedding's gradient comes last, where no compute would overlap its all-reduce. But it needs
    no other weight's gradient, so XLA can put those off and compute them during that all-reduce.
    """
    result, later = [], 0
    held: list[Any] = []
    for key, size in reversed(sizes.items()):
        huge = limits.last < limits.largest < size
        if held and (huge or later >= sizes[held[0]]):
            later += sizes[held[0]]
            result.append(held.pop())
        (held if huge else result).append(key)
        later += 0 if huge else size
    return result + held

"""Bucket sizes from what a collective costs.

Small buckets start early and so overlap with the backward pass, but each pays the link's latency.
"""

import math
from typing import Literal, NamedTuple

from dpjax._core.checks import check_count
from dpjax._core.topology import Link

BucketBytes = int | Literal["auto"]


class BucketLimits(NamedTuple):
    """Limits for a bucket plan, in bytes."""

    largest: int
    last: int
    """The limit of the last bucket. An earlier one may be as large as all that follow it."""
    alone: int
    """The size above which a leaf is not packed with others."""
    layer: int
    """The size above which one layer's gradient is all-reduced inside the `scan` that makes it."""


def check_bucket_bytes(bucket_bytes: BucketBytes) -> BucketBytes:
    return "auto" if bucket_bytes == "auto" else check_count("bucket_bytes", bucket_bytes)


def bucket_limits(bucket_bytes: BucketBytes, link: Link, total: int) -> BucketLimits:
    """The bucket limits for `total` bytes of gradient on `link`."""
    if bucket_bytes != "auto" or link.devices == 1:
        limit = total if bucket_bytes == "auto" else bucket_bytes
        return BucketLimits(limit, limit, limit // 2, limit // 2)
    # The break-even size, whose transfer takes as long as the latency.
    even = link.latency / (link.seconds(1 << 30) - link.latency) * (1 << 30)
    if link.gpu:
        # Each bucket costs one latency, and the link idles while the first fills. The sum of the
        # two is least at the geometric mean. Only updates overlap the last, so it is small.
        last = even / 2
        if link.per_host < link.devices:
            # A bfloat16 bucket then takes three collectives, and so three latencies. In a small
            # model, a bucket of that size would leave much of the gradient exposed.
            last = min(3 * last, max(last, total / 16))
        largest = max(even, last, math.sqrt(total * even))
    else:
        # On the CPU, latency is work for the core that also computes, so buckets are larger.
        # Between hosts, waiting for the network can overlap, so they are less so.
        size = (4 if link.overlaps else 16) * even
        largest = last = size if total > 2 * size else 2 * size + even  # Not worth splitting.
    alone = min(link.latency * link.copying, largest / 2)
    return BucketLimits(int(largest), int(last), int(alone), 1 << 20)

"""What a collective costs, and the bucket sizes and algorithms that follow.

Nothing is timed at run time, so every process and every restart chooses alike.
"""

import dataclasses
import math
from typing import Literal, NamedTuple

from dpjax._checks import check_count
from dpjax._world.h100 import GPUS_PER_HOST

BucketBytes = int | Literal["auto"]


class Sizes(NamedTuple):
    """Limits for a bucket plan, in bytes."""

    largest: int
    last: int
    """Of the last bucket. An earlier one may be as large as all that follow it."""
    alone: int
    """A leaf above this is not packed with others."""
    layer: int
    """One layer's gradient above this leaves from inside the `scan` that makes it."""


@dataclasses.dataclass(frozen=True)
class Link:
    """The devices of one axis and what joins them."""

    gpu: bool
    devices: int
    latency: float
    """Seconds for an empty all-reduce."""
    bandwidth: float
    """Bytes a second that one device sends."""
    copying: float
    """Bytes a second that one device packs."""
    hosts: int | None = None
    """Of a job on the CPU with several processes, if it is known."""
    swaps: bool = False
    """Whether two devices may exchange a bucket, which spares the copies of Gloo's all-reduce."""

    @property
    def overlaps(self) -> bool:
        """Whether a collective leaves the device free to compute. On one host, Gloo does not."""
        return self.gpu or (self.hosts or 1) > 1

    def seconds(self, nbytes: float) -> float:
        """For one all-reduce."""
        return self.latency + nbytes * 2 * (self.devices - 1) / self.devices / self.bandwidth


def link_of(platform: str, devices: int, hosts: int | None = None) -> Link:
    """The CPU's figures are measured on loopback. The GPU's assume hosts of eight H100s."""
    if platform == "cpu":
        # Between hosts, Gloo would swap by sending one way and then the other.
        return Link(False, devices, 280e-6 * (devices - 1), 1.3e9, 5e9, hosts, hosts == 1)
    hosts = -(-devices // GPUS_PER_HOST)
    latency = 3e-6 * (min(devices, GPUS_PER_HOST) - 1) + 20e-6 * math.log2(hosts)
    return Link(True, devices, latency, 350e9 if hosts == 1 else 300e9, 1.5e12)


def check_bucket_bytes(bucket_bytes: BucketBytes) -> BucketBytes:
    return "auto" if bucket_bytes == "auto" else check_count("bucket_bytes", bucket_bytes)


def bucket_sizes(bucket_bytes: BucketBytes, link: Link, total: int) -> Sizes:
    """For `total` bytes of gradient."""
    if bucket_bytes != "auto" or link.devices == 1:
        limit = total if bucket_bytes == "auto" else bucket_bytes
        return Sizes(limit, limit, limit // 2, limit // 2)
    # The bytes that take as long as the latency.
    even = link.latency / (link.seconds(1 << 30) - link.latency) * (1 << 30)
    if link.gpu:
        # Each bucket costs a latency, and the link idles while one fills: least at this size.
        # Nothing hides the last one, so it is small.
        largest, last = max(even, math.sqrt(total * even)), even / 4
    else:  # On the CPU latency is work, which nothing hides. Waiting for a network can be hidden.
        size = (4 if link.overlaps else 16) * even
        largest = last = size if total > 2 * size else 2 * size + even  # Not worth splitting.
    alone = min(link.latency * link.copying, largest / 2)
    return Sizes(int(largest), int(last), int(alone), 1 << 20)

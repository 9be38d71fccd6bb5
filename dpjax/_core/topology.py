"""The devices of a step, the roles of their mesh axes, and the links between them."""

import dataclasses
import itertools
import math
from collections.abc import Hashable, Iterable

import jax
from jax.sharding import Mesh

AXIS = "data"
"""The mesh axis that the batch is split along. Users know it as `world.axis` and `ctx.axis`."""
HYBRID_AXES = ("group", "shard")
"""Under hybrid sharding, the state's shardings divide `AXIS` into these two."""
GPUS_PER_HOST = 8
"""What is assumed where the hosts are not known."""
NVLINK = 350e9
"""The bytes a second that a GPU is assumed to send within its host."""
NETWORK_CARD = 50e9
"""The bytes a second of one network card of 400 Gbit/s."""


@dataclasses.dataclass(frozen=True)
class Link:
    """What a collective costs. Nothing is timed at run time, so all processes choose alike."""

    gpu: bool
    devices: int
    latency: float
    """Seconds for an empty all-reduce."""
    bandwidth: float
    """Bytes a second that one device sends."""
    copying: float
    """Bytes a second that one device packs into a bucket."""
    per_host: int
    """How many consecutive devices share a host. It divides `devices`."""
    network: float
    """Bytes a second that leave one host, on the slowest network that plans should suit."""
    flops: float
    """One device's rate of float32 matrix products."""

    @property
    def overlaps(self) -> bool:
        """Whether a collective leaves the device free to compute. On one host, Gloo does not."""
        return self.gpu or self.per_host < self.devices

    def seconds(self, nbytes: float) -> float:
        """The time of one ring all-reduce of `nbytes`."""
        return self.latency + nbytes * 2 * (self.devices - 1) / self.devices / self.bandwidth


def link_of(platform: str, devices: int, per_host: int | None = None) -> Link:
    """The assumed link between `devices` devices of `platform`.

    The CPU's figures are measured on loopback. The GPU's assume H100s. Their `bandwidth` is that of
    a network card for each GPU, and their `network` that of one card for each host.
    """
    if platform == "cpu":
        latency = 280e-6 * (devices - 1)
        return Link(False, devices, latency, 1.3e9, 5e9, per_host or devices, 1.3e9, 50e9)
    per_host = per_host or (
        math.gcd(devices, GPUS_PER_HOST) if devices > GPUS_PER_HOST else devices
    )
    hosts = devices // per_host
    latency = 3e-6 * (per_host - 1) + 20e-6 * math.log2(hosts)
    bandwidth = NVLINK if hosts == 1 else min(300e9, NETWORK_CARD * per_host)
    return Link(True, devices, latency, bandwidth, 1.5e12, per_host, NETWORK_CARD, 300e12)


def devices_per_host(hosts: Iterable[Hashable]) -> int:
    """The largest size of equal blocks of consecutive devices that each lie within one host.

    `hosts` has each device's host. A host with more devices than others counts as several.
    """
    return math.gcd(*(len(list(run)) for _, run in itertools.groupby(hosts)))


def traced_platform() -> str:
    """The platform that is being traced for, "cpu" or "gpu".

    Inside `shard_map`, the mesh need not be on the default back end.
    """
    device = jax.sharding.get_abstract_mesh().abstract_device
    return "cpu" if (device.device_kind if device else jax.default_backend()) == "cpu" else "gpu"


@dataclasses.dataclass(frozen=True)
class Topology:
    """A step's mesh, link and sharding groups, for whatever reduces gradients or shards state."""

    mesh: Mesh = dataclasses.field(repr=False)
    link: Link
    shards: int
    """How many consecutive devices share one copy of a sharded leaf: all of them, or a group."""
    replica_axis: str = AXIS
    """The mesh axis that gradients are all-reduced over."""

    @property
    def replicas(self) -> int:
        return self.mesh.shape[self.replica_axis]

    @property
    def hybrid_mesh(self) -> Mesh:
        return Mesh(self.mesh.devices.reshape(-1, self.shards), HYBRID_AXES)

"""The devices of a step, the roles of their mesh axes, and the links between them."""

import dataclasses
import math

import jax
from jax.sharding import Mesh

AXIS = "data"
"""The mesh axis that the batch is split along. Users know it as `world.axis` and `ctx.axis`."""
HYBRID_AXES = ("group", "shard")
"""Under hybrid sharding, the state's shardings divide `AXIS` into these two."""
GPUS_PER_HOST = 8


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
    hosts: int | None = None
    """The number of hosts, for a job of several processes on the CPU, if it is known."""

    @property
    def overlaps(self) -> bool:
        """Whether a collective leaves the device free to compute. On one host, Gloo does not."""
        return self.gpu or (self.hosts or 1) > 1

    def seconds(self, nbytes: float) -> float:
        """The time of one ring all-reduce of `nbytes`."""
        return self.latency + nbytes * 2 * (self.devices - 1) / self.devices / self.bandwidth


def link_of(platform: str, devices: int, hosts: int | None = None) -> Link:
    """The assumed link between `devices` devices of `platform`.

    The CPU's figures are measured on loopback. The GPU's assume hosts of eight H100s.
    """
    if platform == "cpu":
        return Link(False, devices, 280e-6 * (devices - 1), 1.3e9, 5e9, hosts)
    hosts = -(-devices // GPUS_PER_HOST)
    latency = 3e-6 * (min(devices, GPUS_PER_HOST) - 1) + 20e-6 * math.log2(hosts)
    return Link(True, devices, latency, 350e9 if hosts == 1 else 300e9, 1.5e12)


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

"""Setting up hybrid sharding in a job of several processes."""

import collections
import warnings
from collections.abc import Hashable, Sequence

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import PartitionSpec as P

from dpjax._collectives.groups import Groups
from dpjax._core.topology import Topology
from dpjax._execute.per_device import per_device
from dpjax._runtime.mesh import using
from dpjax._runtime.world import host_of


def meet_in_groups(topology: Topology) -> None:
    """Connects the groups, and warns if they do not follow hosts."""
    mesh, groups = topology.mesh, Groups(topology.shards)
    if not mesh.is_multi_process or topology.shards == topology.replicas:
        return
    if not follow_hosts(list(map(host_of, mesh.devices.flat)), topology.shards):
        warnings.warn(
            f"groups of {topology.shards} consecutive devices do not follow this job's hosts, so "
            "gathers cross the network more than they need to. Pass as shard_params a divisor or a "
            "multiple of the devices on one host, and keep a host's devices together in any mesh "
            "of your own.",
            stacklevel=3,
        )

    # The first collective of a set of devices waits only 30 s for them, and compiling a step may
    # take some processes longer than that.
    def meet() -> jax.Array:
        return groups.sum_across(lax.psum(jnp.float32(groups.place()), **groups.within))

    with using(mesh):
        jax.jit(per_device(meet, mesh, (), P()))().block_until_ready()


def follow_hosts(hosts: Sequence[Hashable], size: int) -> bool:
    """Whether each group is inside one host, or made of whole hosts. `hosts` has each device's."""
    everyone = collections.Counter(hosts)
    groups = (collections.Counter(hosts[i : i + size]) for i in range(0, len(hosts), size))
    return all(len(x) == 1 or all(x[name] == everyone[name] for name in x) for x in groups)

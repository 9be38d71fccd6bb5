"""The mesh that a step runs on."""

import contextlib
import functools
from typing import Any

import jax
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from dpjax._core.cards import card_named
from dpjax._core.topology import AXIS, Topology, devices_per_host, link_of
from dpjax._runtime.compat import is_tracing
from dpjax._runtime.world import host_of, init, is_real, least_gpu_memory

_JAX_SHARE = 0.75  # What JAX takes of a GPU's memory, by default.


def data_mesh(mesh: Mesh | None) -> Mesh:
    """The devices of `mesh` along one Auto axis, "data". Explicit axes break ordinary indexing."""
    world = init()
    if mesh is None:
        return world.mesh
    if not isinstance(mesh, Mesh):
        raise TypeError(f"mesh is a {type(mesh).__name__}. Pass a jax.sharding.Mesh, or None.")
    if len(mesh.shape) > 1 and mesh.shape.get(AXIS) != mesh.size:
        raise ValueError(
            f"mesh has the axes {dict(mesh.shape)}, and dpjax splits only the batch. Pass a mesh "
            f"with one axis: jax.sharding.Mesh(mesh.devices.flatten(), ({AXIS!r},))."
        )
    ranks = {device.process_index for device in mesh.devices.flat}
    if len(ranks) < world.size:
        raise ValueError(
            f"mesh holds devices of only {len(ranks)} of the job's {world.size} processes. "
            "Give it at least one device of each."
        )
    return Mesh(mesh.devices.flatten(), (AXIS,))


def topology_of(mesh: Mesh, shards: int | None = None) -> Topology:
    per_host = devices_per_host(map(host_of, mesh.devices.flat))
    link = link_of(mesh.devices.flat[0].platform, mesh.size, per_host)
    return Topology(mesh, link, shards or mesh.size)


def memory_of(mesh: Mesh) -> int:
    """The bytes that JAX may use on each of the mesh's GPUs, or 0 for CPUs."""
    device = mesh.devices.flat[0]
    if is_real(device):
        return 0 if device.platform == "cpu" else least_gpu_memory()
    return int(_JAX_SHARE * card_named(device.device_kind).memory)


def replicated(mesh: Mesh) -> NamedSharding:
    return NamedSharding(mesh, P())


@functools.cache
def by_rows(mesh: Mesh) -> NamedSharding:
    return NamedSharding(mesh, P(AXIS))


def shardings_of(mesh: Mesh, specs: Any) -> Any:
    """`specs`, with each `PartitionSpec` as a sharding on `mesh`.

    What is a sharding already stays as it is.
    """
    return jax.tree.map(lambda x: NamedSharding(mesh, x) if isinstance(x, P) else x, specs)


def owners(mesh: Mesh) -> list[int]:
    """The rank that holds each device, in the mesh's order."""
    return [device.process_index for device in mesh.devices.flat]


def using(mesh: Mesh) -> contextlib.AbstractContextManager[Any]:
    """Puts `mesh` in place of any that the user has set."""
    if is_tracing():
        return jax.sharding.use_abstract_mesh(mesh.abstract_mesh)
    return jax.set_mesh(mesh)

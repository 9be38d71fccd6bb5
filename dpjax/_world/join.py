"""Joining the job that launched this process."""

import dataclasses
import functools
import os

import jax
from jax.sharding import Mesh

from dpjax._launch.job import Job, claim_job
from dpjax._world import compat

AXIS = "data"
_FOREVER = 7 * 24 * 3600


@dataclasses.dataclass(frozen=True)
class World:
    """The processes and devices of a job, as `init` returns them.

    Attributes:
        rank: This process's number, from 0.
        size: The number of processes.
        mesh: Every device of the job, along the one axis `axis`.

    Example:
        >>> world = dpjax.init()
        >>> world.is_main, world.axis
        (True, 'data')
    """

    rank: int
    size: int
    mesh: Mesh

    @property
    def is_main(self) -> bool:
        """True on process 0."""
        return self.rank == 0

    @property
    def device_count(self) -> int:
        """The number of devices over all processes."""
        return self.mesh.size

    @property
    def axis(self) -> str:
        """The name of the mesh's axis."""
        return AXIS


@functools.cache
def init() -> World:
    """Joins the job that launched this process, or uses the local devices.

    Call it before any JAX computation. Later calls return the same `World`. A `jax.distributed`
    that is already initialised is adopted.

    Example:
        >>> dpjax.init().size
        1
    """
    if not jax.distributed.is_initialized():
        job = claim_job()
        if job and job.size > 1:
            _join(job)
    if jax.distributed.is_initialized():
        # XLA pairs collectives by a hash of the program, and source locations are part of it.
        jax.config.update("jax_traceback_in_locations_limit", 0)
    devices = sorted(jax.devices(), key=lambda device: (device.process_index, device.id))
    return World(jax.process_index(), jax.process_count(), Mesh(devices, (AXIS,)))


def _join(job: Job) -> None:
    if compat.backends_started():
        raise RuntimeError(
            "JAX has already computed something in this process, so it can no longer join its "
            "job. Call dpjax.init() first, before any key, array or model is made."
        )
    host = job.coordinator.rpartition(":")[0]
    # gRPC would send even a loopback connection through http_proxy.
    bypass = os.environ.get("no_grpc_proxy") or os.environ.get("no_proxy")  # noqa: SIM112
    os.environ["no_grpc_proxy"] = f"{bypass},{host}" if bypass else host  # noqa: SIM112
    jax.config.update("jax_check_proxy_envs", False)
    jax.config.update("jax_enable_preemption_service", False)  # It swallows SIGTERM.
    if jax.config.jax_platforms and "cpu" not in jax.config.jax_platforms:
        jax.config.update("jax_platforms", jax.config.jax_platforms + ",cpu")  # For dpjax.host.
    jax.distributed.initialize(
        job.coordinator,
        job.size,
        job.rank,
        cluster_detection_method="deactivate",
        coordinator_bind_address=job.coordinator,
        shutdown_timeout_seconds=_FOREVER,
    )
    compat.bind_gloo(host)

"""Joining the job that launched this process."""

import contextlib
import dataclasses
import functools
import os
import warnings

import jax
from jax.sharding import Mesh

from dpjax._core.topology import AXIS
from dpjax._launch import debugger, network
from dpjax._launch.gpus import parse_ids
from dpjax._launch.job import Job, adopt_job, claim_job, startup_timeout, storage_timeout
from dpjax._runtime import compat, gpus
from dpjax._runtime.rendezvous import (
    own_address,
    ranks_at_own_address,
    ranks_on_this_host,
    rendezvous,
)
from dpjax._runtime.watchdog import Watchdog

_addresses: set[str] = set()  # Of the job's processes, if they met at dpjax's rendezvous.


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
    env, watchdog = gpus.settings(), None
    if jax.distributed.is_initialized():
        if jax.process_count() > 1:
            adopted = adopt_job(jax.process_index(), jax.process_count())
            watchdog = Watchdog(adopted)
            with watchdog.ending_on_error():
                adopted.export(ranks_on_this_host(adopted))
    elif (job := claim_job()) and job.size > 1:
        watchdog = _join(job, gpus.own_view(env))
    elif not compat.backends_started():
        # Only jax.distributed would read the first, and nothing the second.
        gpus.take(
            parse_ids(env, "JAX_LOCAL_DEVICE_IDS") or parse_ids(env, "JAX_CUDA_VISIBLE_DEVICES")
        )
    with watchdog.ending_on_error() if watchdog else contextlib.nullcontext():
        gpus.refuse_fallback(env)
    devices = sorted(jax.devices(), key=lambda device: (device.process_index, device.id))
    world = World(jax.process_index(), jax.process_count(), Mesh(devices, (AXIS,)))
    if watchdog:
        # XLA pairs collectives by a hash of the program, and source locations are part of it.
        jax.config.update("jax_traceback_in_locations_limit", 0)
        watchdog.start()
        for mesh in dict.fromkeys([world.mesh, host_mesh()]):
            _warm_up(mesh)
    return world


@functools.cache
def host_mesh() -> Mesh:
    """One CPU device of each process."""
    first = {device.process_index: device for device in reversed(jax.devices("cpu"))}
    return Mesh([first[rank] for rank in sorted(first)], (AXIS,))


def host_count() -> int | None:
    """How many network addresses the job's processes have, if that is known."""
    return len(_addresses) or None


def _warm_up(mesh: Mesh) -> None:
    """A mesh's first collective waits only 30 s for peers, so run one while all are in `init`."""
    mapped = jax.shard_map(mesh=mesh, in_specs=(), out_specs=jax.P())
    total = mapped(lambda: jax.lax.psum(jax.lax.axis_index(AXIS), AXIS))
    with jax.core.eval_context(), jax.set_mesh(mesh):
        jax.jit(total)().block_until_ready()


def _compile_alike(threads: int) -> None:
    """Gives every process the same number of threads.

    XLA splits CPU kernels by that number, and collectives between programs that differ hang.
    """
    os.environ["PJRT_NPROC"] = str(threads)
    # The cache's key leaves that number out, so a rank could load a program made for another.
    if cache := jax.config.jax_compilation_cache_dir:
        jax.config.update("jax_compilation_cache_dir", os.path.join(cache, f"{threads}-threads"))


def _outlast_the_watchdog(timeout: float) -> None:
    """Raises Gloo's own limit of 30 minutes, whose error would blame the rank that waits."""
    flags, name = os.environ.get("XLA_FLAGS", "").strip(), "--xla_cpu_collective_timeout_seconds"
    if name not in flags and flags[:1] in ("", "-"):  # Anything else names a file of flags.
        os.environ["XLA_FLAGS"] = f"{flags} {name}={2 * storage_timeout(timeout):.0f}".strip()


def _join(job: Job, view: gpus.View) -> Watchdog:
    if compat.backends_started():
        raise RuntimeError(
            "JAX has already computed something in this process, so it can no longer join its "
            "job. Call dpjax.init() first, before any key, array or model is made."
        )
    if os.environ.get("JAX_MTLS_CERT_FILE") and not compat.has_mutual_tls():
        raise RuntimeError(
            f"JAX_MTLS_CERT_FILE is set, but jax {jax.__version__} has no mutual TLS. Upgrade it."
        )
    host, port = network.split_address(job.coordinator)
    route = network.await_route(host, startup_timeout(job.timeout))
    network.allow_many_sockets()
    if job.rank and not os.isatty(0):
        debugger.skip_breakpoints(job.rank)
    # gRPC would send even a loopback connection through http_proxy.
    bypass = os.environ.get("no_grpc_proxy") or os.environ.get("no_proxy")  # noqa: SIM112
    os.environ["no_grpc_proxy"] = f"{bypass},{host}" if bypass else host  # noqa: SIM112
    _outlast_the_watchdog(job.timeout)
    jax.config.update("jax_check_proxy_envs", False)
    jax.config.update("jax_enable_preemption_service", False)  # It swallows SIGTERM.
    if jax.config.jax_platforms and "cpu" not in jax.config.jax_platforms:
        jax.config.update("jax_platforms", jax.config.jax_platforms + ",cpu")  # For dpjax.host.
    with network.reserve(host, port) if job.rank == 0 else contextlib.nullcontext():
        watchdog = Watchdog(job)
        # JAX's timeouts abort without naming a rank, so the watchdog's must expire first.
        jax.distributed.initialize(
            job.coordinator,
            job.size,
            job.rank,
            cluster_detection_method="deactivate",
            coordinator_bind_address=network.join_address(network.listening_host(host), port),
            initialization_timeout=int(job.timeout) + 60,
            heartbeat_timeout_seconds=2 * int(job.timeout) + 100,
        )
    with watchdog.ending_on_error():
        entries = rendezvous(job, route, view)
        _addresses.update(own_address(entries, rank) for rank in range(job.size))
        job.export(ranks_at_own_address(entries, job.rank))
        views = [entry.gpus for entry in entries]
        gpus.take(gpus.share_out(views)[job.rank])
        if job.rank == 0 and (text := gpus.hidden_peers(views)):
            warnings.warn(text, stacklevel=3)
        if not view.usable:
            # A collective blocks its thread. Between hosts that takes long, so keep a second
            # thread to compute meanwhile.
            least = 2 if len(_addresses) > 1 else 1
            _compile_alike(max(least, min(entry.threads for entry in entries)))
    compat.bind_gloo(own_address(entries, job.rank))
    return watchdog

"""Joining the job that launched this process."""

import contextlib
import dataclasses
import functools
import os
import secrets
import warnings
from collections.abc import Sequence
from typing import Any

import jax
from jax.sharding import Mesh

from dpjax._core.topology import AXIS
from dpjax._launch import channel, debugger, gate, network, secret
from dpjax._launch.credentials import PEER_PREFIX, Credentials
from dpjax._launch.job import Job, adopt_job, claim_job, startup_timeout, storage_timeout
from dpjax._launch.visible_gpus import has_cuda_plugin, parse_ids, wants_gpus
from dpjax._runtime import compat, gpus, numa
from dpjax._runtime.rendezvous import (
    adopted_rendezvous,
    own_address,
    post,
    read_posts,
    rendezvous,
)
from dpjax._runtime.watchdog import Watchdog

_MEMORY = "dpjax/memory"


@dataclasses.dataclass(frozen=True)
class _Membership:
    """What a process gets by joining its job. The defaults are those of one that runs alone."""

    watchdog: Watchdog | None = None
    hosts: tuple[int, ...] = (0,)
    """For each rank, the lowest rank on its host."""
    payload_key: bytes = dataclasses.field(default_factory=secrets.token_bytes, repr=False)
    credentials: Credentials | None = None
    """The process's credentials.

    They are kept because JAX reads their files again from time to time.
    """


@dataclasses.dataclass(frozen=True)
class World:
    """The processes and devices of a job, as `init` returns them.

    Attributes:
        rank: This process's number, from 0.
        size: The number of processes.
        mesh: Every device of the job, along the one axis `axis`: host by host, and by rank
            within a host.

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
    env, watchdog = gpus.settings(), _membership().watchdog
    with watchdog.ending_on_error() if watchdog else contextlib.nullcontext():
        gpus.refuse_fallback(env)
        gpus.refuse_faulty_cublas(jax.local_devices())
    devices = sorted(jax.devices(), key=lambda x: (host_of(x), x.process_index, x.id))
    world = World(jax.process_index(), jax.process_count(), Mesh(devices, (AXIS,)))
    if watchdog:
        # XLA pairs collectives by a hash of the program, and source locations are part of it.
        jax.config.update("jax_traceback_in_locations_limit", 0)
        watchdog.start()
        post(_MEMORY, world.rank, _own_memory())  # All have posted when the warm-up ends.
        for mesh in dict.fromkeys([world.mesh, host_mesh()]):
            _warm_up(mesh)
        least_gpu_memory()  # The coordinator may have left by the time that a step asks.
    return world


@functools.cache
def host_mesh() -> Mesh:
    """One CPU device of each process."""
    first = {device.process_index: device for device in reversed(jax.devices("cpu"))}
    return Mesh([first[rank] for rank in sorted(first)], (AXIS,))


def is_real(device: Any) -> bool:
    """Whether the device is one of the job's, and not one that programs are only compiled for."""
    return device.platform == "cpu" or device.client is jax.local_devices()[0].client


def host_of(device: Any) -> int:
    """A number that the devices of one host share. An imagined host is one process."""
    return _membership().hosts[device.process_index] if is_real(device) else device.process_index


@functools.cache
def least_gpu_memory() -> int:
    """The bytes that JAX may use on the job's smallest GPU, so that all processes plan alike."""
    if jax.process_count() == 1:
        return _own_memory()
    return min(read_posts(_MEMORY).values())


def _own_memory() -> int:
    return min((x.memory_stats() or {}).get("bytes_limit", 0) for x in jax.local_devices())


def _lowest_ranks(names: Sequence[str]) -> tuple[int, ...]:
    """For each rank, the lowest one whose host has the same name."""
    lowest: dict[str, int] = {}
    return tuple(lowest.setdefault(name, rank) for rank, name in enumerate(names))


def _on_same_host(hosts: Sequence[int], rank: int) -> list[int]:
    return [other for other, host in enumerate(hosts) if host == hosts[rank]]


def payload_key() -> bytes:
    """The key with which the job's processes sign the objects that they send each other."""
    return _membership().payload_key


@functools.cache
def _membership() -> _Membership:
    env = gpus.settings()
    if jax.distributed.is_initialized():
        if jax.process_count() > 1:
            return _adopt(adopt_job(jax.process_index(), jax.process_count()))
    elif (job := claim_job()) and job.size > 1:
        return _join(job, gpus.own_view(env))
    elif not compat.backends_started():
        # JAX itself reads the first variable only in jax.distributed, and the second never.
        gpus.take(
            parse_ids(env, "JAX_LOCAL_DEVICE_IDS") or parse_ids(env, "JAX_CUDA_VISIBLE_DEVICES")
        )
    if wants_gpus(env) and has_cuda_plugin():
        gpus.keep_nccl_on_loopback()
    return _Membership()


def _warm_up(mesh: Mesh) -> None:
    """Runs a first collective on `mesh`, while all processes are in `init`.

    A mesh's first collective waits only 30 s for peers.
    """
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


def _adopt(job: Job) -> _Membership:
    watchdog = Watchdog(job)
    with watchdog.ending_on_error():
        credentials = Credentials(secret.find())
        hosts = _lowest_ranks(adopted_rendezvous(job, credentials.key("fingerprint").hex()))
        job.export(_on_same_host(hosts, job.rank))
    return _Membership(watchdog, hosts, credentials.key(f"payloads of {job.identity}"))


def _mutual_tls(credentials: Credentials) -> dict[str, Any]:
    """Arguments for `jax.distributed.initialize`. Certificates of the user's own win."""
    if not compat.has_mutual_tls() or jax.config.values["jax_mtls_cert_file"]:
        return {}
    return {
        "mtls_cert_file": credentials.certificate_file,
        "mtls_key_file": credentials.key_file,
        "mtls_ca_file": credentials.authority_file,
        "mtls_peer_uri_prefix": PEER_PREFIX,
    }


def _connect(job: Job, host: str, port: int, credentials: Credentials) -> None:
    """Joins JAX's coordinator, which rank 0 starts."""
    # gRPC would send even a loopback connection through http_proxy.
    bypass = os.environ.get("no_grpc_proxy") or os.environ.get("no_proxy")  # noqa: SIM112
    os.environ["no_grpc_proxy"] = f"{bypass},{host}" if bypass else host  # noqa: SIM112
    _outlast_the_watchdog(job.timeout)
    jax.config.update("jax_check_proxy_envs", False)
    jax.config.update("jax_enable_preemption_service", False)  # It swallows SIGTERM.
    if jax.config.jax_platforms and "cpu" not in jax.config.jax_platforms:
        jax.config.update("jax_platforms", jax.config.jax_platforms + ",cpu")  # For dpjax.host.
    # JAX's timeouts abort without naming a rank, so the watchdog's must expire first.
    jax.distributed.initialize(
        network.join_address(host, port),
        job.size,
        job.rank,
        cluster_detection_method="deactivate",
        coordinator_bind_address=network.join_address(network.listening_host(host), port),
        initialization_timeout=int(job.timeout) + 60,
        heartbeat_timeout_seconds=2 * int(job.timeout) + 100,
        **_mutual_tls(credentials),
    )


def _join(job: Job, view: gpus.View) -> _Membership:
    if compat.backends_started():
        raise RuntimeError(
            "JAX has already computed something in this process, so it can no longer join its "
            "job. Call dpjax.init() first, before any key, array or model is made."
        )
    if os.environ.get("JAX_MTLS_CERT_FILE") and not compat.has_mutual_tls():
        raise RuntimeError(
            f"JAX_MTLS_CERT_FILE is set, but jax {jax.__version__} has no mutual TLS. Upgrade it."
        )
    credentials = Credentials(secret.find())
    channel.await_route(network.split_address(job.coordinator)[0], startup_timeout(job.timeout))
    network.allow_many_sockets()
    if job.rank and not os.isatty(0):
        debugger.skip_breakpoints(job.rank)
    watchdog = Watchdog(job)
    with watchdog.ending_on_error():
        host, port = gate.meet(job, credentials)
        _connect(job, host, port, credentials)
        entries = rendezvous(job, network.route_to(host), view)
        each = [own_address(entries, rank) for rank in range(job.size)]
        addresses, hosts = set(each), _lowest_ranks(each)
        job.export(_on_same_host(hosts, job.rank))
        if all(map(network.is_loopback, addresses)):
            gpus.keep_nccl_on_loopback()
        elif len(addresses) > 1:
            gpus.let_nccl_leave_loopback()
        views = [entry.gpus for entry in entries]
        gpus.take(share := gpus.share_out(views)[job.rank])
        numa.bind_to(share)
        if job.rank == 0 and (text := gpus.hidden_peers(views)):
            warnings.warn(text, stacklevel=4)
        if not view.usable:
            # A collective blocks its thread. Between hosts that takes long, so keep a second
            # thread to compute meanwhile.
            least = 2 if len(addresses) > 1 else 1
            _compile_alike(max(least, min(entry.threads for entry in entries)))
    compat.bind_gloo(own_address(entries, job.rank))
    key = credentials.key(f"payloads of {job.identity}")
    return _Membership(watchdog, hosts, key, credentials)

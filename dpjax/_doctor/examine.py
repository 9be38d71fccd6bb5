"""The doctor's report: what this job runs on, whether its results are right, and how fast."""

import functools
import itertools
import os
import platform
import shutil
import socket
import time
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
import numpy as np
from jax import lax
from jax.sharding import PartitionSpec as P

from dpjax import host
from dpjax._collectives.all_reduce import all_reduce
from dpjax._collectives.ragged import all_gather_ragged
from dpjax._collectives.sparse_rows import SparseRows, sparse_all_reduce
from dpjax._core.topology import AXIS
from dpjax._doctor import speed, training
from dpjax._execute.xla_options import SCHEDULING_SWITCH
from dpjax._launch import network, visible_gpus
from dpjax._launch.job import claim_job
from dpjax._runtime.compat import has_mutual_tls
from dpjax._runtime.mesh import by_rows
from dpjax._runtime.rendezvous import versions
from dpjax._runtime.world import init

_LARGE = 16 << 20
_DEPRECATED = {
    "XLA_PYTHON_CLIENT_MEM_FRACTION": "Set XLA_CLIENT_MEM_FRACTION in its place.",
    "NCCL_LAUNCH_MODE": "Start one process for each GPU in its place, as `dpjax run` does.",
}


def traps(env: Mapping[str, str]) -> Iterator[tuple[bool, str]]:
    """Common mistakes in this process's setup: whether each is a fault, and what to do."""
    if visible_gpus.installed_gpus() and not visible_gpus.has_cuda_plugin():
        text = "this host has a GPU, but jaxlib is CPU-only. Install 'dpjax[cuda]'."
        yield visible_gpus.wants_gpus(env), text
    elif visible_gpus.installed_gpus() and not visible_gpus.wants_gpus(env):
        yield False, "JAX_PLATFORMS or CUDA_VISIBLE_DEVICES hides this host's GPUs."
    elif visible_gpus.installed_gpus() and not shutil.which("nvidia-smi"):
        yield False, "nvidia-smi is missing, so the GPUs were counted through the driver's library."
    elif (
        visible_gpus.has_cuda_plugin()
        and visible_gpus.wants_gpus(env)
        and not visible_gpus.installed_gpus()
    ):
        yield False, "JAX has its CUDA plugin, and neither nvidia-smi nor the driver lists a GPU."
    if proxies := [name for name in ("grpc_proxy", "https_proxy", "http_proxy") if env.get(name)]:
        text = (
            f"{' and '.join(proxies)} is set. dpjax.init() bypasses it. If you call "
            "jax.distributed.initialize yourself, add the coordinator to no_proxy."
        )
        yield False, text
    interfaces = [name for _, name in socket.if_nameindex()]
    # NCCL reads a list of prefixes, of exact names after "=", or of exclusions after "^".
    wanted = env.get("NCCL_SOCKET_IFNAME", "^")
    names = tuple(wanted.lstrip("=").split(","))
    found = (name in names if wanted[:1] == "=" else name.startswith(names) for name in interfaces)
    if wanted[:1] != "^" and not any(found):
        yield True, f"NCCL_SOCKET_IFNAME={wanted} is no interface here. Choose from {interfaces}."
    for name, advice in _DEPRECATED.items():
        if env.get(name):
            yield False, f"{name} is deprecated. {advice}"
    if "GLOO_SOCKET_IFNAME" in env:
        text = (
            "JAX ignores GLOO_SOCKET_IFNAME. dpjax uses the interface that leads to the "
            "coordinator, so name that by its address on the network you want."
        )
        yield False, text


def examine() -> int:
    """Prints the findings on process 0, and returns the exit status."""
    failed = False

    def tell(is_fault: bool, text: object) -> None:
        nonlocal failed
        print(f"{'FAULT' if is_fault else 'note'} on {socket.gethostname()}: {text}", flush=True)
        failed |= is_fault

    try:
        for trap in traps(os.environ):  # Before joining, which a trap may prevent.
            tell(*trap)
        with warnings.catch_warnings(record=True) as warned:
            job, world = claim_job(), init()
    except (RuntimeError, ValueError) as error:
        tell(True, error)
        return 1
    for warning in warned:
        tell("GPUs" in str(warning.message), warning.message)
    devices = jax.local_devices()
    own = f"{socket.gethostname()}: {len(devices)} x {devices[0].device_kind}"
    if job and job.size > 1:
        address, _ = network.route_to(network.split_address(job.coordinator)[0])
        own += f", reaching {job.coordinator} from {address}"
    kind = devices[0].platform
    between = {"gpu": "NCCL", "cpu": "Gloo" if world.size > 1 else "shared memory"}

    def show(*lines: str) -> None:
        """Prints on process 0 at once, so that a check that hangs or crashes loses nothing."""
        for line in lines if world.is_main else ():
            print(line, flush=True)

    show(
        ", ".join([f"Python {platform.python_version()}", *map(" ".join, versions().items())]),
        f"back end: {kind}, collectives by {between.get(kind, 'XLA')}",
        *(f"rank {rank} on {text}" for rank, text in enumerate(host.all_gather_object(own))),
    )
    if world.size > 1 and not has_mutual_tls():
        show("note: this JAX's coordinator admits anyone. From jax 0.11.2 on, it needs the secret.")
    wrong = []
    for name, right in itertools.chain(_checks(), training.checks()):
        right = all(host.all_gather_object(bool(right)))
        show(f"{name}: {'ok' if right else 'FAULT: a wrong result'}")
        if not right:
            wrong.append(name)
    if wrong and all(name.endswith("scheduling on") for name in wrong):
        show(f"Only dpjax's scheduling is at fault here. Set {SCHEDULING_SWITCH}=0 to turn it off.")
    if world.device_count > 1:
        latency, seconds = _all_reduce_seconds(4, 50), _all_reduce_seconds(_LARGE, 5)
        sent = 2 * _LARGE * (1 - 1 / world.device_count)  # By each device, in a ring all-reduce.
        show(f"all-reduce latency: {latency * 1e6:,.0f} us")
        show(f"all-reduce bandwidth: {sent / seconds / 1e9:.2f} GB/s from each device")
    where = f"of rank {world.rank} on {socket.gethostname()}"
    timed = {f"device {device.id} {where}": speed.device_seconds(device) for device in devices}
    everyone = {name: x for own in host.all_gather_object(timed) for name, x in own.items()}
    show(*(f"note: {text}" for text in speed.slow_devices(everyone)))
    failed = any(host.all_gather_object(failed or bool(wrong)))
    show("Faults were found." if failed else "No faults were found.")
    host.barrier()
    return int(failed)


def _compiled(fn: Callable[[jax.Array], Any], rows: np.ndarray) -> Callable[[], Any]:
    """`fn` on each device's row of `rows`."""
    mesh = init().mesh
    x = jax.make_array_from_callback(rows.shape, by_rows(mesh), rows.__getitem__)
    specs: Any = {"in_specs": P(AXIS), "out_specs": P(), "check_vma": False}
    run = jax.jit(jax.shard_map(lambda x: fn(x[0]), mesh=mesh, **specs))
    return lambda: jax.block_until_ready(run(x))


def _checks() -> Iterator[tuple[str, Any]]:
    """Each collective's name, and whether it gave this process the right result."""
    world = init()
    n, ranks = world.device_count, range(world.size)
    x = 1 + np.arange(4 * n, dtype=np.float32).reshape(n, 4) / (4 * n * n)

    def right(fn: Callable[[jax.Array], jax.Array], expected: np.ndarray) -> bool:
        copies = _compiled(fn, x)().addressable_shards
        return all(np.allclose(copy.data, expected, rtol=1e-4) for copy in copies)

    def ragged(row: jax.Array) -> jax.Array:
        return all_gather_ragged(row, lax.axis_index(AXIS) % 4, AXIS).values

    def sparse(row: jax.Array) -> jax.Array:
        return sparse_all_reduce(SparseRows(lax.iota(np.int32, 4), row, 8 * n), AXIS).to_dense()[:4]

    op: Any
    for op in ("sum", "mean", "min", "max", "prod"):
        reduce = functools.partial(all_reduce, axis=AXIS, op=op)
        yield f"all_reduce {op}", right(reduce, getattr(x, op)(0))
    rows = np.concatenate([row[: i % 4] for i, row in enumerate(x)])
    yield "all_gather_ragged", right(ragged, np.pad(rows, (0, x.size - rows.size)))
    yield "sparse_all_reduce", right(sparse, x.sum(0))
    # Rank 0's array is large and the others are tiny, to try both paths of the host exchange.
    arrays = [np.arange(rank or 100_000) for rank in ranks]
    yield "host.all_gather", all(map(np.array_equal, host.all_gather(arrays[world.rank]), arrays))
    yield "host.all_gather_object", host.all_gather_object(world.rank) == list(ranks)
    expected = list(ranks) if world.is_main else None
    yield "host.gather_object", host.gather_object(world.rank) == expected
    yield "host.broadcast_object", host.broadcast_object(world.rank, ranks[-1]) == ranks[-1]
    yield "host.reduce_dict", host.reduce_dict({"rank": world.rank}, "sum") == {"rank": sum(ranks)}


def _all_reduce_seconds(nbytes: int, repeats: int) -> float:
    rows = np.broadcast_to(np.float32(1), (init().device_count, nbytes // 4))
    run, times = _compiled(lambda row: lax.psum(row, AXIS), rows), []
    for _ in range(repeats + 1):
        start = time.perf_counter()
        run()
        times.append(time.perf_counter() - start)
    return float(np.median(times[1:]))

"""The JAX variants of the gather benchmark."""

import cProfile
import functools
import pstats
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import PartitionSpec as P

import dpjax
from benchmarks.harness import worker
from benchmarks.harness.jax_job import join, version  # noqa: F401
from benchmarks.workloads import payloads

built: dict[str, Callable[[], Any]] = {}
BUFFER = 40_000


def pad_to_max(x: np.ndarray) -> list[np.ndarray]:
    sizes = multihost_utils.process_allgather(np.int32(len(x)))
    padded = x if len(x) == sizes.max() else np.pad(x, ((0, sizes.max() - len(x)), (0, 0)))
    return [
        part[:n] for part, n in zip(multihost_utils.process_allgather(padded), sizes, strict=True)
    ]


@functools.cache
def compiled(method: str, rows: int, capacity: int | None) -> Any:
    def gather(x: jax.Array, count: jax.Array) -> jax.Array:
        return dpjax.all_gather_ragged(x, count[0], "data", capacity=capacity, method=method).values

    world = dpjax.init()
    specs = {"in_specs": P("data"), "out_specs": P(), "check_vma": False}
    args = (
        dpjax.shard(np.zeros((rows, payloads.WIDTH), "f4")).data,
        dpjax.shard(np.zeros(1, "i4")).data,
    )
    return jax.jit(jax.shard_map(gather, mesh=world.mesh, **specs)).lower(*args).compile()


def build(variant: str, sizes: list[int]) -> float | None:
    """Prepares a variant and checks its result. Returns the MB of a compiled one's buffers."""
    rank, buffers = dpjax.init().rank, None
    x = payloads.rows(sizes[rank], rank)
    if variant.startswith("ragged"):
        # The least that the sizes allow, as a user who knew them would choose.
        gather = compiled(variant.split()[1], max(sizes), sum(sizes))
        args = [dpjax.shard(a).data for a in (np.resize(x, (max(sizes), x.shape[1])), [len(x)])]
        built[variant] = lambda: [gather(*args).block_until_ready()]
        analysis = gather.memory_analysis()
        buffers = (analysis.temp_size_in_bytes + analysis.output_size_in_bytes) / 1e6
    else:
        gather = dpjax.host.all_gather if variant == "host.all_gather" else pad_to_max
        built[variant] = functools.partial(gather, x)
    expected = np.concatenate([payloads.rows(n, r) for r, n in enumerate(sizes)])
    np.testing.assert_array_equal(
        np.concatenate([np.asarray(x) for x in built[variant]()]), expected
    )
    return buffers


def wire_for_counts(counts: list[int]) -> None:
    x, count = zeros(), dpjax.shard([counts[dpjax.init().rank]]).data
    gather = compiled("auto", BUFFER, None)
    built["counts"] = lambda: gather(x, count).block_until_ready()


@functools.cache
def zeros() -> jax.Array:
    return dpjax.shard(np.zeros((BUFFER, payloads.WIDTH), np.float32)).data


def build_objects(nbytes: int) -> None:
    own = payloads.detections(nbytes, dpjax.init().rank)
    built["objects"] = functools.partial(dpjax.host.all_gather_object, own)


def build_one_payload(nbytes: int) -> None:
    """One process's bytes go to all, and are checked."""
    main = dpjax.init().is_main
    own = np.random.default_rng(0).integers(2**63, size=nbytes // 8 * main).tobytes()
    built["one payload"] = functools.partial(dpjax.host.all_gather_object, own)
    if zlib.crc32(built["one payload"]()[0]) != dpjax.host.broadcast_object(zlib.crc32(own)):
        raise SystemExit(f"{nbytes} bytes arrived damaged")


def run(variant: str, count: int) -> None:
    for _ in range(count):
        built[variant]()


def time(variant: str, count: int) -> dict[str, float]:
    return worker.timed(functools.partial(run, variant), dpjax.host.barrier, count)


def program(variant: str) -> str:
    """The names of the functions of `dpjax._host` that a call runs, once the caches are warm."""
    run(variant, 1)
    with cProfile.Profile() as profile:
        run(variant, 1)
    functions = pstats.Stats(profile).stats
    folder = str(Path(dpjax.__file__).parent / "_host")
    return " ".join(sorted(name for file, _, name in functions if file.startswith(folder)))


def extra_memory(variant: str) -> float:
    """How far one call raises the peak of resident memory, in MB."""
    Path("/proc/self/clear_refs").write_text("5")
    before = worker.memory()
    built[variant]()
    return worker.memory("VmHWM") - before

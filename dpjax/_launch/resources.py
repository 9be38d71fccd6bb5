"""How a host's GPUs and cores are shared among its workers."""

import dataclasses
import functools
import importlib.metadata
import os
import shutil
import subprocess
from collections.abc import Mapping, Sequence

# XLA frees its temporaries after every step. By default glibc returns large blocks to the kernel,
# and the next step faults each page in again. These settings make it keep freed memory instead, in
# one heap of huge pages.
ALLOCATOR = {
    "MALLOC_MMAP_MAX_": "0",
    "MALLOC_ARENA_MAX": "1",
    "MALLOC_TRIM_THRESHOLD_": str(1 << 40),
    "GLIBC_TUNABLES": "glibc.malloc.hugetlb=1",
}


@dataclasses.dataclass(frozen=True)
class Share:
    """What one worker gets."""

    environment: dict[str, str]
    cores: Sequence[int] = ()
    batch_policy: bool = False


@functools.cache
def installed_gpus() -> list[str]:
    """The GPUs that the driver lists, whether or not JAX can use them."""
    if not shutil.which("nvidia-smi"):
        return []
    try:
        listed = subprocess.run(["nvidia-smi", "-L"], capture_output=True, text=True, timeout=120)
    except subprocess.TimeoutExpired:
        raise ValueError("nvidia-smi does not answer. Check this host's GPU driver.") from None
    return [line for line in listed.stdout.splitlines() if line.startswith("GPU ")]


def has_cuda_plugin() -> bool:
    return any("cuda" in e.name for e in importlib.metadata.entry_points(group="jax_plugins"))


def usable_gpus(environ: Mapping[str, str]) -> int:
    """How many GPUs JAX would see, found without starting it."""
    platforms = environ.get("JAX_PLATFORMS") or "cuda"
    if not ("cuda" in platforms or "gpu" in platforms) or not has_cuda_plugin():
        return 0
    count = len(installed_gpus())
    if count and "CUDA_VISIBLE_DEVICES" in environ:
        names = [name.strip() for name in environ["CUDA_VISIBLE_DEVICES"].split(",")]
        # CUDA stops reading the list at the first invalid entry.
        return next((i for i, name in enumerate(names) if name[:1] in ("", "-")), len(names))
    return count


def share_out(processes: int | None, devices: int | None, nodes: int = 1) -> list[Share]:
    """One share for each worker on this host."""
    gpus = usable_gpus(os.environ)
    if gpus:
        return _gpu_shares(gpus, processes, devices)
    return _cpu_shares(processes or 1, devices, nodes)


def _gpu_shares(gpus: int, processes: int | None, devices: int | None) -> list[Share]:
    processes = processes or max(1, gpus // (devices or 1))
    devices = devices or max(1, gpus // processes)
    if processes * devices > gpus:
        raise ValueError(
            f"{processes} processes with {devices} GPUs each need {processes * devices} GPUs, and "
            f"this host shows {gpus}. Ask for fewer, or set JAX_PLATFORMS=cpu to run on the CPU."
        )
    ids = [range(rank * devices, (rank + 1) * devices) for rank in range(processes)]
    return [Share({"JAX_LOCAL_DEVICE_IDS": ",".join(map(str, own))}) for own in ids]


def _cpu_shares(processes: int, devices: int | None, nodes: int) -> list[Share]:
    environment = {}
    if "glibc.malloc" not in os.environ.get("GLIBC_TUNABLES", ""):
        environment = {k: v for k, v in ALLOCATOR.items() if k not in os.environ}
    if devices:
        environment["JAX_NUM_CPU_DEVICES"] = str(devices)
    if not hasattr(os, "sched_getaffinity"):
        return [Share(environment)] * processes
    cores = sorted(os.sched_getaffinity(0))
    # Under SCHED_BATCH a thread that wakes, as Gloo's does for each message, does not preempt the
    # one that is running on the worker's core.
    batch = processes * nodes > 1 and os.sched_getscheduler(0) == os.SCHED_OTHER
    each = len(cores) // processes  # With fewer cores than workers, the kernel shares them out.
    return [Share(environment, cores[r * each : (r + 1) * each], batch) for r in range(processes)]

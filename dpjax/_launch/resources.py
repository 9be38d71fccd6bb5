"""How a host's GPUs and cores are shared among its workers."""

import dataclasses
import os
import resource
from collections.abc import Mapping, Sequence

from dpjax._launch.faults import say
from dpjax._launch.visible_gpus import usable_ids

# XLA frees its temporaries after every step. By default glibc returns large blocks to the kernel,
# and the next step faults each page in again. These settings make it keep freed memory instead, in
# one heap of huge pages.
ALLOCATOR = {
    "MALLOC_MMAP_MAX_": "0",
    "MALLOC_ARENA_MAX": "1",
    "MALLOC_TRIM_THRESHOLD_": str(1 << 40),
    "GLIBC_TUNABLES": "glibc.malloc.hugetlb=1",
}

_PROCESS_BYTES = 100 << 20  # Less than JAX takes before it has computed anything.


@dataclasses.dataclass(frozen=True)
class Share:
    """What one worker gets."""

    environment: dict[str, str]
    cores: Sequence[int] = ()
    batch_policy: bool = False
    devices: int = 1


def usable_gpus(environ: Mapping[str, str]) -> int:
    return len(usable_ids(environ))


def share_out(processes: int | None, devices: int | None, nodes: int = 1) -> list[Share]:
    """One share for each worker on this host."""
    if gpus := usable_ids(os.environ):
        return _gpu_shares(gpus, processes, devices)
    _refuse_too_many(processes or 1, devices or 1, nodes)
    return _cpu_shares(processes or 1, devices, nodes)


def _gpu_shares(gpus: list[int], processes: int | None, devices: int | None) -> list[Share]:
    is_chosen = processes and devices
    processes = processes or max(1, len(gpus) // (devices or 1))
    devices = devices or max(1, len(gpus) // processes)
    if (used := processes * devices) > len(gpus):
        raise ValueError(
            f"{processes} processes with {devices} GPUs each need {used} GPUs, and this host shows "
            f"{len(gpus)}. Ask for fewer, or set JAX_PLATFORMS=cpu to run on the CPU."
        )
    if used < len(gpus) and not is_chosen:
        say(f"{processes} equal shares leave {len(gpus) - used} of {len(gpus)} GPUs idle")
    ids = [gpus[rank * devices : (rank + 1) * devices] for rank in range(processes)]
    return [
        Share({"JAX_LOCAL_DEVICE_IDS": ",".join(map(str, own))}, devices=devices) for own in ids
    ]


def _refuse_too_many(processes: int, devices: int, nodes: int) -> None:
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    if processes * _PROCESS_BYTES > memory:
        raise ValueError(
            f"{processes} processes do not fit in this host's {memory / 2**30:.0f} GiB. Ask for "
            "fewer. To rehearse a large job, use virtual devices: --devices-per-process."
        )
    sockets = devices * devices * processes * nodes  # From each device to every other.
    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    if processes * nodes > 1 and 0 < limit < sockets:
        raise ValueError(
            f"each process would need {sockets:,} sockets for Gloo, and may open {limit:,} files. "
            "Ask for fewer devices, or raise `ulimit -Hn`."
        )


def _cpu_shares(processes: int, devices: int | None, nodes: int) -> list[Share]:
    environment = {}
    if "glibc.malloc" not in os.environ.get("GLIBC_TUNABLES", ""):
        environment = {k: v for k, v in ALLOCATOR.items() if k not in os.environ}
    if devices:
        environment["JAX_NUM_CPU_DEVICES"] = str(devices)
    if not hasattr(os, "sched_getaffinity"):
        return [Share(environment, devices=devices or 1)] * processes
    cores = sorted(os.sched_getaffinity(0))
    # Under SCHED_BATCH a thread that wakes, as Gloo's does for each message, does not preempt the
    # one that is running on the worker's core.
    batch = processes * nodes > 1 and os.sched_getscheduler(0) == os.SCHED_OTHER
    each = len(cores) // processes  # With fewer cores than workers, the kernel shares them out.
    own_cores = [cores[rank * each : (rank + 1) * each] for rank in range(processes)]
    return [Share(environment, own, batch, devices or 1) for own in own_cores]

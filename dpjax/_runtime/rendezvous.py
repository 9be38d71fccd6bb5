"""What processes tell each other before a back end starts, and so before any data moves."""

import importlib.metadata
import json
import os
import socket
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from dpjax._core.agreement import checksum, require_same
from dpjax._launch import network, resources
from dpjax._launch.job import Job
from dpjax._launch.waiting import patience
from dpjax._runtime.compat import distributed_client


class Entry(NamedTuple):
    identity: str
    versions: dict[str, str]
    route: Sequence[str]
    """This process's address, and the coordinator's as it sees it."""
    gpus: str
    """The same for processes that see the same GPUs."""
    threads: int = 1


def versions() -> dict[str, str]:
    names = ("dpjax", "jax", "jaxlib", "flax", "optax")
    return {name: importlib.metadata.version(name) for name in names}


def rendezvous(job: Job, route: Sequence[str]) -> list[Entry]:
    seen = [
        socket.gethostname(),
        resources.installed_gpus(),
        os.environ.get("CUDA_VISIBLE_DEVICES"),
    ]
    own = Entry(checksum(job.identity), versions(), route, checksum(repr(seen)), _threads())
    client = distributed_client()
    client.key_value_set(f"dpjax/roll/{job.rank}", json.dumps(own))
    client.wait_at_barrier("dpjax/roll", int(2e3 * patience(job.timeout)))
    posted = {key.rpartition("/")[2]: text for key, text in client.key_value_dir_get("dpjax/roll/")}
    entries = [Entry(*json.loads(posted[str(rank)])) for rank in range(job.size)]
    require_same(
        {rank: {"job": entry.identity} for rank, entry in enumerate(entries)},
        f"Two jobs have met at {job.coordinator}. Give each its own DPJAX_COORDINATOR.",
    )
    require_same(
        {rank: entry.versions for rank, entry in enumerate(entries)},
        "Install the same versions on every host.",
    )
    return entries


def own_address(entries: Sequence[Entry], rank: int) -> str:
    """Where peers reach this process. The coordinator's host may know itself only as loopback."""
    own = entries[rank].route[0]
    outside = (entry.route[1] for entry in entries if not network.is_loopback(entry.route[1]))
    return next(outside, own) if network.is_loopback(own) else own


def own_gpus(entries: Sequence[Entry], rank: int, env: Mapping[str, str]) -> list[int] | None:
    """This process's share of the GPUs that it sees, unless somebody has already chosen."""
    count = resources.usable_gpus(env)
    if not count or "JAX_LOCAL_DEVICE_IDS" in env or "JAX_CUDA_VISIBLE_DEVICES" in env:
        return None
    sharing = [r for r, entry in enumerate(entries) if entry.gpus == entries[rank].gpus]
    if len(sharing) > count:
        raise RuntimeError(
            f"{len(sharing)} processes on {socket.gethostname()} share {count} GPUs. Start at most "
            "one for each GPU, or set JAX_PLATFORMS=cpu."
        )
    place = sharing.index(rank)
    return list(range(place * count // len(sharing), (place + 1) * count // len(sharing)))


def _threads() -> int:
    """The size of XLA's thread pool on the CPU."""
    chosen = os.environ.get("PJRT_NPROC") or os.environ.get("NPROC", "")
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return int(chosen) if chosen.isdecimal() else cores or 1

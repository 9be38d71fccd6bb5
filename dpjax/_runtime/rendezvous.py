"""The workers' rendezvous: what processes tell each other before any back end starts.

Some settings are fixed when a JAX back end starts, yet depend on the other processes: which GPUs to
take, which address Gloo listens on, and how many threads XLA compiles for. No collective works that
early, but the key-value store of JAX's *coordinator*, on rank 0, does. Each process posts an
`Entry` there and reads everyone's, so all derive the same settings. Differing versions are
refused here, where they would otherwise hang in the first collective.
"""

import importlib.metadata
import json
import os
import socket
from collections.abc import Sequence
from typing import Any, NamedTuple

from dpjax._core.agreement import require_same
from dpjax._launch import network, secret
from dpjax._launch.faults import name_ranks
from dpjax._launch.job import Job, startup_timeout
from dpjax._runtime.compat import distributed_client
from dpjax._runtime.gpus import View

# Keep this name: processes of different dpjax versions must meet to be told that they differ.
_TOPIC = "dpjax/roll"
_HOSTS = "dpjax/hosts"


class Entry(NamedTuple):
    versions: dict[str, str]
    route: Sequence[str]
    """This process's address, and the coordinator's as it sees it."""
    gpus: View
    threads: int = 1


def versions() -> dict[str, str]:
    names = ("dpjax", "jax", "jaxlib", "flax", "optax")
    return {name: importlib.metadata.version(name) for name in names}


def post(topic: str, rank: int, value: Any) -> None:
    """Puts this rank's `value` in the coordinator's store, in place of its last one."""
    distributed_client().key_value_set(f"{topic}/{rank}", json.dumps(value), True)


def await_posts(topic: str, job: Job) -> None:
    """Waits until all ranks have posted on `topic`.

    It waits longer than the watchdog, whose error can name the missing ranks.
    """
    distributed_client().wait_at_barrier(topic, int(2000 * startup_timeout(job.timeout)))


def read_posts(topic: str) -> dict[int, Any]:
    """Each rank's latest value, in rank order."""
    posts = distributed_client().key_value_dir_get(f"{topic}/")
    return dict(sorted((int(key.rpartition("/")[2]), json.loads(text)) for key, text in posts))


def rendezvous(job: Job, route: Sequence[str], gpus: View) -> list[Entry]:
    """Every process's entry, in rank order."""
    post(_TOPIC, job.rank, Entry(versions(), route, gpus, _threads()))
    await_posts(_TOPIC, job)
    entries = [Entry(*fields) for fields in read_posts(_TOPIC).values()]
    installed = {rank: entry.versions for rank, entry in enumerate(entries)}
    require_same(installed, "Install the same versions on every host.")
    return [entry._replace(gpus=View(*entry.gpus)) for entry in entries]


def own_address(entries: Sequence[Entry], rank: int) -> str:
    """The address at which peers reach `rank`.

    On the coordinator's host the route may be loopback. The address that other hosts have for the
    coordinator is then used instead.
    """
    own = entries[rank].route[0]
    outside = (entry.route[1] for entry in entries if not network.is_loopback(entry.route[1]))
    return next(outside, own) if network.is_loopback(own) else own


def adopted_rendezvous(job: Job, fingerprint: str) -> list[str]:
    """Each rank's host name, for a job that has joined by itself and so has passed no gate.

    `fingerprint` stands for this process's secret.
    """
    post(_HOSTS, job.rank, [socket.gethostname(), fingerprint])
    await_posts(_HOSTS, job)
    posts = read_posts(_HOSTS)
    if others := [rank for rank, (_, theirs) in posts.items() if theirs != posts[0][1]]:
        raise RuntimeError(f"the secret of {name_ranks(others)} is not rank 0's. {secret.ADVICE}")
    return [host for host, _ in posts.values()]


def _threads() -> int:
    """The size of XLA's thread pool on the CPU."""
    chosen = os.environ.get("PJRT_NPROC") or os.environ.get("NPROC", "")
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return int(chosen) if chosen.isdecimal() else cores or 1

"""What one collective costs on a cluster, by the devices that take part in it.

Within a host the time is read from NVIDIA's measurements. A collective that spans hosts also
crosses the network, which all GPUs of a host share: every one of its groups that has a GPU on a
host sends through that host's cards. Both run at once, so it takes the longer of the two times.
"""

import csv
import functools
from importlib import resources
from typing import NamedTuple

import numpy as np

from dpjax._core.cards import Card
from dpjax._core.topology import NETWORK_CARD

LATENCY_SECONDS = 20e-6
"""The assumed latency of a collective on a link that NVIDIA's measurements do not cover."""
_MEASURED_GPUS = 2, 4, 8


class Cluster(NamedTuple):
    """Hosts that are all alike. Consecutive GPUs share a host."""

    card: Card
    gpus: int
    gpus_per_host: int
    bandwidth: float | None = None
    """Bytes a second: what a host's GPUs share on the way to other hosts, or on a single host what
    each GPU can send. None means a network card for each GPU, or NVIDIA's measurements."""

    @property
    def hosts(self) -> int:
        return self.gpus // self.gpus_per_host

    @property
    def network(self) -> float:
        """The bytes a second that can leave one host."""
        return self.bandwidth or NETWORK_CARD * self.gpus_per_host


class Cost(NamedTuple):
    seconds: float
    sent_bytes: float
    """What one GPU sends."""
    host_bytes: float
    """What leaves the busiest host."""


def cost(cluster: Cluster, kind: str, nbytes: int, groups: np.ndarray) -> Cost:
    """The cost of a collective on arrays of `nbytes`. Each row of `groups` lists one group's GPUs.

    For a collective-permute, each row is a sender and its receiver.
    """
    hosts, size = groups // cluster.gpus_per_host, groups.shape[1]
    if kind == "collective-permute":
        leaving = np.bincount(hosts[hosts[:, 0] != hosts[:, 1], 0], minlength=1)
        sent, host_bytes = float(nbytes), float(leaving.max() * nbytes)
        # A pair that exchanges halves of twice the bytes sends as much.
        within = _measured(cluster.card, "all-to-all", 2, 2 * nbytes)
    else:
        # A ring all-reduce is a reduce-scatter and an all-gather.
        sent = (2 if kind == "all-reduce" else 1) * nbytes * (size - 1) / size
        numbers = np.arange(len(groups))[:, None] * cluster.hosts + hosts
        places, members = np.unique(numbers, return_counts=True)
        if kind == "all-to-all":  # Each GPU sends to each of the others by itself.
            each = members * nbytes * (size - members) / size
            nbytes = nbytes * members.max() // size
        else:  # A ring leaves a host once.
            each = np.where(members < size, sent, 0)
        host_bytes = float(np.bincount(places % cluster.hosts, each).max())
        within = _measured(cluster.card, kind, int(members.max()), nbytes)
    if cluster.hosts == 1 and cluster.bandwidth:
        return Cost(LATENCY_SECONDS + sent / cluster.bandwidth, sent, 0)
    if not host_bytes:
        return Cost(within, sent, 0)
    return Cost(LATENCY_SECONDS + max(within, host_bytes / cluster.network), sent, host_bytes)


def _measured(card: Card, kind: str, gpus: int, nbytes: int) -> float:
    """The seconds of a collective among `gpus` GPUs of one host.

    Between measured sizes the time is linear in the bytes, and above them proportional. Another
    number of GPUs takes the time of the next larger number that was measured, or of the largest.
    """
    if gpus == 1:
        return 0.0
    sizes, table = _measurements()
    nearest = next((n for n in _MEASURED_GPUS if n >= gpus), _MEASURED_GPUS[-1])
    microseconds = np.interp(nbytes, sizes, table[card.name, nearest, kind])
    return 1e-6 * float(microseconds) * max(1, nbytes / sizes[-1])


@functools.cache
def _measurements() -> tuple[list[int], dict[tuple[str, int, str], list[float]]]:
    text = resources.files(__package__).joinpath("nccl_times.csv").read_text()
    head, *rows = csv.reader(line for line in text.splitlines() if not line.startswith("#"))
    table = {(card, int(gpus), kind): list(map(float, times)) for card, gpus, kind, *times in rows}
    return list(map(int, head[3:])), table

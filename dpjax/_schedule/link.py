"""A simulated link, which tells the schedule when each transfer can start.

A *transfer* is one collective of a bucket. Some need the result of another, as an all-gather needs
the all-to-all before it. Started too early, they make the compute wait for the link; too late, they
leave the link idle. The user's bandwidth is unknown, so the link is given the *pace* at which it
would just keep up with the compute. On a faster one, each result is there when it is needed.

Time is counted in bytes of memory traffic, since only its ratios matter.
"""

import collections

from jax import lax
from jax.extend import core

from dpjax._core.topology import NVLINK, Link
from dpjax._jaxpr import primitives
from dpjax._jaxpr.atoms import nbytes, open_jaxpr
from dpjax._jaxpr.primitives import Trait, equations, has
from dpjax._schedule.graph import Node

_LATENCY_BYTES = 1 << 20  # What a network could send in the latency of one collective.


class SimulatedLink:
    def __init__(self, link: Link) -> None:
        self._link = link
        self.clock = self._free = self._pace = 0.0
        self.in_flight: collections.deque[tuple[Node, float]] = collections.deque()
        """The transfers that have started, with the times at which they end."""
        self.arrived: list[Node] = []

    def spread(self, waiting: list[Node], time: float) -> None:
        """Sets the pace so that what is in flight and `waiting` take `time`."""
        flying = [transfer for transfer, _ in self.in_flight]
        total = sum(map(self.load, flying + waiting))
        self._pace, self._free = time / max(1, total), self.clock
        self.in_flight.clear()
        self.send(flying)

    def send(self, transfers: list[Node]) -> None:
        for transfer in transfers:
            self._free = max(self._free, self.clock) + self._pace * self.load(transfer)
            self.in_flight.append((transfer, self._free))

    def receive(self, ahead: float = 0) -> None:
        """Takes the transfers that have ended, or will within the time `ahead`, as arrived."""
        while self.in_flight and self.in_flight[0][1] <= self.clock + ahead:
            self.arrived.append(self.in_flight.popleft()[0])

    def wait(self) -> None:
        self.clock = max(self.clock, self.in_flight[0][1])

    def load(self, transfer: Node) -> float:
        """How long a transfer holds the link, as the bytes that a host could send meanwhile.

        It takes the network to be slow, and shared by the host's GPUs. A fast one hides anyway.
        """
        eqn, link = transfer.eqn, self._link
        passes = 2 if has(eqn, Trait.REDUCES) else 1  # A reduce-scatter, and an all-gather.
        size = passes * max(nbytes(eqn.invars), nbytes(eqn.outvars))
        group = (eqn.params.get("axis_index_groups") or [range(link.devices)])[0]
        hosts = len({device // link.per_host for device in group})
        if link.per_host == link.devices:
            times = 1.0
        elif hosts == 1:
            times = link.network / NVLINK
        elif has(eqn, Trait.PERMUTES):  # Every GPU sends by itself.
            times = link.per_host * (1 - 1 / hosts)
        else:  # Each group's ring leaves the host once.
            times = link.per_host * hosts / len(group)
        return _LATENCY_BYTES + times * size


def has_collectives(eqn: core.JaxprEqn) -> bool:
    return any(map(primitives.is_collective, equations(eqn.params["jaxpr"])))


def duration(eqn: core.JaxprEqn) -> int:
    if eqn.primitive in (lax.dynamic_slice_p, lax.gather_p):  # They read only what they return.
        return 2 * nbytes(eqn.outvars)
    if inner := primitives.inner_jaxprs(eqn):
        longest = max(sum(map(duration, open_jaxpr(jaxpr).eqns)) for jaxpr in inner)
        return longest * eqn.params.get("length", 1)
    return 0 if has(eqn, Trait.FUSIBLE) else nbytes([*eqn.invars, *eqn.outvars])

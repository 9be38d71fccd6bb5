"""A model of how long a compiled step takes on GPUs. Nothing is run or measured.

The schedule is played from its first instruction to its last. Kernels run one after the other.
Collectives queue on one stream, where each takes the time that `links.py` gives it. An
asynchronous one is put in that queue at its `-start`, and the kernels go on until its `-done`.
Whatever time they wait there is *exposed*, and the rest of the communication is *hidden*.

Left out: that NCCL takes cores from the kernels beside it, stragglers, and the host.
"""

import collections
import dataclasses
import functools
from typing import NamedTuple

from dpjax._inspect.hlo import Instruction, Module, collectives_of, groups_of
from dpjax._inspect.kernel_time import kernel_seconds
from dpjax._inspect.links import Cluster, Cost, cost

_MOST_ROUNDS = 64  # The rounds of a longer loop are taken to be like the last of these.


class Span(NamedTuple):
    start: float
    end: float


@dataclasses.dataclass
class Timeline:
    """The modelled times of one step on one GPU, in seconds."""

    cluster: Cluster
    step: float = 0.0
    communication: float = 0.0
    sent_bytes: float = 0.0
    host_bytes: float = 0.0
    """The bytes that leave one host."""
    most_in_flight: int = 0
    """The most collectives that have started and have not been waited for."""
    waits: dict[str, float] = dataclasses.field(default_factory=dict)
    """The exposed time, by the name of the collective that had the link meanwhile."""
    transfers: list[Span] = dataclasses.field(default_factory=list)
    stalls: list[Span] = dataclasses.field(default_factory=list)
    open_loops: set[str] = dataclasses.field(default_factory=set)
    """The loops whose length depends on the data. Each is counted as one round."""

    @property
    def exposed(self) -> float:
        return sum(self.waits.values())

    @property
    def compute(self) -> float:
        return self.step - self.exposed

    @property
    def hidden(self) -> float:
        """The share of the communication that compute hides."""
        return max(0, 1 - self.exposed / self.communication) if self.communication else 1.0


def play(module: Module, cluster: Cluster) -> Timeline:
    """Plays the module's schedule, and returns its timeline."""
    player = _Player(module, cluster)
    player.run("ENTRY", 1)
    return player.timeline


class _Player:
    def __init__(self, module: Module, cluster: Cluster) -> None:
        self.module, self.cluster = module, cluster
        self.timeline, self.link_free, self.in_flight = Timeline(cluster), 0.0, 0
        self.costs: dict[str, Cost] = {}
        self.collectives = {c.name: c for c in collectives_of(module)}
        self.queue: collections.deque[tuple[str, Span]] = collections.deque()
        self.kernels: dict[str, float] = {}
        self.within = functools.cache(self._within)

    def _within(self, computation: str) -> list[Instruction]:
        """The collectives in a computation, and in what it calls."""
        ops = self.module[computation]
        inner = [x for op in ops for name in op.called for x in self.within(name)]
        return [op for op in ops if op.name in self.collectives] + inner

    def run(self, computation: str, weight: int) -> None:
        """Plays a computation once, and counts what is sent and waited for `weight` times."""
        pending: dict[str, float] = {}  # When each started collective will end.
        for op in self.module[computation]:
            inner = [x for name in op.called for x in self.within(name)]
            if op.opcode.endswith("-done"):
                if (end := pending.pop(op.operands[0].name, None)) is not None:
                    self.finish(end, weight)
            elif op.opcode in ("while", "call"):
                self.loop(op, weight)
            elif op.opcode == "conditional":
                self.run(max(op.called, key=self.duration), weight)
            elif op.name in self.collectives or inner:
                pending[op.name] = max(self.send(x, weight) for x in inner or [op])
                self.in_flight += 1
                self.timeline.most_in_flight = max(self.timeline.most_in_flight, self.in_flight)
                # jax 0.10 prints a blocking collective as a start and a done too.
                if not op.opcode.endswith("-start") or '"is_sync":true' in op.attributes:
                    self.finish(pending.pop(op.name), weight)
            else:
                if op.name not in self.kernels:
                    self.kernels[op.name] = kernel_seconds(op, self.module, self.cluster.card)
                self.timeline.step += self.kernels[op.name]

    def loop(self, op: Instruction, weight: int) -> None:
        timeline, trips = self.timeline, 1 if op.trips is None else op.trips
        if op.trips is None:
            timeline.open_loops.add(op.name)
        played = min(trips, _MOST_ROUNDS if self.within(op.called[0]) else 1)
        for number in range(1, played + 1):
            rest = trips - played if number == played else 0
            before = timeline.step
            self.run(op.called[0], weight * (1 + rest))
            timeline.step += rest * (timeline.step - before)

    def duration(self, computation: str) -> float:
        alone = _Player(self.module, self.cluster)
        alone.run(computation, 1)
        return alone.timeline.step

    def send(self, op: Instruction, weight: int) -> float:
        timeline = self.timeline
        if op.name not in self.costs:
            collective, groups = self.collectives[op.name], groups_of(op, self.cluster.gpus)
            self.costs[op.name] = cost(self.cluster, collective.kind, collective.nbytes, groups)
        seconds, sent_bytes, host_bytes = self.costs[op.name]
        start = max(timeline.step, self.link_free)
        self.link_free = start + seconds
        timeline.transfers.append(Span(start, self.link_free))
        timeline.communication += weight * seconds
        timeline.sent_bytes += weight * sent_bytes
        timeline.host_bytes += weight * host_bytes
        self.queue.append((op.name, timeline.transfers[-1]))
        return self.link_free

    def finish(self, end: float, weight: int) -> None:
        """Waits for the collective that ends at `end`."""
        timeline = self.timeline
        self.in_flight -= 1
        if end > timeline.step:
            timeline.stalls.append(Span(timeline.step, end))
        while self.queue and self.queue[0][1].end <= end:
            name, transfer = self.queue.popleft()
            if (seconds := transfer.end - timeline.step) > 0:
                timeline.waits[name] = timeline.waits.get(name, 0) + weight * seconds
                timeline.step = transfer.end

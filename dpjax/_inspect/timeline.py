"""A model of how long a compiled step takes on H100s. Nothing is run or measured.

The schedule is played from its first instruction to its last. Kernels run one after the other.
Collectives queue on one link, where each takes a latency plus its bytes over the bandwidth. An
asynchronous one is put in that queue at its `-start`, and the kernels go on until its `-done`.
Whatever time they wait there is *exposed*, and the rest of the communication is *hidden*.

Left out: that NCCL takes cores from the kernels beside it, stragglers, and the host.
"""

import collections
import dataclasses
import functools
from typing import NamedTuple

from dpjax._inspect.hlo import Collective, Instruction, Module, collectives_of, group_size
from dpjax._inspect.kernel_time import kernel_seconds

LATENCY_SECONDS = 20e-6
_MOST_ROUNDS = 64  # The rounds of a longer loop are taken to be like the last of these.


class Span(NamedTuple):
    start: float
    end: float


@dataclasses.dataclass
class Timeline:
    """The modelled times of one step on one GPU, in seconds."""

    bandwidth: float
    """The bytes a second that one GPU can send."""
    step: float = 0.0
    communication: float = 0.0
    sent_bytes: float = 0.0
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


def play(module: Module, devices: int, bandwidth: float) -> Timeline:
    """Plays the module's schedule, and returns its timeline.

    `bandwidth` is the bytes a second that one GPU can send.
    """
    player = _Player(module, devices, bandwidth)
    player.run("ENTRY", 1)
    return player.timeline


def sent_bytes(collective: Collective, group: int) -> float:
    """The bytes that one GPU sends. A ring all-reduce is a reduce-scatter and an all-gather."""
    passes = 2 if collective.kind == "all-reduce" else 1
    share = 1 if collective.kind == "collective-permute" else (group - 1) / group
    return passes * share * collective.nbytes


class _Player:
    def __init__(self, module: Module, devices: int, bandwidth: float) -> None:
        self.module, self.devices, self.bandwidth = module, devices, bandwidth
        self.timeline, self.link_free = Timeline(bandwidth), 0.0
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
                self.wait(pending.pop(op.operands[0].name, 0), weight)
            elif op.opcode in ("while", "call"):
                self.loop(op, weight)
            elif op.opcode == "conditional":
                self.run(max(op.called, key=self.duration), weight)
            elif op.name in self.collectives or inner:
                pending[op.name] = max(self.send(x, weight) for x in inner or [op])
                # jax 0.10 prints a blocking collective as a start and a done too.
                if not op.opcode.endswith("-start") or '"is_sync":true' in op.attributes:
                    self.wait(pending.pop(op.name), weight)
            else:
                if op.name not in self.kernels:
                    self.kernels[op.name] = kernel_seconds(op, self.module)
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
        alone = _Player(self.module, self.devices, self.bandwidth)
        alone.run(computation, 1)
        return alone.timeline.step

    def send(self, op: Instruction, weight: int) -> float:
        timeline = self.timeline
        nbytes = sent_bytes(self.collectives[op.name], group_size(op, self.devices))
        start = max(timeline.step, self.link_free)
        seconds = LATENCY_SECONDS + nbytes / self.bandwidth
        self.link_free = start + seconds
        timeline.transfers.append(Span(start, self.link_free))
        timeline.communication += weight * seconds
        timeline.sent_bytes += weight * nbytes
        self.queue.append((op.name, timeline.transfers[-1]))
        return self.link_free

    def wait(self, end: float, weight: int) -> None:
        timeline = self.timeline
        if end > timeline.step:
            timeline.stalls.append(Span(timeline.step, end))
        while self.queue and self.queue[0][1].end <= end:
            name, transfer = self.queue.popleft()
            if (seconds := transfer.end - timeline.step) > 0:
                timeline.waits[name] = timeline.waits.get(name, 0) + weight * seconds
                timeline.step = transfer.end

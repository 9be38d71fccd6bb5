"""The stall detector: decides from the ranks' heartbeats whether a job can still finish.

A collective that one rank never enters, or never finishes, blocks the others for ever without an
error. A plain timeout cannot tell that from a long compilation, nor say who is at fault. So each
heartbeat counts the collective calls that its rank has entered, and says what it is doing (see
`activity.py`). Rank 0 compares them. A rank is

- *silent* if its heartbeats have stopped: it is frozen, dead or cut off;
- *behind* if another rank has entered a call that it has not;
- *still* while it enters no call, finishes no work, and stays at the same kind of work;
- *missing* if it is behind, still, and doing nothing that dpjax knows of.

Each check below finds one way in which a job cannot finish. This module does no I/O.
"""

import dataclasses
import enum
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from dpjax._launch.faults import STALLED, Fault, name_ranks, name_ranks_on_hosts, raised
from dpjax._launch.job import startup_timeout, storage_timeout

# Once a collective has lost a peer, a rank that is silent for this many seconds is that peer.
_SILENCE_AFTER_LOSS = 3.0
# A script may catch an error that all ranks get. They have this long to get it too.
_WAIT_AFTER_FAILURE = 3.0
_RAISE_IT = "If it is only slow, raise --timeout or DPJAX_TIMEOUT."


class Doing(enum.IntEnum):
    """What a rank is busy with. Of several at once, the first in this list counts."""

    DEBUGGING = enum.auto()
    COMPILING = enum.auto()
    STORING = enum.auto()
    """Reading or writing a checkpoint."""
    WAITING = enum.auto()
    """Being in a step or a collective, which only other ranks can let finish."""
    NOTHING = enum.auto()


@dataclasses.dataclass(frozen=True)
class Status:
    """What a heartbeat carries."""

    host: str
    heartbeat: int
    """The heartbeat's serial number."""
    entered: dict[str, int]
    last_exchange: Sequence[int] = (0, 0)
    doing: Doing = Doing.NOTHING
    progress: int = 0
    """A count that grows whenever a step, a compilation or other work finishes."""
    waits_for: int | None = None
    """The number of the oldest step that has not finished."""
    failure: tuple[int, str] | None = None
    """The number of the latest step that failed here, and its error."""
    done: bool = False
    """Whether the script has ended."""
    lost_peer: bool = False
    """Whether a collective has failed because its connection broke."""
    stack: str = ""
    in_callback: bool = False
    """Whether `stack` is that of a step's host callback, and not the main thread's."""
    fault: Fault | None = None
    sigterm: bool = False
    held_at: int | None = None
    """The rank's count of stopping points when it began to hold. See `preemption.py`."""
    idleness: Sequence[float] = (0, 0)
    """How many steps were looked at, and the sum of the shares of them that the devices idled."""

    def place(self) -> Any:
        """What stays the same while the rank is still."""
        return self.entered, self.doing, self.progress


class StallDetector:
    def __init__(self, timeout: float, on_gpus: bool = False) -> None:
        self._timeout, self._on_gpus = timeout, on_gpus
        self._statuses: Mapping[int, Status] = {}
        self._ahead: Counter[str] = Counter()
        """For each kind of call, the highest count of any rank."""
        self._behind: set[int] = set()
        # For how many seconds each rank has been silent, still and missing.
        self._silent: dict[int, float] = defaultdict(float)
        self._still: dict[int, float] = defaultdict(float)
        self._missing: dict[int, float] = defaultdict(float)

    def __call__(self, statuses: Mapping[int, Status], elapsed: float) -> Fault | None:
        """Why the job cannot finish, or None. `elapsed` is the seconds since the last call."""
        self._update(statuses, elapsed)
        # A cause comes before what would follow from it.
        checks = self._raised, self._failed_step, self._silence, self._out_of_order, self._absent
        return next(filter(None, (check() for check in (*checks, self._alone, self._stuck))), None)

    def notice(self) -> str | None:
        """A note about a compilation that has outlasted the timeout, which is no fault."""
        slow = self._where(lambda r, s: s.doing == Doing.COMPILING)
        if slow and min(self._still[rank] for rank in slow) > self._timeout:
            return f"{name_ranks(slow)}: still compiling after {self._timeout:g} s. The job waits."
        return None

    def _update(self, statuses: Mapping[int, Status], elapsed: float) -> None:
        self._ahead = Counter()
        for status in statuses.values():
            self._ahead |= Counter(status.entered)
        self._behind = {r for r, own in statuses.items() if Counter(own.entered) != self._ahead}
        debugging = any(status.doing == Doing.DEBUGGING for status in statuses.values())
        for rank, now in statuses.items():
            before = self._statuses.get(rank)
            silent = before is not None and now.heartbeat == before.heartbeat
            still = before is not None and now.place() == before.place() and not debugging
            missing = still and rank in self._behind and now.doing == Doing.NOTHING
            self._silent[rank] = self._silent[rank] + elapsed if silent else 0
            self._still[rank] = self._still[rank] + elapsed if still else 0
            self._missing[rank] = self._missing[rank] + elapsed if missing else 0
        self._statuses = statuses

    def _where(self, test: Callable[[int, Status], Any]) -> list[int]:
        return [rank for rank, status in self._statuses.items() if test(rank, status)]

    def _named(self, ranks: Sequence[int]) -> str:
        return name_ranks_on_hosts(ranks, lambda rank: self._statuses[rank].host)

    def _stalled(self, ranks: Sequence[int], text: str) -> Fault | None:
        # A rank that is falling silent is left to `_silence`, which gives the better reason.
        if max(self._silent.values()) > self._timeout / 2:
            return None
        stack = self._statuses[ranks[0]].stack
        where = f"rank {ranks[0]} is at:\n{stack}dpjax: " if stack else ""
        return Fault(STALLED, f"{where}{self._named(ranks)} {text}")

    def _raised(self) -> Fault | None:
        return next((Fault(*s.fault) for s in self._statuses.values() if s.fault), None)

    def _failed_step(self) -> Fault | None:
        """The fault if a step has failed on some device, and others wait for that device."""
        waiting = self._where(lambda r, s: s.waits_for and self._still[r] > _WAIT_AFTER_FAILURE)
        if not waiting:
            return None
        earliest = awaited = min(self._statuses[rank].waits_for or 0 for rank in waiting)
        failures = {rank: s.failure for rank, s in self._statuses.items() if s.failure}
        # An error after a step's last collective holds up only the next step. But if all ranks
        # had it, they may have caught it, and the next step may just be long.
        all_had_it = sum(n == awaited - 1 for n, _ in failures.values()) == len(self._statuses)
        if not all_had_it or self._still[waiting[0]] > self._timeout:
            earliest = awaited - 1
        for rank, (number, error) in failures.items():
            if number >= earliest:
                return raised(self._named([rank]), error)
        return None

    def _silence(self) -> Fault | None:
        lost = any(status.lost_peer for status in self._statuses.values())
        limit = min(self._timeout, _SILENCE_AFTER_LOSS) if lost else self._timeout
        gone = self._where(lambda rank, _: self._silent[rank] > limit)
        return silence(self._named(gone), gone, limit) if gone else None

    def _out_of_order(self) -> Fault | None:
        # Steps are asynchronous, so a rank that runs one too many still enters the next host
        # collective. It shows as the same host collective after different numbers of steps.
        marks = {tuple(status.last_exchange) for status in self._statuses.values()}
        extra_steps = len({number for number, _ in marks}) < len(marks)
        # If all ranks made their calls in one order, the fastest would be behind in none.
        if not extra_steps and len(self._behind) < len(self._statuses):
            return None
        if self._may_follow_a_failure():
            return None
        groups = defaultdict(list)
        for rank, status in self._statuses.items():
            counts = (f"{count} x {kind}" for kind, count in sorted(status.entered.items()))
            groups[", ".join(counts)].append(rank)
        lines = "".join(f"\n  {name_ranks(ranks)}: {calls}" for calls, ranks in groups.items())
        return Fault(
            STALLED,
            f"the ranks have entered steps and collectives in different orders:{lines}\nEvery "
            "process must make the same calls, `evaluate` and `Checkpoints.save` among them. For "
            "loaders of different lengths, use dpjax.shard_batches.",
        )

    def _may_follow_a_failure(self) -> bool:
        """Whether `_failed_step` is only waiting to give the better reason."""
        statuses = self._statuses.values()
        latest = max((status.failure[0] for status in statuses if status.failure), default=0)
        return any(status.waits_for and status.waits_for <= latest for status in statuses)

    def _absent(self) -> Fault | None:
        """The fault if a rank has ended while behind, or has been missing for the whole timeout."""
        ended = self._where(lambda rank, status: rank in self._behind and status.done)
        late = self._where(lambda rank, _: self._missing[rank] > self._timeout)
        if not (absent := ended or late) or self._may_follow_a_failure():
            return None
        missed = self._ahead - Counter(self._statuses[absent[0]].entered)
        others = name_ranks(self._where(lambda rank, _: rank not in self._behind))
        kind = min(missed, key=lambda kind: kind == "host collective")  # A step may open with one.
        call = f"the {kind.partition(' #')[0]} that {others} entered"
        advice = "Every process must make the same calls."
        if ended:
            return Fault(STALLED, f"{self._named(ended)} ended without entering {call}. {advice}")
        text = f"did not enter, within {self._timeout:g} s, {call}. {advice} {_RAISE_IT}"
        return self._stalled(late, text)

    def _alone(self) -> Fault | None:
        """The fault if others have long waited for a rank that compiles or is at a checkpoint."""
        # On GPUs processes autotune a program together, so it would wait for one that has ended.
        waiting = self._where(lambda _, s: s.doing == Doing.WAITING or (s.done and self._on_gpus))
        waited = max((self._still[rank] for rank in waiting), default=0)

        def longer(doing: Doing, limit: float) -> list[int]:
            return self._where(
                lambda r, s: s.doing == doing and min(self._still[r], waited) > limit
            )

        if slow := longer(Doing.COMPILING, limit := startup_timeout(self._timeout)):
            return self._stalled(
                slow,
                f"has compiled alone for {limit:g} s, while {name_ranks(waiting)} waited. On GPUs "
                "all processes must compile the same programs, and see the same compilation "
                f"cache. {_RAISE_IT}",
            )
        if slow := longer(Doing.STORING, limit := storage_timeout(self._timeout)):
            text = f"has been reading or writing a checkpoint for {limit:g} s. Check the storage."
            return self._stalled(slow, f"{text} {_RAISE_IT}")
        return None

    def _stuck(self) -> Fault | None:
        """The fault if no rank gets anywhere, though none is missing from a counted call."""
        waiting = self._where(lambda _, status: status.doing == Doing.WAITING)
        excused = self._where(lambda r, status: status.doing < Doing.WAITING or self._missing[r])
        if not waiting or excused or min(self._still.values()) <= self._timeout:
            return None
        wait = f"for {self._timeout:g} s"
        if ranks := self._where(lambda _, status: status.in_callback):
            return self._stalled(ranks, f"has held up a step in a callback {wait}. {_RAISE_IT}")
        if len(waiting) < len(self._statuses):
            ranks = self._where(lambda _, status: status.doing != Doing.WAITING)
            text = f"has left {name_ranks(waiting)} waiting in a step or a collective {wait}."
            return self._stalled(ranks, f"{text} All must run the same programs. {_RAISE_IT}")
        return self._stalled(
            waiting,
            f"entered a step or a collective, and none has finished it {wait}. Check the network "
            f"with `dpjax doctor`, and that all run the same programs. {_RAISE_IT}",
        )


def silence(who: str, ranks: Sequence[int], seconds: float) -> Fault:
    text = f"{who} has been silent for {seconds:g} s: it is frozen, dead or cut off"
    return Fault(STALLED, text, ranks)

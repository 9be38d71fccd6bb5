"""The stall detector: decides from the ranks' heartbeats whether a job can still finish.

A collective that one rank never enters blocks the others for ever, without an error. A plain
timeout cannot tell that from a long compilation, nor say who is at fault. So each heartbeat counts
the collective calls that its rank has entered, and rank 0 compares the counts. A rank is

- *silent* if its heartbeats have stopped: it is frozen, dead or cut off;
- *behind* if another rank has entered a call that it has not;
- *missing* if it is behind, enters no further call, and is not busy (see `activity.py`).

The job fails when a rank is silent or missing for the whole timeout, or ends while behind, or when
the counts show that ranks made their calls in different orders. This module does no I/O.
"""

import dataclasses
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence

from dpjax._launch.faults import STALLED, Fault, name_ranks

# Once a collective has lost a peer, a rank that is silent for this many seconds is that peer.
_SILENCE_AFTER_LOSS = 3.0


@dataclasses.dataclass(frozen=True)
class Status:
    """What a heartbeat carries."""

    host: str
    heartbeat: int
    """Its serial number."""
    entered: dict[str, int]
    """This and the next two are as `activity.py` records them."""
    last_exchange: Sequence[int] = (0, 0)
    busy: bool = False
    done: bool = False
    """Whether the script has ended."""
    lost_peer: bool = False
    """Whether a collective has failed because its connection broke."""
    stack: str = ""
    fault: Fault | None = None
    sigterm: bool = False
    held_at: int | None = None
    """See `preemption.py`."""


class StallDetector:
    def __init__(self, timeout: float) -> None:
        self._timeout = timeout
        self._last: Mapping[int, Status] = {}
        self._silent: dict[int, float] = defaultdict(float)
        self._missing: dict[int, float] = defaultdict(float)

    def __call__(self, statuses: Mapping[int, Status], elapsed: float) -> Fault | None:
        """Why the job cannot finish, or None. `elapsed` is the seconds since the last call."""
        ahead: Counter[str] = Counter()  # For each kind of call, the highest count of any rank.
        for status in statuses.values():
            ahead |= Counter(status.entered)
        behind = [rank for rank, status in statuses.items() if Counter(status.entered) != ahead]
        for rank, now in statuses.items():
            before = self._last.get(rank)
            silent = before is not None and now.heartbeat == before.heartbeat
            idle = before is not None and now.entered == before.entered and not now.busy
            missing = idle and rank in behind
            self._silent[rank] = self._silent[rank] + elapsed if silent else 0
            self._missing[rank] = self._missing[rank] + elapsed if missing else 0
        self._last = statuses

        def named(ranks: Sequence[int]) -> str:
            hosts = dict.fromkeys(statuses[rank].host for rank in ranks[:8])
            return f"{name_ranks(ranks)} on {', '.join(hosts)}"

        if failed := [status.fault for status in statuses.values() if status.fault]:
            return Fault(*failed[0])
        lost = any(status.lost_peer for status in statuses.values())
        limit = min(self._timeout, _SILENCE_AFTER_LOSS) if lost else self._timeout
        if gone := [rank for rank in statuses if self._silent[rank] > limit]:
            return silence(named(gone), gone, limit)
        # Steps are asynchronous, so a rank that runs one too many still enters the next host
        # collective. It shows as the same host collective after different numbers of steps.
        marks = {tuple(status.last_exchange) for status in statuses.values()}
        extra_steps = len({number for number, _ in marks}) < len(marks)
        # If all ranks made their calls in one order, the fastest would be behind in none.
        if extra_steps or len(behind) == len(statuses):
            return _out_of_order(statuses)
        ended = [rank for rank in behind if statuses[rank].done]
        # A rank that is also silent is left to the check above, which gives the better reason.
        late = [
            r for r in behind if self._missing[r] > self._timeout and self._silent[r] < limit / 2
        ]
        if not (absent := ended or late):
            return None
        first = statuses[absent[0]]
        call = next(iter(ahead - Counter(first.entered))).partition(" #")[0]
        waiting = name_ranks([rank for rank in statuses if rank not in behind])
        if ended:
            text = f"{named(ended)} ended without entering the {call} that {waiting} entered. "
            return Fault(STALLED, text + "Every process must make the same calls.")
        return Fault(
            STALLED,
            f"rank {absent[0]} is at:\n{first.stack}dpjax: {named(late)} did not enter, within "
            f"{self._timeout:g} s, the {call} that {waiting} entered. Every process must make the "
            "same calls. If it is only slow, raise --timeout or DPJAX_TIMEOUT.",
        )


def _out_of_order(statuses: Mapping[int, Status]) -> Fault:
    groups = defaultdict(list)
    for rank, status in statuses.items():
        counts = (f"{count} x {kind}" for kind, count in sorted(status.entered.items()))
        groups[", ".join(counts)].append(rank)
    lines = "".join(f"\n  {name_ranks(ranks)}: {calls}" for calls, ranks in groups.items())
    return Fault(
        STALLED,
        f"the ranks have entered steps and collectives in different orders:{lines}\nEvery process "
        "must make the same calls, `evaluate` and `Checkpoints.save` among them. For loaders of "
        "different lengths, use dpjax.shard_batches.",
    )


def silence(who: str, ranks: Sequence[int], seconds: float) -> Fault:
    text = f"{who} has been silent for {seconds:g} s: it is frozen, dead or cut off"
    return Fault(STALLED, text, ranks)

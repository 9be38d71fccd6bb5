"""Deciding, from what each process last reported, whether a job can still finish."""

import dataclasses
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence

from dpjax._launch.faults import STALLED, Fault, name_ranks

# Once a peer's connection has broken, this much silence says whose.
_SILENCE_AFTER_LOSS = 3.0


@dataclasses.dataclass(frozen=True)
class Status:
    host: str
    beat: int
    entered: dict[str, int]
    last_exchange: Sequence[int] = (0, 0)
    busy: bool = False
    done: bool = False
    lost_peer: bool = False
    stack: str = ""
    fault: Fault | None = None
    sigterm: bool = False
    held_at: int | None = None


class StallDetector:
    def __init__(self, timeout: float) -> None:
        self._timeout = timeout
        self._last: Mapping[int, Status] = {}
        self._silent: dict[int, float] = defaultdict(float)
        self._missing: dict[int, float] = defaultdict(float)

    def __call__(self, statuses: Mapping[int, Status], elapsed: float) -> Fault | None:
        """The verdict on all ranks' latest statuses, `elapsed` seconds after the last call."""
        ahead: Counter[str] = Counter()
        for status in statuses.values():
            ahead |= Counter(status.entered)
        behind = [rank for rank, status in statuses.items() if Counter(status.entered) != ahead]
        for rank, now in statuses.items():
            before = self._last.get(rank)
            silent = before is not None and now.beat == before.beat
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
        # Steps are asynchronous, so a rank with one too many enters the next host collective too.
        marks = {tuple(status.last_exchange) for status in statuses.values()}
        # And with one order of calls, some rank would have made them all.
        if len({number for number, _ in marks}) < len(marks) or len(behind) == len(statuses):
            return _out_of_order(statuses)
        ended = [rank for rank in behind if statuses[rank].done]
        # A silent rank is named as such, a moment later.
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
    return Fault(
        STALLED, f"{who} has been silent for {seconds:g} s: it is frozen, dead or cut off", ranks
    )

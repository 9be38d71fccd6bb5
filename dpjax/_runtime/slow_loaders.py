"""Naming a rank whose loader keeps the others waiting, from the heartbeats alone.

All ranks finish a step together, so their step times name nobody. But while one rank is still in
its loader, its devices are idle, and the others' wait inside the next step. The watchdog's thread
looks at that now and then (`activity.Observer.look`), and no step is held up for it. This module
compares the ranks' counts, and does no I/O.
"""

import math
import statistics
from collections.abc import Mapping, Sequence

from dpjax._launch.faults import name_ranks_on_hosts
from dpjax._runtime.stalls import Status

_MORE_IDLE = 0.15  # A slow rank idles more than the usual one by this share of the time.
_ERRORS = 5.0  # It must also differ by this many standard errors, as a long job tests very often.
_WINDOW_STEPS = 600  # After so many the counts start anew, so that a late slowdown shows.


class SlowLoaderDetector:
    def __init__(self) -> None:
        self._start: dict[int, Sequence[float]] = {}
        self._named: set[int] = set()

    def __call__(self, statuses: Mapping[int, Status]) -> str | None:
        """What to tell the user, once for each slow rank."""
        counts, shares = {}, {}
        for rank, status in statuses.items():
            (count, idle), (count_then, idle_then) = status.idleness, self._start.get(rank, (0, 0))
            counts[rank] = count - count_then
            shares[rank] = (idle - idle_then) / max(1, counts[rank])
        if not (count := min(counts.values())):
            return None
        if count >= _WINDOW_STEPS:
            self._start = {rank: status.idleness for rank, status in statuses.items()}
        usual = statistics.median_low(shares.values())
        slow = [rank for rank, share in shares.items() if _stands_out(share, usual, count)]
        if self._named.issuperset(slow):
            return None
        self._named.update(slow)
        slow.sort(key=shares.__getitem__, reverse=True)
        who = name_ranks_on_hosts(slow, lambda rank: statuses[rank].host)
        keeps, its = ("keep", "their") if slow[1:] else ("keeps", "its")
        return (
            f"{who} {keeps} the others waiting: {its} loader, or other Python between steps, "
            f"leaves {its} devices idle {shares[slow[0]]:.0%} of the time, against {usual:.0%} "
            "elsewhere"
        )


def _stands_out(share: float, usual: float, count: float) -> bool:
    """Whether `share` is clearly above `usual`.

    This is the test for two proportions, of `count` samples each.
    """
    mean = (share + usual) / 2
    error = math.sqrt(max(0, 2 * mean * (1 - mean)) / count)
    return share - usual > max(_MORE_IDLE, _ERRORS * error)

"""Naming a straggler: a rank that keeps the others waiting over many steps.

Rank 0 compares the timings of each survey (see `survey.py`). One runs near the start of a job, and
another when the job has slowed down. This module does no I/O.
"""

import statistics
from collections import deque
from collections.abc import Mapping

from dpjax._launch.faults import name_ranks
from dpjax._runtime.stalls import Status
from dpjax._runtime.stragglers.survey import Survey, Timings

_SLOWER = 0.15  # By this share of a step, a rank or the job counts as slow.
_LEAST_SECONDS = 1e-3  # Smaller differences are within the noise of the host's scheduler.
_WINDOW_STEPS, _WINDOWS = 12, 3
# A survey costs up to twelve steps, so a job whose pace keeps changing gets only so many.
_FREE_SURVEYS, _STEPS_PER_SURVEY = 3, 2000


def straggler(timings: Mapping[int, Timings], hosts: Mapping[int, str]) -> str | None:
    """Who is slow in what, if anybody is."""
    usual_gap = statistics.median_low(own.gap for own in timings.values())
    usual_step = statistics.median_low(own.own for own in timings.values())
    # The fastest, since while one rank's loader is very slow, the others' steps include a wait.
    margin = _SLOWER * (usual_gap + min(own.own for own in timings.values()))
    margin = max(margin, _LEAST_SECONDS)
    # A slow loader keeps nobody waiting as long as its work is hidden behind the last step.
    loaders = {r: t.gap for r, t in timings.items() if t.starves and t.gap > usual_gap + margin}
    steps = {r: t.own for r, t in timings.items() if t.own > usual_step + margin}
    if not (slow := loaders or steps):
        return None
    ranks = sorted(slow, key=slow.__getitem__, reverse=True)
    who = f"{name_ranks(ranks)} on {', '.join(dict.fromkeys(hosts[r] for r in ranks[:8]))}"
    ours, usual = (
        f"{1e3 * x:,.1f} ms" for x in (slow[ranks[0]], usual_gap if loaders else usual_step)
    )
    if loaders:
        cause = f"its loader, or other Python between calls, takes {ours}, and theirs {usual}"
    else:
        cause = f"its step takes {ours}, and theirs {usual}"
    return f"{who} keeps the others waiting: {cause}"


class StragglerDetector:
    """Rank 0's part: it asks for surveys, and reads their results."""

    def __init__(self) -> None:
        self.request = 0, ""
        """The number of the latest survey that was asked for, and the step that it times."""
        self._pace, self._surveyed_steps, self._judged = Pace(), 0, 0

    def watch(self, survey: Survey, program: str, finished: int, now: float) -> None:
        if survey.steps != self._surveyed_steps:  # A survey itself slows the job.
            self._surveyed_steps = survey.steps
            self._pace.interrupt()
        if survey.number and self._pace.has_slowed(finished, now, survey.number):
            self.request = survey.number + 1, program

    def notice(self, statuses: Mapping[int, Status]) -> str | None:
        """Once for each survey, when all ranks have ended it."""
        timings = {rank: Timings(*s.timings) for rank, s in statuses.items() if s.timings}
        numbers = {own.number for own in timings.values()}
        if len(timings) < len(statuses) or len(numbers) > 1 or self._judged in numbers:
            return None
        self._judged = numbers.pop()
        return straggler(timings, {rank: status.host for rank, status in statuses.items()})


class Pace:
    """Watches how fast steps finish, in windows of several."""

    def __init__(self) -> None:
        self._start: tuple[int, float] | None = None
        self._periods = deque[float](maxlen=_WINDOWS)
        self._best = float("inf")

    def interrupt(self) -> None:
        """Drops the window that is open."""
        self._start = None

    def has_slowed(self, finished: int, now: float, surveys: int) -> bool:
        """Whether a survey is due. `surveys` is how many there have been."""
        steps, then = self._start = self._start or (finished, now)
        if finished - steps < _WINDOW_STEPS:
            return False
        self._periods.append((now - then) / (finished - steps))
        self._start = finished, now
        if len(self._periods) < _WINDOWS:
            return False
        # All windows must agree, since an evaluation or a checkpoint lengthens only one.
        self._best = min(self._best, max(self._periods))
        allowed = _FREE_SURVEYS + finished // _STEPS_PER_SURVEY
        if min(self._periods) < (1 + _SLOWER) * self._best or surveys >= allowed:
            return False
        self._best = max(self._periods)
        return True

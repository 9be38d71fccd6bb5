"""Naming a straggler: a rank that keeps the others waiting over many steps.

Rank 0 compares the timings of each survey (see `survey.py`). A short one runs near the start of a
job, and then ever more rarely. A long one follows when that has found a suspect, or when the job
has slowed down. This module does no I/O.
"""

import statistics
from collections import deque
from collections.abc import Mapping
from typing import NamedTuple

from dpjax._launch.faults import name_ranks_on_hosts
from dpjax._runtime.stalls import Status
from dpjax._runtime.stragglers.survey import Request, Survey, Timings

_SLOWER = 0.15  # By this share of a step, a rank or the job counts as slow.
_SUSPECT = 0.08  # The same, for the few samples of a short survey.
_ERRORS = 4.0  # It must also be this many standard errors: three of the difference of two ranks.
_LEAST_SECONDS = 1e-3  # Smaller differences are within the noise of the host's scheduler.
_WINDOW_STEPS, _RECENT_WINDOWS, _USUAL_WINDOWS = 12, 2, 30
_UNSTEADY = 1.5  # Windows that differ by this factor show no pace.
_LEAST_PAUSE, _MOST_PAUSE = 500, 20_000  # The steps between short surveys.
_STEPS_TO_GIVE_UP = 50  # On a step that no longer runs, as after a warm-up with other shapes.
# Surveys cost time, so a job whose pace keeps changing gets only so many.
_FREE_SURVEYS, _STEPS_PER_SURVEY = 8, 5_000


class Slow(NamedTuple):
    """The seconds of the ranks that are slow in something, and of a usual rank."""

    ranks: dict[int, float]
    usual: float
    cause: str

    @property
    def excess(self) -> float:
        return max(self.ranks.values(), default=self.usual) - self.usual

    def described(self, hosts: Mapping[int, str]) -> str:
        ranks = sorted(self.ranks, key=self.ranks.__getitem__, reverse=True)
        who = name_ranks_on_hosts(ranks, hosts.__getitem__)
        keeps = (
            f"{who} keep the others waiting: their"
            if ranks[1:]
            else f"{who} keeps the others waiting: its"
        )
        own, usual = 1e3 * self.ranks[ranks[0]], 1e3 * self.usual
        return f"{keeps} {self.cause} takes {own:,.1f} ms, against {usual:,.1f} ms elsewhere"


def slow_loaders(timings: Mapping[int, Timings]) -> Slow:
    usual = statistics.median_low(own.gap for own in timings.values())
    # The fastest step, since while one rank's loader is very slow, the others' include a wait.
    step = usual + min(own.own for own in timings.values())
    limit = usual + max(_SLOWER * step, _LEAST_SECONDS)
    # A slow loader keeps nobody waiting as long as its work is hidden behind the last step.
    ranks = {rank: own.gap for rank, own in timings.items() if own.starves and own.gap > limit}
    return Slow(ranks, usual, "loader, or other Python between steps,")


def slow_steps(timings: Mapping[int, Timings], is_long: bool) -> Slow:
    steps = _slower({r: (own.own, own.error) for r, own in timings.items()}, is_long, "step")
    probes = {rank: (own.probe, own.probe_error) for rank, own in timings.items() if own.probe}
    cause = "step runs on a slow device, where a fixed computation"
    return steps if steps.ranks or not probes else _slower(probes, is_long, cause)


def _slower(times: Mapping[int, tuple[float, float]], is_long: bool, cause: str) -> Slow:
    """From each rank's seconds and their standard error."""
    usual = statistics.median_low(seconds for seconds, _ in times.values())
    noise = _ERRORS * statistics.median(error for _, error in times.values())
    margin = max(_SLOWER * usual, noise) if is_long else _SUSPECT * usual
    limit = usual + max(margin, _LEAST_SECONDS)
    return Slow({r: seconds for r, (seconds, _) in times.items() if seconds > limit}, usual, cause)


class StragglerDetector:
    def __init__(self, survey: Survey) -> None:
        self.request = Request()
        """The latest, for the verdict."""
        self._survey, self._pace = survey, Pace()
        self._surveyed_steps = self._surveyed_at = self._judged = 0
        self._is_noisy = False
        """Whether a long survey has been a false alarm. From then on, two must agree."""
        self._suspects: set[int] = set()
        """Those of the last survey, if it was long."""

    def watch(self, program: str, finished: int, now: float) -> None:
        """Takes the latest step's name, and how many steps have finished."""
        if self._survey.steps != self._surveyed_steps:  # A survey itself slows the job.
            self._surveyed_steps, self._surveyed_at = self._survey.steps, finished
            self._pace.interrupt()
        if not (number := self._survey.latest.number):
            return
        is_allowed = number < _FREE_SURVEYS + finished // _STEPS_PER_SURVEY
        has_slowed = self._pace.has_slowed(finished, now) and is_allowed
        pause = min(max(3 * self._surveyed_at, _LEAST_PAUSE), _MOST_PAUSE)
        if self._survey.is_running and is_allowed:
            pause = _STEPS_TO_GIVE_UP
        if has_slowed or finished > self._surveyed_at + pause:
            self.request, self._surveyed_at = Request(number + 1, program, has_slowed), finished

    def notice(self, statuses: Mapping[int, Status]) -> str | None:
        """Who is slow, once all ranks have ended a survey."""
        latest = self._survey.latest
        timings = {rank: Timings(*s.timings) for rank, s in statuses.items() if s.timings}
        ended = sum(own.number == latest.number for own in timings.values())
        if ended < len(statuses) or self._judged == latest.number:
            return None
        self._judged, hosts = latest.number, {rank: s.host for rank, s in statuses.items()}
        loaders, steps = slow_loaders(timings), slow_steps(timings, latest.is_long)
        # A slow loader lengthens the other ranks' steps too, but by less than it is late.
        slow = loaders if loaders.excess > steps.excess else steps
        earlier, self._suspects = self._suspects, set(slow.ranks) if latest.is_long else set()
        if not slow.ranks:
            self._is_noisy |= latest.is_long
            return None
        is_confirmed = latest.is_long and (not self._is_noisy or earlier & self._suspects)
        if slow is steps and not is_confirmed:
            if not earlier:  # Or suspects that take turns would be surveyed for ever.
                self.request = Request(latest.number + 1, latest.program, True, follows_up=True)
            return None
        self._pace = Pace()  # The slower pace is explained, and now the usual one.
        return slow.described(hosts)


class Pace:
    """Watches how fast steps finish, in windows of several."""

    def __init__(self) -> None:
        self._start: tuple[int, float] | None = None
        self._recent = deque[float](maxlen=_RECENT_WINDOWS)
        self._usual: list[float] = []
        """The first windows since the pace last changed."""
        self._was_slow = False

    def interrupt(self) -> None:
        """Drops the window that is open."""
        self._start = None

    def has_slowed(self, finished: int, now: float) -> bool:
        """True twice for a lasting slowdown, since noise may hide its cause from one survey."""
        steps, then = self._start = self._start or (finished, now)
        if finished - steps < _WINDOW_STEPS:
            return False
        self._recent.append((now - then) / (finished - steps))
        self._start = finished, now
        if len(self._recent) < _RECENT_WINDOWS:
            return False
        pace, usual = min(self._recent), statistics.median(self._usual or self._recent)
        if max(self._recent) > _UNSTEADY * pace:  # An evaluation or a checkpoint came between.
            return False
        is_slow = pace > (1 + _SLOWER) * usual
        if (is_slow and self._was_slow) or (1 + _SLOWER) * max(self._recent) < usual:
            self._usual = []
        if is_slow:
            self._recent.clear()
        elif len(self._usual) < _USUAL_WINDOWS:
            self._usual.append(pace)
        self._was_slow = is_slow
        return is_slow

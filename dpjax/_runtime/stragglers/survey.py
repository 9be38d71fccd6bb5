"""A survey: each process times its own loader and its own step, with no collective.

Steps end in an all-reduce, so they last as long on a fast rank as on the slowest, and their times
alone name nobody. A *survey* therefore changes how the host starts some of the next 72 steps. The
compiled program stays as it is.

1. For the loader, the host waits for a step to finish, and times the *gap* until the next call.
   Two calls later it looks whether the devices have *starved*: whether they had nothing left to do.
2. For the step, the host starts it half a step *late*. The others then already wait at the
   all-reduce, so the time until it finishes is this rank's *own*. A quarter of the ranks are late
   at once, chosen by one base-4 digit of the rank after another, so that any two ranks part in some
   round. The least of a rank's times counts.

`detector.py` compares the results, and decides when to survey again.
"""

import contextlib
import dataclasses
import statistics
import time
from collections.abc import Callable
from typing import NamedTuple

import jax

from dpjax._runtime import activity

_FIRST_STEP = 16  # Of the first survey, which needs no request. Earlier steps are still warming up.
_GAPS, _GAP_CYCLE = 8, 3
_ROUNDS, _GROUPS, _SPACING = 6, 4, 2
_LOADER_STEPS = _GAPS * _GAP_CYCLE
STEPS = _LOADER_STEPS + _ROUNDS * _GROUPS * _SPACING


class Timings(NamedTuple):
    """Of one rank in one survey, in seconds."""

    number: int
    gap: float
    starves: bool
    own: float


@dataclasses.dataclass
class _Samples:
    number: int
    program: str
    steps: int = 0
    whole: list[float] = dataclasses.field(default_factory=list)
    """Times of steps that started on time, waiting included."""
    gaps: list[float] = dataclasses.field(default_factory=list)
    starved: list[bool] = dataclasses.field(default_factory=list)
    own: list[float] = dataclasses.field(default_factory=list)


class Survey:
    def __init__(self) -> None:
        self.number = 0
        """Of the latest survey."""
        self.steps = 0
        """How many steps all surveys have taken."""
        self._report: Callable[[Timings], None] | None = None
        self._samples: _Samples | None = None
        self._times: list[float] | None = None
        """Where the time of the step being started goes."""
        self._started = 0.0
        self._gap_start: float | None = None

    def enable(self, rank: int, size: int, report: Callable[[Timings], None]) -> None:
        digits = max(1, ((size - 1).bit_length() + 1) // 2)
        self._groups = [rank // _GROUPS**digit % _GROUPS for digit in range(digits)]
        self._report = report

    def request(self, number: int, program: str) -> None:
        if number > self.number:
            self.number, self._samples = number, _Samples(number, program)

    def before_step(self, program: str) -> None:
        if self._report and not self.number and activity.entered[program] >= _FIRST_STEP:
            self.request(1, program)
        if not (samples := self._samples):
            return
        self._times = None
        if self._gap_start is not None:
            samples.gaps.append(_busy_clock() - self._gap_start)
            self._gap_start = None
        if program != samples.program:
            return
        if samples.steps < _LOADER_STEPS:
            self._time_loader(samples)
        elif samples.steps < STEPS:
            self._time_step(samples)
        elif self._report:
            self._samples = None
            if samples.gaps and samples.own:  # Unless the steps raised.
                starves = statistics.mean(samples.starved) >= 0.75
                gap = statistics.median_low(samples.gaps)
                self._report(Timings(samples.number, gap, starves, min(samples.own)))
        samples.steps, self.steps = samples.steps + 1, self.steps + 1
        self._started = time.perf_counter()

    def after_step(self, result: jax.Array) -> None:
        if (times := self._times) is None:
            return
        _wait_for(result)
        times.append(time.perf_counter() - self._started)
        self._times = None
        if self._samples and times is self._samples.whole:
            self._gap_start = _busy_clock()

    def _time_loader(self, samples: _Samples) -> None:
        latest = activity.latest_result()
        if samples.steps % _GAP_CYCLE == 0:
            _wait_for(latest)
            self._times = samples.whole
        elif samples.steps % _GAP_CYCLE == 2:
            samples.starved.append(latest is None or not activity.is_pending(latest))

    def _time_step(self, samples: _Samples) -> None:
        # By the count that all ranks share, since they may hear of a survey at different steps.
        turn, between = divmod(activity.entered[samples.program], _SPACING)
        round_number, group = divmod(turn, _GROUPS)
        if not between and group == self._groups[round_number % len(self._groups)]:
            _wait_for(activity.latest_result())
            time.sleep(statistics.median(samples.whole or [0]) / 2)
            self._times = samples.own


def _busy_clock() -> float:
    """A clock that stops in host collectives, where a fast rank waits for a slow one's loader."""
    return time.perf_counter() - activity.exchange_seconds


def _wait_for(result: jax.Array | None) -> None:
    # A step's error is raised where the script reads its results, as it is outside a survey.
    with contextlib.suppress(RuntimeError, ValueError):
        if result is not None and not result.is_deleted():
            result.block_until_ready()


survey = Survey()

"""A survey: each process times its own loader and its own step, with no collective.

Steps end in an all-reduce, so they last as long on a fast rank as on the slowest, and their times
alone name nobody. A *survey* therefore changes how the host starts a few dozen steps. The compiled
program stays as it is.

1. For the loader, the host waits for a step to finish, and times the *gap* until the next call.
   Two calls later it looks whether the devices have *starved*: whether they had nothing left to do.
2. For the step, the host starts it half a step *late*. The others then already wait at the
   all-reduce, so the time until it finishes is this rank's *own*, or that of a slower rank that is
   late too. In each *round*, the ranks take turns by one base-4 digit of their number. Any two
   differ in some digit, so the digit that gives the least time is the one that counts.
3. While it is late, the host times its devices with the *probe* (see `probe.py`).

A rank is judged by its faster samples, since any rank is slow for a second now and then. A *short*
survey leaves out most rounds, and only shows whether a long one is worth its cost.
`detector.py` compares the results, and asks for surveys.
"""

import contextlib
import statistics
import time
from collections import defaultdict
from collections.abc import Callable
from typing import NamedTuple

import jax

from dpjax._runtime import activity
from dpjax._runtime.stragglers.probe import probe_seconds

_FIRST_STEP = 16  # Of the first survey, which needs no request. Earlier steps are still warming up.
_LOADER_STEPS, _LOADER_CYCLE = 24, 3
_BASE, _SHORT_ROUNDS, _LONG_STEPS = 4, 6, 72
_STEPS_PER_SHORT_ROUND = 8
_QUANTILE = 1 / 6


class Request(NamedTuple):
    number: int = 0
    program: str = ""
    """The name of the step to time."""
    is_long: bool = False
    follows_up: bool = False
    """Whether the last survey has just timed the loader."""


class Timings(NamedTuple):
    """Of one rank in one survey. Times are in seconds."""

    number: int
    gap: float
    starves: bool
    own: float
    error: float
    """The standard error of `own`."""
    probe: float = 0.0
    probe_error: float = 0.0


class _Samples:
    def __init__(self, request: Request) -> None:
        self.request, self.steps = request, 0
        self.whole: list[float] = []
        """Times of steps that started on time, waiting included."""
        self.gaps: list[float] = []
        self.starved: list[bool] = []
        self.own: dict[int, list[float]] = defaultdict(list)
        """By the digit that chose the late ranks."""
        self.probes: list[float] = []

    def timings(self) -> Timings | None:
        """None if the steps raised."""
        own = min(map(_low_quantile, filter(None, self.own.values())), default=None)
        if not (own and self.gaps):
            return None
        gap, starves = statistics.median_low(self.gaps), statistics.mean(self.starved) >= 0.75
        return Timings(self.request.number, gap, starves, *own, *_low_quantile(self.probes))


def _low_quantile(times: list[float]) -> tuple[float, float]:
    """With its standard error, which the samples on either side give for any distribution."""
    times, place = sorted(times), int(len(times) * _QUANTILE)
    reach = max(1, round((len(times) * _QUANTILE * (1 - _QUANTILE)) ** 0.5))
    around = times[max(0, place - reach) : place + reach + 1]
    return times[place], (around[-1] - around[0]) / 2


class Survey:
    def __init__(self) -> None:
        self.latest = Request()
        self.steps = 0
        """How many steps all surveys have taken."""
        self._report: Callable[[Timings], None] | None = None
        self._samples: _Samples | None = None
        self._finished: _Samples | None = None
        self._times: list[float] | None = None
        """Where the time of the step being started goes."""
        self._started = 0.0
        self._gap_start: float | None = None

    @property
    def is_running(self) -> bool:
        return self._samples is not None

    def enable(self, rank: int, size: int, report: Callable[[Timings], None]) -> None:
        places = ((size - 1).bit_length() + 1) // 2
        self._digits = [rank // _BASE**place % _BASE for place in range(places)]
        self._turns, self._report = min(size, _BASE), report

    def request(self, request: Request) -> None:
        if self._report and request.number > self.latest.number:
            self.latest, self._samples = request, _Samples(request)
            if request.follows_up and (last := self._finished):
                new = self._samples
                new.steps, new.whole, new.gaps = _LOADER_STEPS, last.whole, last.gaps
                new.starved = last.starved

    def before_step(self, program: str) -> None:
        if self._report and not self.latest.number and activity.entered[program] >= _FIRST_STEP:
            self.request(Request(1, program))
        if not (samples := self._samples):
            return
        self._times = None
        if self._gap_start is not None:
            samples.gaps.append(_busy_clock() - self._gap_start)
            self._gap_start = None
        if program != samples.request.program:
            return
        if samples.steps < _LOADER_STEPS:
            self._time_loader(samples)
        elif samples.steps < _LOADER_STEPS + self._turns * self._rounds(samples.request):
            self._time_step(samples)
        else:
            self._samples, self._finished = None, samples
            if self._report and (timings := samples.timings()):
                self._report(timings)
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

    def _rounds(self, request: Request) -> int:
        if request.is_long:
            return max(_LONG_STEPS // self._turns, 3 * len(self._digits))
        return max(_SHORT_ROUNDS, len(self._digits)) * self._stride(request)

    def _stride(self, request: Request) -> int:
        """One round in so many is timed."""
        return 1 if request.is_long else _STEPS_PER_SHORT_ROUND // self._turns

    def _time_loader(self, samples: _Samples) -> None:
        if samples.steps % _LOADER_CYCLE == 0:
            _wait_for(activity.latest_result())
            self._times = samples.whole
        elif samples.steps % _LOADER_CYCLE == 2:
            samples.starved.append(not activity.has_pending_step())

    def _time_step(self, samples: _Samples) -> None:
        # By the count that all ranks share, since they may hear of a survey at different steps.
        round_number, turn = divmod(activity.entered[samples.request.program], self._turns)
        round_number, left_out = divmod(round_number, self._stride(samples.request))
        place = round_number % len(self._digits)
        if not left_out and turn == self._digits[place]:
            _wait_for(activity.latest_result())
            samples.probes.append(probe_seconds())
            time.sleep(max(0, statistics.median(samples.whole or [0]) / 2 - samples.probes[-1]))
            self._times = samples.own[place]


def _busy_clock() -> float:
    """A clock that stops in host collectives, where a fast rank waits for a slow one's loader."""
    return time.perf_counter() - activity.exchange_seconds


def _wait_for(result: jax.Array | None) -> None:
    # A step's error is raised where the script reads its results, as it is outside a survey.
    with contextlib.suppress(RuntimeError, ValueError):
        if result is not None and not result.is_deleted():
            result.block_until_ready()


survey = Survey()

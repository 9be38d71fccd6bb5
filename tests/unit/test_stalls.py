"""The watchdog's decisions, from heartbeats that are made up."""

import functools
import random
from collections import Counter
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from dpjax._runtime import activity
from dpjax._runtime.stalls import Doing, StallDetector, Status
from dpjax._runtime.stragglers import survey
from dpjax._runtime.stragglers.detector import Pace, StragglerDetector, slow_loaders, slow_steps
from dpjax._runtime.stragglers.survey import Timings

AHEAD, BEHIND = {"entered": {"step #a": 9}}, {"entered": {"step #a": 8}}
WAITING, COMPILING = {"doing": Doing.WAITING}, {"doing": Doing.COMPILING}


def verdict(*ranks, heartbeats=9, progressing=()):
    detector = StallDetector(timeout=5)
    for beat in range(heartbeats):
        statuses = {
            rank: Status("h", beat, progress=beat * (rank in progressing), **own)
            for rank, own in enumerate(ranks)
        }
        if fault := detector(statuses, 1):
            return fault.text
    return None


def test_a_rank_that_does_not_enter_a_call():
    assert verdict(AHEAD, AHEAD) is None
    assert verdict(AHEAD, BEHIND, heartbeats=5) is None
    assert verdict(AHEAD, BEHIND | COMPILING) is None
    assert "rank 2 on h did not enter" in verdict(AHEAD | WAITING, BEHIND | COMPILING, BEHIND)
    assert verdict(AHEAD | WAITING, BEHIND | {"doing": Doing.DEBUGGING}, heartbeats=99) is None


def test_calls_in_different_orders():
    exchanging = WAITING | {"last_exchange": [3, 8]}
    assert verdict(AHEAD | exchanging, BEHIND | exchanging, heartbeats=5) is None
    assert "shard_batches" in verdict(AHEAD | {"last_exchange": [3, 9]}, BEHIND | exchanging)
    other = {"entered": {"step #a": 8, "step #b": 1}}
    assert "different orders" in verdict(AHEAD, other, heartbeats=1)


def test_a_collective_that_all_have_entered():
    assert "ranks 0, 1 on h entered a step" in verdict(AHEAD | WAITING, AHEAD | WAITING)
    assert verdict(AHEAD | WAITING, AHEAD | WAITING, progressing=[1], heartbeats=99) is None


def test_compiling_and_storing_alone():
    assert verdict(AHEAD | COMPILING, AHEAD | COMPILING, heartbeats=99) is None
    alone = AHEAD | WAITING, AHEAD | COMPILING
    assert "rank 1 on h has compiled alone" in verdict(*alone, heartbeats=15)
    assert verdict(*alone, progressing=[1], heartbeats=99) is None
    alone = AHEAD | WAITING, BEHIND | {"doing": Doing.STORING}
    assert verdict(*alone, heartbeats=1700) is None
    assert "rank 1 on h has been reading or writing" in verdict(*alone, heartbeats=1900)


def test_a_failed_step_counts_only_while_others_wait_in_it_or_the_next():
    failed = AHEAD | {"failure": (8, "trace\nKeyError: 1")}
    assert "rank 1 on h failed first, with KeyError" in verdict(AHEAD | {"waits_for": 8}, failed)
    assert "rank 1 on h failed first" in verdict(AHEAD | {"waits_for": 9}, failed)
    assert verdict(AHEAD | {"waits_for": 10}, failed) is None
    caught = failed | {"waits_for": 9}
    assert verdict(caught, caught, heartbeats=6) is None
    assert "rank 0 on h failed first" in verdict(caught, caught)


@given(st.integers(2, 1024), st.data())
def test_the_straggler_is_the_rank_that_is_30_percent_slower(size, data):
    rng, slow = random.Random(size), data.draw(st.integers(0, size - 1))
    hosts = {rank: f"h{rank // 8}" for rank in range(size)}
    even = {r: Timings(1, rng.uniform(0, 0.005), True, rng.uniform(0.1, 0.105), 0) for r in hosts}

    def changed(**change):
        return even | {slow: even[slow]._replace(**change)}

    assert not slow_steps(even, is_long=False).ranks and not slow_loaders(even).ranks
    text = slow_steps(changed(own=0.13), is_long=True).described(hosts)
    assert text.startswith(
        f"rank {slow} on h{slow // 8} keeps the others waiting: its step takes 130"
    )
    probed = {r: own._replace(probe=0.013 if r == slow else 0.01) for r, own in even.items()}
    assert slow_steps(probed, is_long=True).ranks == {slow: 0.013}
    noisy = {rank: own._replace(error=0.01) for rank, own in changed(own=0.13).items()}
    assert not slow_steps(noisy, is_long=True).ranks
    assert slow_loaders(changed(gap=0.035)).ranks == {slow: 0.035}
    assert not slow_loaders(changed(gap=0.035, starves=False)).ranks  # It is hidden behind steps.


@pytest.mark.parametrize(("size", "slow"), [(2, [1]), (7, [4]), (64, range(40, 48)), (1024, [613])])
def test_surveys_part_the_slow_ranks_from_all_others(monkeypatch, size, slow):
    """A simulated job. A late step lasts as long as that of the slowest late rank."""
    monkeypatch.setattr(activity, "entered", Counter())
    monkeypatch.setattr(activity, "latest_result", lambda: None)
    monkeypatch.setattr(survey, "time", clock := SimpleNamespace(perf_counter=lambda: clock.now))
    monkeypatch.setattr(survey, "probe_seconds", lambda: 0.01)
    timings, surveys = {}, [survey.Survey() for _ in range(size)]
    for rank, own in enumerate(surveys):
        own.enable(rank, size, functools.partial(timings.__setitem__, rank))
        own.request(survey.Request(1, "a", is_long=True))
    for _ in range(110):
        clock.now, late = 0, set()
        for rank, own in enumerate(surveys):
            clock.sleep = lambda _, rank=rank, late=late: late.add(rank)
            own.before_step("a")
        activity.entered["a"] += 1
        clock.now = 1.3 if not late or late & set(slow) else 1.0
        for own in surveys:
            own.after_step(None)
    assert len(timings) == size and slow_steps(timings, is_long=True).ranks.keys() == set(slow)


def test_a_rank_that_is_slow_for_a_moment_is_judged_by_its_other_steps():
    seconds, error = survey._low_quantile([1.4] * 24 + [1 + i / 1000 for i in range(12)])
    assert seconds == pytest.approx(1.006) and error == pytest.approx(0.002)


def surveys(periods):
    """The steps at which surveys are asked for, with a heartbeat each second."""
    pace, asked, now, next_beat = Pace(), [], 0.0, 0
    for number, period in enumerate(periods):
        now += period
        while next_beat < now:
            asked += [number] * pace.has_slowed(number, next_beat)
            next_beat += 1
    return asked


@pytest.mark.parametrize("period", [0.05, 0.4, 7.0])
def test_a_survey_follows_a_lasting_slowdown_and_not_a_pause(period):
    assert surveys(([period] * 199 + [100 * period]) * 20) == []
    first, again, second, _ = surveys(([period] * 300 + [1.3 * period] * 300) * 2)
    assert 300 < first < 350 and first < again < 400 and 900 < second < 950


def test_a_job_whose_pace_keeps_changing_gets_few_surveys():
    surveyed = SimpleNamespace(steps=0, latest=survey.Request(1, "a"), is_running=False)
    detector, now, long_ones = StragglerDetector(surveyed), 0.0, []
    for finished, period in enumerate(([0.4] * 200 + [0.8] * 200) * 25):
        now += period
        detector.watch("a", finished, now)
        if detector.request.number > surveyed.latest.number:
            surveyed.latest = detector.request
            long_ones.append(detector.request.is_long)
    # With the first, which is short, eight are free. One more comes after 5,000 steps.
    assert sum(long_ones) == 7 + 1

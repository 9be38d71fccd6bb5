"""The watchdog's decisions, from heartbeats that are made up."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from dpjax._runtime.slow_loaders import SlowLoaderDetector
from dpjax._runtime.stalls import Doing, StallDetector, Status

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


def notices(idle_shares, heartbeats, seed=0):
    """By heartbeat. Ten steps are looked at between two, each idle by its rank's share."""
    rng, detector, idle, found = np.random.default_rng(seed), SlowLoaderDetector(), 0, {}
    for beat in range(1, heartbeats):
        idle = idle + rng.binomial(10, idle_shares(beat))
        statuses = {r: Status("h", beat, {}, idleness=(10 * beat, x)) for r, x in enumerate(idle)}
        if text := detector(statuses):
            found[beat] = text
    return found


@given(st.integers(2, 64), st.integers(0, 63), st.integers(0, 500))
def test_a_loader_that_turns_slow_is_named_once(size, rank, start):
    is_slow = np.arange(size) == rank % size
    ((beat, text),) = notices(lambda beat: 0.05 + 0.3 * is_slow * (beat > start), 650).items()
    assert beat > start and text.startswith(f"rank {rank % size} on h keeps the others waiting")


@pytest.mark.parametrize("share", [0.5, 0.02, 0.9, 0, 1])
def test_ranks_that_idle_alike_are_never_named(share):
    assert notices(lambda _: [share] * 8, 5000) == {}

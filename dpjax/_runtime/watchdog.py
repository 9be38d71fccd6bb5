"""Liveness. Each process posts its status in the coordinator's store, and rank 0 answers all."""

import atexit
import contextlib
import dataclasses
import json
import re
import socket
import sys
import threading
import time
import traceback
from typing import Any

import jax

from dpjax._launch import faults
from dpjax._launch.faults import STALLED, Fault, name_ranks
from dpjax._launch.job import Job
from dpjax._launch.waiting import patience, spawn
from dpjax._runtime import activity
from dpjax._runtime.compat import distributed_client
from dpjax._runtime.preemption import preemption
from dpjax._runtime.stalls import StallDetector, Status, silence

_STATUSES, _NEWS = "dpjax/status/", "dpjax/news"
_FOLLOW_ON = re.compile(r"Gloo .*failed|NCCL operation .*failed")
# Long enough for rank 0 to notice whose silence broke a connection, and to say so.
_VERDICT_SECONDS = 8


class Watchdog:
    """Ends this process, with the cause, when its job can no longer finish."""

    def __init__(self, job: Job) -> None:
        self._job = job
        self._interval = min(job.timeout / 5, 1.0 if job.size <= 64 else 2.0)
        self._own = Status(socket.gethostname(), 0, {})
        self._flags: dict[str, Any] = {}
        self._news: dict[str, Any] = {}
        self._beats: threading.Thread | None = None
        self._wake, self._over = threading.Event(), threading.Event()
        self._judge = StallDetector(job.timeout)
        faults.note(job, "joining").touch()
        spawn(self._await_news)

    def start(self) -> None:
        """Begins to report, once the job has been joined."""
        activity.notice_compilation()
        self._post()
        distributed_client().wait_at_barrier(
            "dpjax/watching", int(1e3 * patience(self._job.timeout)) * 2
        )
        self._beats = spawn(self._beat)
        previous = sys.excepthook
        sys.excepthook = lambda *error: self._on_exception(previous, *error)
        atexit.register(self._on_exit)  # Runs before JAX's own, which gives up after five minutes.

    def _await_news(self) -> None:
        """The one check that needs no answer from the coordinator."""
        heard, quiet = None, 0.0
        while not self._over.wait(self._interval):
            # Counted in ticks, so that a job that was suspended as a whole goes on.
            quiet = quiet + self._interval if self._news.get("beat") == heard else 0.0
            heard = self._news.get("beat")
            if heard is None:
                self._check_joining(quiet)
            elif quiet > self._job.timeout and self._job.rank:
                self.end(silence(f"rank 0 on {self._news['host']}", [0], self._job.timeout))

    def _check_joining(self, waited: float) -> None:
        job, limit = self._job, patience(self._job.timeout)

        def ranks_with(kind: str) -> set[int]:
            ranks = range(job.size if job.notes else 0)
            return {rank for rank in ranks if faults.note(job, kind, rank).exists()}

        absent = sorted(ranks_with("stack") - ranks_with("joining"))
        if ended := sorted(ranks_with("ended") & set(absent)):
            self.end(
                Fault(
                    STALLED,
                    f"{name_ranks(ended)} on {self._own.host} ended without calling dpjax.init()",
                )
            )
        # The host that can name the absent ones speaks first.
        if waited > limit + (0 if absent else 3):
            who = f"{name_ranks(absent)} on {self._own.host}" if absent else "some process"
            text = (
                f"{who} did not join the job at {job.coordinator} within {limit:g} s. Every "
                "process must call dpjax.init() and be able to reach that address."
            )
            self.end(Fault(STALLED, text, absent))

    def _beat(self) -> None:
        pause, last, still = self._interval, time.monotonic(), 0.0
        while not self._over.is_set() and jax.distributed.is_initialized():
            now = time.monotonic()
            elapsed, last = min(now - last, 2 * self._interval), now
            still = still + elapsed if activity.entered == self._own.entered else 0.0
            with contextlib.suppress(RuntimeError, AttributeError):  # The coordinator may be gone.
                self._post(stack=_main_stack() if still > self._job.timeout / 2 else "")
                self._hear(self._decide(elapsed) if self._job.rank == 0 else self._listen())
            # Beats quicken for a moment when this process waits for an answer.
            pause = 0.005 if self._wake.wait(pause) else min(1.3 * pause, self._interval)
            self._wake.clear()
        self._over.set()

    def _post(self, **changes: Any) -> None:
        self._own = dataclasses.replace(
            self._own,
            beat=self._own.beat + 1,
            entered=dict(activity.entered),
            last_exchange=list(activity.last_exchange),
            busy=activity.is_busy(),
            sigterm=preemption.requested,
            held_at=preemption.held_at,
            **self._flags | changes,
        )
        text = json.dumps(vars(self._own))
        distributed_client().key_value_set(f"{_STATUSES}{self._job.rank}", text, True)

    def _decide(self, elapsed: float) -> dict[str, Any]:
        entries = distributed_client().key_value_dir_get(_STATUSES)
        found = {int(key.rpartition("/")[2]): Status(**json.loads(text)) for key, text in entries}
        statuses = dict(sorted(found.items()))
        held = [s.held_at for s in statuses.values() if s.held_at is not None]
        news = {
            "beat": self._own.beat,
            "host": self._own.host,
            "fault": self._judge(statuses, elapsed),
            "hold": any(s.sigterm for s in statuses.values()),
            "stop_at": max(held) + 1 if len(held) == len(statuses) else None,
            "finished": all(s.done for s in statuses.values()),
        }
        distributed_client().key_value_set(_NEWS, json.dumps(news), True)
        return news

    def _listen(self) -> dict[str, Any]:
        return json.loads(distributed_client().key_value_try_get(_NEWS))

    def _hear(self, news: dict[str, Any]) -> None:
        self._news = news
        if news["fault"]:
            self.end(Fault(*news["fault"]))
        if news["hold"] and preemption.held_at is None:
            preemption.hold()
            self._wake.set()
        if news["stop_at"]:
            preemption.stop_at(news["stop_at"])
        if news["finished"]:
            self._over.set()

    def end(self, fault: Fault) -> None:
        faults.report(self._job, fault)
        if self._job.rank == 0 and not self._job.notes:
            time.sleep(2.5 * self._interval)  # The others abort, without the cause, once we go.
        faults.die(fault.status)

    def _announce(self, **flags: Any) -> None:
        self._flags = self._flags | flags
        self._wake.set()

    def _on_exception(self, show: Any, kind: Any, error: BaseException, frames: Any) -> None:
        if _FOLLOW_ON.search(str(error)):  # A peer has failed, and is about to be named.
            self._announce(lost_peer=True)
            time.sleep(_VERDICT_SECONDS)
        show(kind, error, frames)
        if not self._job.notes:
            fault = faults.raised(self._job.rank, error)
            self._announce(fault=fault)
            time.sleep(5 * self._interval)  # The verdict comes back, and ends all processes alike.
            self.end(fault)

    def _on_exit(self) -> None:
        self._announce(done=True)
        assert self._beats
        self._beats.join()


def _main_stack() -> str:
    frame = sys._current_frames().get(threading.main_thread().ident or 0)
    return "".join(traceback.format_stack(frame, limit=12)) if frame else ""

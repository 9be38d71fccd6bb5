"""The watchdog: ends every process, with the cause, when the job can no longer finish.

When one process dies, hangs or skips a collective, the others block inside XLA, where Python cannot
interrupt them. So each process has a thread that posts a *heartbeat*, its `Status`, about once a
second in the key-value store of JAX's coordinator. Rank 0 reads them all, runs the stall detector
(`stalls.py`), and posts one *verdict* that all act on: fail with a fault, stop for a preemption
(`preemption.py`), or exit because every rank has finished. It also names a rank whose loader keeps
the others waiting (`slow_loaders.py`).

The store lives in rank 0, and calls to it may block if that freezes. A second thread, which never
calls the store, therefore notices when verdicts stop coming, or when the job never forms.
"""

import atexit
import contextlib
import dataclasses
import json
import math
import socket
import sys
import threading
import time
from collections.abc import Iterator
from typing import Any

import jax

from dpjax._launch import faults
from dpjax._launch.faults import STALLED, Fault, name_ranks, spawn
from dpjax._launch.job import Job, startup_timeout
from dpjax._runtime import activity, stacks
from dpjax._runtime.compat import distributed_client
from dpjax._runtime.preemption import preemption
from dpjax._runtime.rendezvous import await_posts, post, read_posts
from dpjax._runtime.slow_loaders import SlowLoaderDetector
from dpjax._runtime.stalls import StallDetector, Status, silence

_HEARTBEATS, _VERDICT = "dpjax/heartbeats", "dpjax/verdict"
# Long enough for rank 0 to find which peer was lost, and for its verdict to arrive.
_VERDICT_SECONDS = 8
_LOOK_SECONDS = 0.1  # Between looks at whether the devices are idle.


class Watchdog:
    def __init__(self, job: Job) -> None:
        self._job = job
        self._interval = min(job.timeout / 5, 1.0 if job.size <= 64 else 2.0)
        self._status = Status(socket.gethostname(), 0, {})
        self._flags: dict[str, Any] = {}
        self._verdict: dict[str, Any] = {}
        self._heartbeat_thread: threading.Thread | None = None
        self._wake, self._over = threading.Event(), threading.Event()
        self._find_slow_loaders = SlowLoaderDetector()
        self._notice: str | None = None
        job.note("joining").touch()
        spawn(self._watch_rank_0)

    def start(self) -> None:
        """Starts the heartbeats, once the job has been joined."""
        self._detect_stall = StallDetector(self._job.timeout, jax.default_backend() == "gpu")
        self._observer = activity.Observer(search_seconds=self._job.timeout / 4)
        self._post()
        await_posts(_HEARTBEATS, self._job)  # Every verdict is then about all ranks.
        self._heartbeat_thread = spawn(self._send_heartbeats)
        previous = sys.excepthook
        sys.excepthook = lambda *error: self._on_exception(previous, *error)
        # This runs before JAX's exit barrier, which would give a slower rank only five minutes.
        atexit.register(self._on_exit)

    def _watch_rank_0(self) -> None:
        """Ends this process if no first verdict comes, or if rank 0 stops posting them."""
        heard, quiet = None, 0.0
        while not self._over.wait(self._interval):
            # Ticks are counted, not the clock, so that suspending the whole job is no stall.
            quiet = quiet + self._interval if self._verdict.get("heartbeat") == heard else 0.0
            heard = self._verdict.get("heartbeat")
            if heard is None:
                self._check_joining(quiet)
            elif quiet > self._job.timeout and self._job.rank:
                self.end(silence(f"rank 0 on {self._verdict['host']}", [0], self._job.timeout))

    def _check_joining(self, waited: float) -> None:
        job, limit = self._job, startup_timeout(self._job.timeout)

        def ranks_with(kind: str) -> set[int]:
            ranks = range(job.size if job.notes else 0)
            return {rank for rank in ranks if job.note(kind, rank).exists()}

        # Workers on this host that have started, but have not called `dpjax.init()`.
        absent = sorted(ranks_with("stack") - ranks_with("joining"))
        if ended := sorted(ranks_with("ended") & set(absent)):
            who = f"{name_ranks(ended)} on {self._status.host}"
            self.end(Fault(STALLED, f"{who} ended without calling dpjax.init()"))
        # Only a host's own ranks see its notes. The others wait longer, so that an error which
        # names the absent ranks comes first: that one, or the gate's.
        if waited > limit + (0 if absent else 5):
            who = f"{name_ranks(absent)} on {self._status.host}" if absent else "some process"
            text = (
                f"{who} did not join the job at {job.coordinator} within {limit:g} s. Every "
                "process must call dpjax.init() and be able to reach that address."
            )
            self.end(Fault(STALLED, text, absent))

    def _send_heartbeats(self) -> None:
        pause, last, still = self._interval, time.monotonic(), 0.0
        while not self._over.is_set() and jax.distributed.is_initialized():
            now = time.monotonic()
            elapsed, last = min(now - last, 2 * self._interval), now
            before = self._status.place()
            with contextlib.suppress(RuntimeError, AttributeError):  # The coordinator may be gone.
                self._post(with_stack=still > self._job.timeout / 2)
                self._obey(self._decide(elapsed) if self._job.rank == 0 else _read_verdict())
            still = still + elapsed if self._status.place() == before else 0.0
            # A wake-up means that an answer is awaited: poll quickly at first, then back off.
            pause = 0.005 if self._pause(pause) else min(1.3 * pause, self._interval)
            self._wake.clear()
        self._over.set()

    def _pause(self, seconds: float) -> bool:
        """Waits until the next heartbeat is due, and returns True if it was woken early."""
        looks = math.ceil(seconds / _LOOK_SECONDS)
        for _ in range(looks):
            if self._wake.wait(seconds / looks):
                return True
            self._observer.look()
        return False

    def _post(self, with_stack: bool = False) -> None:
        callback = stacks.callback_stack() if with_stack else ""
        self._status = dataclasses.replace(
            self._status,
            heartbeat=self._status.heartbeat + 1,
            sigterm=preemption.requested,
            held_at=preemption.held_at,
            stack=callback or (stacks.main_stack() if with_stack else ""),
            in_callback=bool(callback),
            **self._flags,
            **self._observer.fields(),
        )
        post(_HEARTBEATS, self._job.rank, vars(self._status))

    def _decide(self, elapsed: float) -> dict[str, Any]:
        """On rank 0, makes and posts the verdict."""
        statuses = {rank: Status(**fields) for rank, fields in read_posts(_HEARTBEATS).items()}
        held = [s.held_at for s in statuses.values() if s.held_at is not None]
        verdict = {
            "heartbeat": self._status.heartbeat,
            "host": self._status.host,
            "fault": self._detect_stall(statuses, elapsed),
            "hold": any(s.sigterm for s in statuses.values()),
            "stop_at": max(held) + 1 if len(held) == len(statuses) else None,
            "finished": all(s.done for s in statuses.values()),
        }
        notice = self._find_slow_loaders(statuses) or self._detect_stall.notice()
        if notice and notice != self._notice and not verdict["fault"]:
            faults.say(notice)
        self._notice = notice
        distributed_client().key_value_set(_VERDICT, json.dumps(verdict), True)
        return verdict

    def _obey(self, verdict: dict[str, Any]) -> None:
        self._verdict = verdict
        if verdict["fault"]:
            self.end(Fault(*verdict["fault"]))
        if verdict["hold"] and preemption.held_at is None:
            preemption.hold()
            self._wake.set()
        if verdict["stop_at"]:
            preemption.stop_at(verdict["stop_at"])
        if verdict["finished"]:
            self._over.set()

    def end(self, fault: Fault) -> None:
        faults.report(self._job, fault)
        if self._job.rank == 0 and not self._job.notes:
            # When the coordinator goes, JAX aborts the others. Let them read the cause first.
            time.sleep(2.5 * self._interval)
        faults.die(fault.status)

    @contextlib.contextmanager
    def ending_on_error(self) -> Iterator[None]:
        """Ends the process on an error while the job forms.

        Raising it would block in JAX's exit barrier.
        """
        try:
            yield
        except TimeoutError as error:
            self.end(Fault(STALLED, str(error)))
        except (ValueError, RuntimeError) as error:
            self.end(Fault(1, str(error)))

    def _announce(self, **flags: Any) -> None:
        """Sets fields of `Status` from the main thread, and sends a heartbeat at once."""
        self._flags = self._flags | flags
        self._wake.set()

    def _on_exception(self, show: Any, kind: Any, error: BaseException, frames: Any) -> None:
        if faults.is_peer_lost(error):  # Wait for the verdict that names the real cause.
            self._announce(lost_peer=True)
            time.sleep(_VERDICT_SECONDS)
        show(kind, error, frames)
        if not self._job.notes:  # Without `dpjax run`, nobody else would end the other ranks.
            fault = faults.raised(faults.on_this_host(self._job.rank), faults.described(error))
            self._announce(fault=fault)
            time.sleep(5 * self._interval)  # Normally the verdict ends this process sooner.
            self.end(fault)

    def _on_exit(self) -> None:
        self._announce(done=True)
        assert self._heartbeat_thread
        self._heartbeat_thread.join()


def _read_verdict() -> dict[str, Any]:
    return json.loads(distributed_client().key_value_try_get(_VERDICT))

"""Stopping at a step that all processes agree on, without a collective in every step.

A scheduler's SIGTERM reaches the processes at different steps, or reaches only one, but a
checkpoint needs all of them at the same step. So each process counts its *points*, the places where
it could stop: the start of a step and the end of a save. The heartbeats carry the agreement:

1. A process that gets SIGTERM sets `requested`.
2. Rank 0 tells all to *hold*. Each reports its count, `held_at`, and blocks at its next point.
3. Rank 0 names the first point that none has passed. All run on to it, and call `on_stop` there.
"""

import atexit
import os
import signal
import threading
from collections.abc import Callable
from typing import Any

import jax

from dpjax._launch.faults import die
from dpjax._launch.job import own_note


class Preemption:
    def __init__(self) -> None:
        self.requested = False
        self.is_only_to_grow = False
        """Whether only an elastic job's launcher has asked. A script may then run to its end."""
        self.held_at: int | None = None
        self.on_stop: Callable[[Any, Any], None] | None = None
        """The function to call with the arguments of the agreed point, and of each after it."""
        self.points = 0
        self._stop_at: int | None = None
        self._changed = threading.Condition()  # Reentrant, as the signal handler needs.
        self._previous_handlers: list[Any] = []

    def catch(self, on_stop: Callable[[Any, Any], None]) -> None:
        """Turns SIGTERM into a request to stop, until `release`."""
        owner, alone = os.getpid(), jax.process_count() == 1

        def handle(*_: Any) -> None:
            if os.getpid() != owner:  # A loader's forked worker has inherited this handler.
                die(128 + signal.SIGTERM)
            note = own_note("growing")
            is_to_grow = note.exists() and bool(note.read_text())
            self.is_only_to_grow = is_to_grow and (self.is_only_to_grow or not self.requested)
            self.requested = True
            if is_to_grow:
                note.write_text("")
            if alone:  # There is no watchdog, and nobody to agree with.
                self.stop_at(self.points + 1)

        self.on_stop = on_stop
        if threading.current_thread() is threading.main_thread():
            self._previous_handlers.append(signal.signal(signal.SIGTERM, handle))
            own_note("catching").write_text("yes")

    def release(self) -> None:
        self.on_stop = None
        if self._previous_handlers:
            own_note("catching").write_text("")
            signal.signal(signal.SIGTERM, self._previous_handlers.pop() or signal.SIG_DFL)
            if self.requested or self._stop_at is not None:
                # A scheduler may answer the first task's exit with SIGTERM to the others, whose
                # status would then hide the 75 that asks for a requeue. No task exits before all
                # have run this, since the watchdog's own exit handler comes later and waits.
                atexit.register(signal.signal, signal.SIGTERM, signal.SIG_IGN)

    def point(self, state: Any, upcoming: Any = None) -> None:
        """Marks a place where the job could stop, and `state` be saved.

        `upcoming` is the batch that a step is about to use, or None at the end of a save.
        """
        with self._changed:
            while self.held_at is not None and self._stop_at is None:
                self._changed.wait()
            self.points += 1
        if self.on_stop and self._stop_at is not None and self.points >= self._stop_at:
            self.on_stop(state, upcoming)

    def overdue(self) -> int:
        """The number of points since the agreed one."""
        return self.points - (self._stop_at or self.points)

    def hold(self) -> None:
        with self._changed:
            if self.held_at is None:
                self.held_at = self.points

    def stop_at(self, point: int) -> None:
        with self._changed:
            self._stop_at = point
            self._changed.notify_all()


preemption = Preemption()

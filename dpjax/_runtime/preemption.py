"""Stopping at a step that all processes agree on, without a collective in every step.

Processes count the points at which they could stop. After a SIGTERM anywhere, the watch holds each
at its count, and names the first point that none has passed.
"""

import threading
from collections.abc import Callable
from typing import Any


class Preemption:
    def __init__(self) -> None:
        self.requested = False
        self.held_at: int | None = None
        self.on_stop: Callable[[Any], None] | None = None
        """Called with the state at the agreed point, and at each after it."""
        self.on_step: Callable[[Any, Any], None] | None = None
        """Called with the states before and after each step."""
        self.points = 0
        self._stop_at: int | None = None
        self._lock = threading.RLock()
        self._changed = threading.Condition(self._lock)

    def point(self, state: Any) -> None:
        with self._lock:
            while self.held_at is not None and self._stop_at is None:
                self._changed.wait()
            self.points += 1
        if self.on_stop and self._stop_at is not None and self.points >= self._stop_at:
            self.on_stop(state)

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

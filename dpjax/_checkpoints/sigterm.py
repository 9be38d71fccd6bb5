"""Turning SIGTERM into a request to stop, while checkpoints are open."""

import os
import signal
import threading
from collections.abc import Callable
from typing import Any

from dpjax._launch.faults import die
from dpjax._runtime.preemption import preemption
from dpjax._runtime.world import init

_previous: list[Any] = []


def catch(on_stop: Callable[[Any], None], on_step: Callable[[Any, Any], None]) -> None:
    owner = os.getpid()

    def handle(*_: Any) -> None:
        if os.getpid() != owner:  # A forked worker of a loader.
            die(128 + signal.SIGTERM)
        preemption.requested = True
        if init().size == 1:
            preemption.stop_at(preemption.points + 1)

    preemption.on_stop, preemption.on_step = on_stop, on_step
    if threading.current_thread() is threading.main_thread():
        _previous.append(signal.signal(signal.SIGTERM, handle))


def release() -> None:
    preemption.on_stop = preemption.on_step = None
    if _previous:
        signal.signal(signal.SIGTERM, _previous.pop() or signal.SIG_DFL)

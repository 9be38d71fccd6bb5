"""What this process is doing, for the watchdog's heartbeats.

The stall detector needs to know which collective calls a process has entered, and whether it is
*busy*: compiling, reading or writing a checkpoint, exchanging bytes, or running a step on its
devices. Every step records this, so recording must cost no more than a few additions.
"""

import contextlib
import threading
from collections import Counter
from collections.abc import Iterator
from typing import Any

import jax

entered: Counter[str] = Counter()
"""How often each kind of collective call has been entered."""
last_exchange = [0, 0]
"""The number of the latest host collective, and how many steps came before it."""
_working: list[None] = []  # A counter: `append` and `pop` are atomic, where `+= 1` is not.
_latest: list[Any] = []


def enter(kind: str) -> None:
    entered[kind] += 1


def enter_exchange() -> None:
    enter("host collective")
    number = entered["host collective"]
    last_exchange[:] = number, entered.total() - number


def running(result: jax.Array) -> None:
    """Records a result of the latest step. The process is busy until that is ready."""
    _latest[:] = [result]


@contextlib.contextmanager
def working() -> Iterator[None]:
    """Marks work that may take any time without being a stall."""
    _working.append(None)
    try:
        yield
    finally:
        _working.pop()


def is_busy() -> bool:
    with contextlib.suppress(RuntimeError):  # The result may have been donated, or have failed.
        if any(not result.is_ready() for result in _latest):
            return True
    return bool(_working)


def notice_compilation() -> None:
    """Makes JAX's tracing, lowering and compiling count as work."""

    def begin(event: str, *_: Any, **__: Any) -> None:
        if event.startswith("/jax/core/compile/"):
            open_events[threading.get_ident(), event] += 1
            _working.append(None)

    def end(event: str, *_: Any, **__: Any) -> None:
        if open_events[threading.get_ident(), event]:
            open_events[threading.get_ident(), event] -= 1
            _working.pop()

    open_events: Counter[tuple[int, str]] = Counter()
    jax.monitoring.register_scalar_listener(begin)
    jax.monitoring.register_event_duration_secs_listener(end)

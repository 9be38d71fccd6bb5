"""What this process is doing, for the watchdog's heartbeats.

The stall detector needs to know which collective calls a process has entered, what it is busy with,
and whether it gets anywhere. Every step records this, so recording must cost no more than a few
additions. The rest is worked out by `Observer`, in the watchdog's thread.
"""

import contextlib
import logging
import statistics
import threading
import time
import weakref
from collections import Counter, deque
from collections.abc import Iterator
from typing import Any

import jax

from dpjax._launch import faults
from dpjax._runtime import stacks
from dpjax._runtime.compat import CALLBACK_LOGGERS
from dpjax._runtime.stalls import Doing

_MOST_LOOKS = 10_000  # The most samples of one step, which may be a script's last for days.

entered: Counter[str] = Counter()
"""How often each kind of collective call has been entered."""
last_exchange = [0, 0]
"""The number of the latest host collective, and how many steps came before it."""
_steps = _progress = 0
_is_launching = False  # A step may run inside its call, as one with a callback does on the CPU.
_unfinished = deque[tuple[int, jax.Array]](maxlen=1)
_failure: tuple[int, str] | None = None
_open: list[Doing] = []  # `append` and `remove` are atomic, where a counter's `+= 1` is not.


def enter(name: str) -> None:
    """Records the start of a step's call. `running` or `failed` follows."""
    global _steps, _is_launching
    entered[name] += 1
    _steps, _is_launching = _steps + 1, True


def running(result: jax.Array) -> None:
    """Records a small result of the step, which has finished once that is ready."""
    global _is_launching
    _unfinished.append((_steps, result))
    _is_launching = False


def failed(error: BaseException) -> None:
    """Records that the step's call raised."""
    global _is_launching
    _is_launching = False
    _note_failure(_steps, error)


def _note_failure(step: int, error: BaseException) -> None:
    global _failure
    if faults.is_peer_lost(error):
        return
    # One error is seen in several ways, and the first, from the callback itself, says most.
    is_known = _failure and _failure[0] == step
    _failure = _failure if is_known else (step, faults.described(error))


def _has_pending_step() -> bool:
    with contextlib.suppress(IndexError):
        return is_pending(_unfinished[-1][1])
    return False


def advance() -> None:
    """Records that a long piece of work has got further."""
    global _progress
    _progress += 1


@contextlib.contextmanager
def exchanging() -> Iterator[None]:
    """Marks a host collective."""
    entered["host collective"] += 1
    last_exchange[:] = entered["host collective"], _steps
    with working(Doing.WAITING):
        yield


@contextlib.contextmanager
def working(kind: Doing = Doing.STORING) -> Iterator[None]:
    """Marks work that the process is busy with, by default on a checkpoint."""
    _open.append(kind)
    try:
        yield
    finally:
        _open.remove(kind)
        advance()


def is_pending(result: Any) -> bool:
    with contextlib.suppress(RuntimeError, ValueError):  # It may have been donated.
        return not result.is_deleted() and not result.is_ready()
    return False


class Observer:
    """Reads the records, and watches compilations, callbacks and the user's own programs."""

    def __init__(self, search_seconds: float) -> None:
        global _unfinished
        _unfinished = deque(maxlen=1024)  # XLA lets far fewer run ahead.
        self._search_seconds, self._searched = search_seconds, time.monotonic()
        self._own_result: weakref.ref[jax.Array] | None = None
        self._finished = 0
        """The number of the last step that is known to have finished, or failed."""
        self._looked_at, self._looks = 0, list[bool]()
        self._idleness = 0, 0.0
        _notice_compilation()
        for name in CALLBACK_LOGGERS:
            logging.getLogger(name).addFilter(_on_callback_log)

    def look(self) -> None:
        """Notes whether the devices wait for the script, at a moment that no step has chosen."""
        if self._looked_at != _steps:
            # A step counts once however long it lasts, so that one pause is no slow loader.
            if self._looks:
                count, total = self._idleness
                self._idleness = count + 1, total + statistics.fmean(self._looks)
            self._looked_at, self._looks = _steps, []
        if _steps and len(self._looks) < _MOST_LOOKS:
            self._looks.append(not (_open or _is_launching or _has_pending_step()))

    def fields(self) -> dict[str, Any]:
        """The fields of a `Status` that say what this process is doing."""
        self._collect_results()
        waits_for = _unfinished[0][0] if _unfinished else _steps if _is_launching else None
        doing = min(_open, default=Doing.NOTHING)
        if stacks.is_debugging():
            doing = Doing.DEBUGGING
        elif doing is Doing.NOTHING and (waits_for or self._runs_own_program()):
            doing = Doing.WAITING
        return {
            "entered": dict(entered),
            "last_exchange": list(last_exchange),
            "doing": doing,
            "progress": _progress + self._finished,
            "waits_for": waits_for,
            "failure": _failure,
            "idleness": self._idleness,
        }

    def _collect_results(self) -> None:
        global _failure
        last = None
        while _unfinished and not is_pending(_unfinished[0][1]):
            self._finished, last = _unfinished.popleft()
            # A callback's error that has not failed its step came from a program of the user's.
            if _failure and _failure[0] == self._finished and _check(self._finished, last):
                _failure = None
        if last is not None:
            _check(self._finished, last)
        if _unfinished:  # One device may have failed while another waits for it.
            _check(*_unfinished[0])

    def _runs_own_program(self) -> bool:
        """Whether an array of several processes, from the user's own `jit`, is still not ready."""
        if stacks.is_in_shared_program():  # Its results do not exist yet.
            return True
        if self._own_result is not None:
            if (result := self._own_result()) is not None and is_pending(result):
                return True
            self._own_result = None
            advance()
        if time.monotonic() > self._searched + self._search_seconds:  # Since a search is slow.
            self._searched = time.monotonic()
            shared = (x for x in jax.live_arrays() if not x.is_fully_addressable)
            self._own_result = next(map(weakref.ref, filter(is_pending, shared)), None)
        return self._own_result is not None


def _check(step: int, result: jax.Array) -> bool:
    """Finds a step's error even if the script does not read its results. True if there is none."""
    try:
        for shard in () if result.is_deleted() else result.addressable_shards:
            if not is_pending(shard.data):
                shard.data.block_until_ready()
    except (RuntimeError, ValueError) as error:
        if not result.is_deleted():
            _note_failure(step, error)
            return False
    return True


def _on_callback_log(record: logging.LogRecord) -> bool:
    """A logging filter that records a callback's error as its step's failure.

    JAX logs that error at once, but raises it only when all local devices have ended.
    """
    is_in_step = _is_launching or _has_pending_step()
    if is_in_step and record.exc_info and (error := record.exc_info[1]):
        _note_failure(_steps, error)
    return True


def _notice_compilation() -> None:
    """Makes JAX's tracing, lowering and compiling count as work."""

    def begin(event: str, *_: Any, **__: Any) -> None:
        if event.startswith("/jax/core/compile/"):
            open_events[threading.get_ident(), event] += 1
            _open.append(Doing.COMPILING)

    def end(event: str, *_: Any, **__: Any) -> None:
        if open_events[threading.get_ident(), event]:
            open_events[threading.get_ident(), event] -= 1
            _open.remove(Doing.COMPILING)
            advance()

    open_events: Counter[tuple[int, str]] = Counter()
    jax.monitoring.register_scalar_listener(begin)
    jax.monitoring.register_event_duration_secs_listener(end)

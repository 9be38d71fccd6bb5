"""Where this process's threads are, as seen from the watchdog's."""

import sys
import threading
import traceback
from collections.abc import Collection
from types import FrameType

from dpjax._runtime.compat import CALLBACK_LOGGERS, EXECUTING_FRAME


def is_debugging() -> bool:
    """Whether the main thread is stopped in pdb, or a debugger built on it."""
    return _is_within(_main_frame(), ("pdb",), "interaction")


def is_in_shared_program() -> bool:
    """Whether the main thread runs a program of several processes, as the CPU does a tiny one."""
    module, function, arguments = EXECUTING_FRAME
    frame = _main_frame()
    if not frame or (frame.f_globals.get("__name__"), frame.f_code.co_name) != (module, function):
        return False
    return not all(getattr(x, "is_fully_addressable", True) for x in frame.f_locals[arguments])


def main_stack() -> str:
    return _formatted(_main_frame())


def callback_stack() -> str:
    """The stack of a host callback that a step is running, or "" if there is none."""
    frames = sys._current_frames().values()
    running = (f for f in frames if _is_within(f, CALLBACK_LOGGERS, "callback_impl"))
    return _formatted(next(running, None))


def _main_frame() -> FrameType | None:
    return sys._current_frames().get(threading.main_thread().ident or 0)


def _is_within(frame: FrameType | None, modules: Collection[str], function: str) -> bool:
    while frame:
        if frame.f_globals.get("__name__") in modules and frame.f_code.co_name.endswith(function):
            return True
        frame = frame.f_back
    return False


def _formatted(frame: FrameType | None) -> str:
    return "".join(traceback.format_stack(frame, limit=12)) if frame else ""

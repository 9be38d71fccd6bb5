"""`breakpoint()` in a worker.

Workers are outside the terminal's foreground process group, so they cannot read the keyboard. Rank
0 asks its launcher to, one line at a time, so that nothing is read unless somebody wants it.
"""

import io
import os
import socket
import sys
from typing import Any

from dpjax._launch.faults import say


class _Keyboard(io.RawIOBase):
    def __init__(self, launcher: socket.socket) -> None:
        self._launcher = launcher

    def readable(self) -> bool:
        return True

    def fileno(self) -> int:
        return 0  # It is /dev/null, which the worker's children read.

    def readinto(self, buffer: Any) -> int:
        self._launcher.sendall(b"?")
        line = self._launcher.recv(len(buffer))[1:]
        buffer[: len(line)] = line
        return len(line)


def read_keyboard_through(descriptor: int) -> None:
    os.set_inheritable(descriptor, False)
    sys.stdin = io.TextIOWrapper(io.BufferedReader(_Keyboard(socket.socket(fileno=descriptor))))


def skip_breakpoints(rank: int) -> None:
    """Makes `breakpoint()` print a note and go on.

    This is for a process with no keyboard, in which pdb would read nothing and quit the job.
    """
    if sys.breakpointhook is not sys.__breakpointhook__ or os.environ.get("PYTHONBREAKPOINT"):
        return
    skipped = set()

    def skip(*_: Any, **__: Any) -> None:
        caller = sys._getframe(1)
        if (place := f"{caller.f_code.co_filename}:{caller.f_lineno}") not in skipped:
            skipped.add(place)
            say(
                f"rank {rank} skips the breakpoint() at {place}. Only rank 0 has the keyboard, "
                "under `dpjax run` on a terminal. For any other process, name a remote debugger "
                "in PYTHONBREAKPOINT."
            )

    sys.breakpointhook = skip

"""The launcher's standard streams, which its workers share."""

import contextlib
import os
import re
import select
import socket
import sys
import threading
from collections.abc import Callable
from typing import IO

_GLOO_BANNER = b"[Gloo] Rank"
# What XLA logs when the coordinator has gone. That follows from another rank's failure, and its C++
# stacks would bury the cause. If it is fatal, the launcher says so in a line of its own.
_COORDINATOR_LOST = re.compile(
    rb".*\b(coordination_service\w*\.cc|client\.(cc|h)):\d+\] .*"
    rb"(Error polling RPC|Polled an error|Terminating process because the JAX distributed)"
)
_MORE_OF_THAT = re.compile(
    rb"\s*$|Additional GRPC error|:[A-Z_]+:|:\{|=== Source Location|external/|RPC: |The tasks have"
)


def open_missing_streams() -> None:
    """Puts /dev/null where a standard stream is closed, or the next file would take its place."""
    while (number := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(number, True)
    os.close(number)


class Terminal:
    def __init__(self, on_closed: Callable[[], None]) -> None:
        """Keeps `on_closed`, to call when the reader of our output has gone, as `head` does."""
        self._on_closed = on_closed
        self._printing, self._is_asked = threading.Lock(), threading.Event()
        self.lost_coordinator: set[int] = set()
        """The ranks that XLA has aborted because they lost the coordinator."""

    def columns(self) -> str:
        """The terminal's width, less the prefix of rank 0 and the column at which lines wrap."""
        if not os.isatty(2):
            return "0"
        return str(max(1, (os.get_terminal_size(2).columns or 80) - len("[0] ") - 1))

    def drain(self) -> None:
        """Lets a write in progress finish, however slowly our output is read."""
        with self._printing:
            pass

    def relay(self, source: IO[bytes], sink: int, rank: int) -> None:
        """Copies lines, prefixed with the rank. A carriage return ends one, for progress bars."""
        rest, prefix, wanted = b"", b"[%d] " % rank, self._filter(rank)
        # On a terminal, a line first erases the bar that it would otherwise be printed over.
        erase = b"\x1b[K" if os.isatty(sink) and os.environ.get("TERM") != "dumb" else b""
        readable = select.poll()
        readable.register(source)
        while True:
            while rest and rank == 0 and not readable.poll(50):
                if self._is_asked.is_set():  # So this unfinished line is a prompt.
                    self._write(sink, erase + prefix + rest)
                    rest = b""
            data = os.read(source.fileno(), 1 << 16)
            lines = (rest + data).splitlines(keepends=True)
            rest = lines.pop() if lines and not lines[-1].endswith((b"\n", b"\r")) else b""
            if rest and (not data or len(rest) > 1 << 20):
                lines, rest = [*lines, rest + b"\n"], b""
            shown = filter(wanted, lines)
            self._write(sink, b"".join((erase if x.strip() else b"") + prefix + x for x in shown))
            if not data:
                return source.close()

    def answer(self, worker: socket.socket) -> None:
        """Reads a line from the keyboard whenever the worker asks for one (see `debugger.py`)."""
        with worker, contextlib.suppress(OSError):
            while worker.recv(1):
                self._is_asked.set()
                if worker in select.select([worker, sys.stdin], [], [])[0]:
                    self._is_asked.clear()  # It has ended, or was interrupted and asks anew.
                    continue
                line = os.read(0, 4096)
                self._is_asked.clear()
                worker.sendall(b"+" + line)  # Never empty, so that Ctrl-D arrives too.

    def _filter(self, rank: int) -> Callable[[bytes], bool]:
        is_in_a_log = is_aborting = False

        def wanted(line: bytes) -> bool:
            nonlocal is_in_a_log, is_aborting
            if found := b"] " in line and _COORDINATOR_LOST.match(line[:1000]):
                is_aborting |= b"Terminating" in found[3]
                self.lost_coordinator |= {rank} if is_aborting else set()
            is_in_a_log = bool(found or (is_in_a_log and _MORE_OF_THAT.match(line)))
            return not (is_in_a_log or is_aborting or line.startswith(_GLOO_BANNER))

        return wanted

    def _write(self, sink: int, text: bytes) -> None:
        # Whatever happens to the sink, the worker must not block on a full pipe.
        with self._printing, contextlib.suppress(OSError):
            try:
                with open(sink, "wb", closefd=False) as file:
                    file.write(text)
            except BrokenPipeError:
                self._on_closed()

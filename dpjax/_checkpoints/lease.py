"""One writer for a directory at a time.

Buckets have no locks, and network file systems often none that work, so the writer holds a *lease*:
a file `.writer-<id>` that it rewrites every two seconds. A lease has lapsed if its process is known
to have ended, or if the file has not changed while a second writer watched it. Clocks are never
compared.
"""

import contextlib
import json
import os
import random
import socket
import threading
import time
import uuid

from etils import epath

from dpjax._checkpoints.location import names_in
from dpjax._launch.faults import spawn

_PREFIX = ".writer-"
_RENEW_SECONDS = 2.0
_LAPSE_SECONDS = 10.0


class Lease:
    """The right to write in a directory. Only process 0 takes it."""

    def __init__(self, directory: epath.Path) -> None:
        self._directory, self._file = directory, directory / f"{_PREFIX}{uuid.uuid4().hex}"
        self._renewing: tuple[threading.Thread, threading.Event] | None = None

    def hold(self) -> None:
        """Takes the lease unless it is held. It may have lapsed while this process was stopped."""
        if self._renewing and self._names() == [self._file.name]:
            return
        self.release()
        self._directory.mkdir(parents=True, exist_ok=True)
        while True:
            self._await_others()
            self._write(0)
            if self._names() == [self._file.name]:
                break
            # Another writer came in the same moment. Both step back, for different times.
            self._file.unlink(missing_ok=True)
            time.sleep(random.SystemRandom().uniform(0, 0.5))
        stop = threading.Event()
        self._renewing = spawn(self._renew, stop), stop

    def release(self) -> None:
        if self._renewing:
            (thread, stop), self._renewing = self._renewing, None
            stop.set()
            thread.join()
            with contextlib.suppress(OSError):  # It lapses anyway.
                self._file.unlink()

    def _names(self) -> list[str]:
        return [name for name in names_in(self._directory) if name.startswith(_PREFIX)]

    def _write(self, renewals: int) -> None:
        self._file.write_text(json.dumps([_host(), os.getpid(), renewals]))

    def _renew(self, stop: threading.Event) -> None:
        renewals = 0
        while not stop.wait(_RENEW_SECONDS):
            with contextlib.suppress(OSError):  # The save itself reports a full or lost disk.
                if self._file.exists():
                    self._write(renewals := renewals + 1)

    def _await_others(self) -> None:
        """Returns when there is no other lease. Raises if one is renewed all the while."""
        seen: dict[str, tuple[str, float]] = {}
        deadline = time.monotonic() + _LAPSE_SECONDS
        while names := self._names():
            for name in names:
                file, now = self._directory / name, time.monotonic()
                try:
                    text = file.read_text()
                except FileNotFoundError:
                    continue
                first_text, since = seen.setdefault(name, (text, now))
                if _has_ended(text) or (text == first_text and now > since + _LAPSE_SECONDS):
                    file.unlink(missing_ok=True)
                elif text and text != first_text and now > deadline:
                    raise self._refusal(text)
                else:
                    time.sleep(0.1)

    def _refusal(self, text: str) -> ValueError:
        host, pid, _ = json.loads(text)
        return ValueError(
            f"another run is saving in {self._directory}: process {pid} on {host[0]}. Give each "
            "run a directory of its own, or stop that one."
        )


def _host() -> list[str]:
    """The host's name and its PID namespace.

    Containers may share a host's name, and not its process ids.
    """
    namespace = ""
    with contextlib.suppress(OSError):
        namespace = os.readlink("/proc/self/ns/pid")
    return [socket.gethostname(), namespace]


def _has_ended(text: str) -> bool:
    """Whether the lease with this text is that of a process on this host which no longer runs."""
    with contextlib.suppress(ValueError, PermissionError):  # Half written, or another user's.
        host, pid, _ = json.loads(text)
        try:
            if host == _host():
                os.kill(pid, 0)
        except ProcessLookupError:
            return True
    return False

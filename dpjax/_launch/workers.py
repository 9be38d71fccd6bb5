"""One host's worker processes: their output, their exits, and their end."""

import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from typing import IO

from dpjax._launch import faults
from dpjax._launch.faults import Fault
from dpjax._launch.job import COLUMNS, Job
from dpjax._launch.resources import Share
from dpjax._launch.waiting import spawn
from dpjax._launch.worker import STACK_SIGNAL

_printing = threading.Lock()


class Workers:
    def __init__(self, processes: dict[Job, subprocess.Popen[bytes]]) -> None:
        self._processes = processes

    def send(self, number: int) -> None:
        for process in self._processes.values():
            process.send_signal(number)

    def wait(self, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline and any(
            process.returncode is None for process in self._processes.values()
        ):
            time.sleep(0.01)

    def stacks(self, ranks: Sequence[int]) -> str:
        """Where the given ranks are, even if they are stopped or stuck with the GIL."""
        text = ""
        for job, process in self._processes.items():
            if job.rank in ranks[:4] and process.returncode is None:
                process.send_signal(STACK_SIGNAL)
                process.send_signal(signal.SIGCONT)
                time.sleep(0.3)
                with contextlib.suppress(OSError):
                    # The main thread comes last.
                    stack = faults.note(job, "stack").read_text().strip().split("\n\n")[-1]
                    text += f"dpjax: rank {job.rank} is at: {stack}\n" if stack else ""
        return text


def explain_exit(job: Job, status: int) -> Fault:
    who = f"rank {job.rank} on {socket.gethostname()}"
    if status == 0:
        return Fault(0, "")
    if status == faults.PREEMPTED:
        return Fault(
            status, f"the job stopped early, with status {status}. Run it again to resume."
        )
    if status > 0:
        return faults.read_fault(job) or Fault(status, f"{who} exited with status {status}")
    name = next((s.name for s in signal.Signals if s == -status), f"signal {-status}")
    hint = ", as when the host runs out of memory" if name == "SIGKILL" else ""
    return Fault(128 - status, f"{who} was ended by {name}{hint}")


@contextlib.contextmanager
def started(
    command: Sequence[str], shares: dict[Job, Share], on_exit: Callable[[Job, int], None]
) -> Iterator[Workers]:
    """Workers that end with the block, as do their children, even if the launcher is killed."""
    # They join the process group of a shell that kills it when our end of a pipe closes.
    reaper = ["sh", "-c", "trap '' HUP INT TERM; read line; kill -s KILL 0"]
    processes, threads = {}, []
    with subprocess.Popen(reaper, stdin=subprocess.PIPE, process_group=0) as leader:
        for job, share in shares.items():
            settings = json.dumps([list(share.cores), share.batch_policy])
            processes[job] = process = subprocess.Popen(
                [sys.executable, "-u", "-P", "-m", "dpjax._launch.worker", settings, *command],
                env={**os.environ, **share.environment, **job.environment(), COLUMNS: _room()},
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                process_group=leader.pid,
            )
            threads += [
                spawn(_relay, process.stdout, sys.stdout.buffer, job.rank),
                spawn(_relay, process.stderr, sys.stderr.buffer, job.rank),
                spawn(lambda job, process: on_exit(job, process.wait()), job, process),
            ]
        yield Workers(processes)
    for thread in threads:
        thread.join(1)  # A child that left the group may hold a pipe open for ever.
    _printing.acquire()  # A slow reader of our output still gets the line in hand.
    _printing.release()


def _room() -> str:
    """The terminal's width, less the prefix of rank 0 and the column at which lines wrap."""
    if not sys.stderr.isatty():
        return "0"
    return str(max(1, (os.get_terminal_size(sys.stderr.fileno()).columns or 80) - len("[0] ") - 1))


def _relay(source: IO[bytes], sink: IO[bytes], rank: int) -> None:
    """Prefixes each line. A carriage return ends one too, so that progress bars move."""
    rest, prefix = b"", b"[%d] " % rank
    # On a terminal, a line first erases the bar that it would otherwise be printed over.
    erase = b"\x1b[K" if sink.isatty() and os.environ.get("TERM") != "dumb" else b""
    while True:
        data = os.read(source.fileno(), 1 << 16)
        lines = (rest + data).splitlines(keepends=True)
        rest = lines.pop() if lines and not lines[-1].endswith((b"\n", b"\r")) else b""
        if rest and (not data or len(rest) > 1 << 20):
            lines, rest = [*lines, rest + b"\n"], b""
        lines = [x for x in lines if not x.startswith(b"[Gloo] Rank")]
        text = b"".join((erase if x.strip() else b"") + prefix + x for x in lines)
        # A closed sink, as behind `| head`, must not block the worker on a full pipe.
        with _printing, contextlib.suppress(OSError):
            sink.write(text)
            sink.flush()
        if not data:
            return source.close()

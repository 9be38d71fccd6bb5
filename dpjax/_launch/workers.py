"""Starting one host's worker processes, relaying their output, and making sure that they end."""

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
from typing import IO, NamedTuple

from dpjax._launch import faults
from dpjax._launch.faults import Fault, spawn
from dpjax._launch.job import COLUMNS, Job
from dpjax._launch.resources import Share
from dpjax._launch.worker import STACK_SIGNAL

_printing = threading.Lock()


class Workers(NamedTuple):
    processes: dict[Job, subprocess.Popen[bytes]]

    def send_signal(self, number: int) -> None:
        for process in self.processes.values():
            process.send_signal(number)

    def wait(self, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        with contextlib.suppress(subprocess.TimeoutExpired):
            for process in self.processes.values():
                process.wait(deadline - time.monotonic())

    def stacks(self, ranks: Sequence[int]) -> str:
        """The main threads' stacks of these ranks, even if they are stopped or hold the GIL."""
        text = ""
        for job, process in self.processes.items():
            if job.rank in ranks[:4] and process.returncode is None:
                process.send_signal(STACK_SIGNAL)
                process.send_signal(signal.SIGCONT)
                time.sleep(0.3)
                with contextlib.suppress(OSError):
                    # The main thread comes last.
                    stack = faults.note(job, "stack").read_text().strip().split("\n\n")[-1]
                    text += f"dpjax: rank {job.rank} is at: {stack}\n" if stack else ""
        return text


def _wait_for_exit(job: Job, process: subprocess.Popen[bytes]) -> Fault:
    status = process.wait()
    who = f"rank {job.rank} on {socket.gethostname()}"
    if status == 0:
        return Fault(0, "")
    if status == faults.PREEMPTED:
        text = f"the job stopped early, with status {status}. Run it again to resume."
        return Fault(status, text)
    if status > 0:
        return faults.read_fault(job) or Fault(status, f"{who} exited with status {status}")
    name = next((s.name for s in signal.Signals if s == -status), f"signal {-status}")
    hint = ", as when the host runs out of memory" if name == "SIGKILL" else ""
    return Fault(128 - status, f"{who} was ended by {name}{hint}")


@contextlib.contextmanager
def started(
    command: Sequence[str], shares: dict[Job, Share], on_exit: Callable[[Fault], None]
) -> Iterator[Workers]:
    """Workers that end with the block, as do their children, even if the launcher is killed."""
    # The workers join the process group of a shell that blocks reading a pipe from us. However we
    # exit, the pipe closes, and the shell then kills its whole group.
    reaper = ["sh", "-c", "trap '' HUP INT TERM; read line; kill -s KILL 0"]
    processes, threads = {}, []
    with subprocess.Popen(reaper, stdin=subprocess.PIPE, process_group=0) as leader:
        for job, share in shares.items():
            settings = json.dumps([list(share.cores), share.batch_policy])
            processes[job] = process = subprocess.Popen(
                [sys.executable, "-u", "-P", "-m", "dpjax._launch.worker", settings, *command],
                env={**os.environ, **share.environment, **job.environment(), COLUMNS: _columns()},
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                process_group=leader.pid,
            )
            threads += [
                spawn(_relay, process.stdout, sys.stdout.buffer, job.rank),
                spawn(_relay, process.stderr, sys.stderr.buffer, job.rank),
                spawn(lambda job, process: on_exit(_wait_for_exit(job, process)), job, process),
            ]
        yield Workers(processes)
    for thread in threads:
        thread.join(1)  # A child that left the group may hold a pipe open for ever.
    _printing.acquire()  # Lets a write in progress finish, however slowly our output is read.
    _printing.release()


def _columns() -> str:
    """The terminal's width, less the prefix of rank 0 and the column at which lines wrap."""
    if not sys.stderr.isatty():
        return "0"
    return str(max(1, (os.get_terminal_size(sys.stderr.fileno()).columns or 80) - len("[0] ") - 1))


def _relay(source: IO[bytes], sink: IO[bytes], rank: int) -> None:
    """Copies lines, prefixed with the rank. A carriage return ends one, for progress bars."""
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

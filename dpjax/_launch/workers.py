"""Starting one host's worker processes, and making sure that they end."""

import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from dpjax._launch import faults
from dpjax._launch.faults import Fault, spawn
from dpjax._launch.job import COLUMNS, Job
from dpjax._launch.resources import Share
from dpjax._launch.terminal import Terminal
from dpjax._launch.worker import STACK_SIGNAL

# The wait after a worker aborts, for its last lines to be read and the rank at fault to report.
_ABORT_SECONDS = 0.5


class Workers(NamedTuple):
    processes: dict[Job, subprocess.Popen[bytes]]

    def send_signal(self, number: int) -> None:
        for process in self.processes.values():
            process.send_signal(number)

    def ask_to_save(self) -> bool:
        """Sends SIGTERM to the first worker, which tells the others, if it would save at that."""
        job, process = next(iter(self.processes.items()))
        with contextlib.suppress(OSError):
            if job.note("catching").read_text():
                job.note("growing").write_text("yes")
                process.send_signal(signal.SIGTERM)
                return True
        return False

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
                    stack = job.note("stack").read_text().strip().split("\n\n")[-1]
                    text += f"rank {job.rank} is at: {stack}\ndpjax: " if stack else ""
        return text


def _wait_for_exit(job: Job, process: subprocess.Popen[bytes], terminal: Terminal) -> Fault:
    status, who = process.wait(), faults.on_this_host(job.rank)
    if status == 0:
        return Fault(0, "")
    if status == faults.PREEMPTED:
        text = f"the job stopped early, with status {status}. Run it again to resume."
        return Fault(status, text)
    if status > 0:
        return faults.read_fault(job) or Fault(status, f"{who} exited with status {status}")
    if status == -signal.SIGABRT:
        time.sleep(_ABORT_SECONDS)
        if job.rank in terminal.lost_coordinator:
            text = (
                f"{who} was stopped by JAX's coordinator on rank 0, which lost a process or ended"
            )
            return Fault(128 - status, text)
    name = next((s.name for s in signal.Signals if s == -status), f"signal {-status}")
    hint = ", as when the host runs out of memory" if name == "SIGKILL" else ""
    return Fault(128 - status, f"{who} was ended by {name}{hint}")


@contextlib.contextmanager
def started(
    command: Sequence[str],
    shares: dict[Job, Share],
    terminal: Terminal,
    on_exit: Callable[[Fault], None],
) -> Iterator[Workers]:
    """Workers that end with the block, as do their children, even if the launcher is killed."""
    # The workers join the process group of a shell that blocks reading a pipe from us. However we
    # exit, the pipe closes, and the shell then kills its whole group.
    reaper = ["sh", "-c", "trap '' HUP INT TERM; read line; kill -s KILL 0"]
    processes, threads = {}, []
    terminal.lost_coordinator.clear()

    def watch(job: Job, process: subprocess.Popen[bytes]) -> None:
        on_exit(_wait_for_exit(job, process, terminal))

    with subprocess.Popen(reaper, stdin=subprocess.PIPE, process_group=0) as leader:
        local_ranks = [job.rank for job in shares]
        for job, share in shares.items():
            processes[job] = process = _start(
                command, job, local_ranks, share, terminal, leader.pid
            )
            threads += [
                spawn(terminal.relay, process.stdout, 1, job.rank),
                spawn(terminal.relay, process.stderr, 2, job.rank),
                spawn(watch, job, process),
            ]
        yield Workers(processes)
    for thread in threads:
        thread.join(1)  # A child that left the group may hold a pipe open for ever.
    terminal.drain()


def _start(
    command: Sequence[str],
    job: Job,
    local_ranks: Sequence[int],
    share: Share,
    terminal: Terminal,
    group: int,
) -> subprocess.Popen[bytes]:
    with contextlib.ExitStack() as stack:
        keyboard = None
        if job.rank == 0 and os.isatty(0):
            ours, theirs = socket.socketpair()
            keyboard = stack.enter_context(theirs).fileno()
            spawn(terminal.answer, ours)
        settings = json.dumps([list(share.cores), share.batch_policy, keyboard])
        return subprocess.Popen(
            [sys.executable, "-u", "-P", "-m", "dpjax._launch.worker", settings, *command],
            env={
                # Code that loops over a set of names must trace the same program in every worker.
                "PYTHONHASHSEED": "0",
                **os.environ,
                **share.environment,
                **job.environment(local_ranks),
                COLUMNS: terminal.columns(),
            },
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            pass_fds=() if keyboard is None else (keyboard,),
            process_group=group,
        )

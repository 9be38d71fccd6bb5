"""Why a job ended, and how workers tell their launcher.

A worker leaves *notes*: files named `RANK.KIND` in a folder of its launcher's. "stack" appears when
the worker starts and receives its stack dumps, "joining" when it calls `dpjax.init()`, "ended" when
its script returns, and "fault" holds the `Fault` that it failed with.
"""

import json
import os
import socket
import sys
import threading
import traceback
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple, NoReturn

from dpjax._launch.job import Job

PREEMPTED = 75  # EX_TEMPFAIL, which tells a scheduler to run the job again.
STALLED = 124  # The status that timeout(1) uses.


class Fault(NamedTuple):
    """An exit status and its explanation. Status 0 is success."""

    status: int
    text: str
    dump_ranks: Sequence[int] = ()
    """Ranks that cannot report their own stacks, so their launcher should dump them."""


def name_ranks(ranks: Sequence[int]) -> str:
    shown = ", ".join(map(str, ranks[:8])) + (f" and {len(ranks) - 8} more" if ranks[8:] else "")
    return f"ranks {shown}" if ranks[1:] else f"rank {shown}"


def raised(rank: int, error: BaseException) -> Fault:
    trace = "".join(traceback.format_exception(error)).rstrip()[-20_000:]
    # The name comes again at the end, where a long traceback cannot push it off the screen.
    who = f"rank {rank} on {socket.gethostname()}"
    lines = str(error).splitlines() or [""]
    # When a host callback raises, XLA's message is its whole traceback, with the cause last.
    cause = lines[-1] if "Traceback" in lines[0] else lines[0]
    summary = f"{type(error).__name__}: {cause[:300]}"
    return Fault(
        1, f"{who} raised an exception:\n{trace}\ndpjax: {who} failed first, with {summary}"
    )


def note(job: Job, kind: str, rank: int | None = None) -> Path:
    """A file in the launcher's folder. Without a launcher, writing to it does nothing."""
    rank = job.rank if rank is None else rank
    return Path(job.notes, f"{rank}.{kind}") if job.notes else Path(os.devnull)


def read_fault(job: Job) -> Fault | None:
    try:
        return Fault(*json.loads(note(job, "fault").read_text()))
    except (OSError, ValueError):
        return None


def report(job: Job, fault: Fault) -> None:
    """Leaves `fault` for the launcher to print after all other output. Without one, prints it."""
    if job.notes:
        note(job, "fault").write_text(json.dumps(fault))
    else:
        os.write(2, f"dpjax: {fault.text}\n".encode(errors="replace"))


def die(status: int) -> NoReturn:
    """Exits without JAX's exit barrier, which would wait for peers that are waiting for us."""
    try:
        sys.stdout.flush()
        sys.stderr.flush()
    finally:
        os._exit(status)


def spawn(target: Callable[..., object], *args: object) -> threading.Thread:
    """Starts a daemon thread, which cannot keep a failed process from exiting."""
    thread = threading.Thread(target=target, args=args, daemon=True)
    thread.start()
    return thread

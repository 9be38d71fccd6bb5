"""Why a job ended, and the notes in which workers tell their launcher."""

import json
import os
import socket
import sys
import traceback
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple, NoReturn

from dpjax._launch.job import Job

PREEMPTED = 75  # EX_TEMPFAIL: run it again.
STALLED = 124  # As timeout(1).


class Fault(NamedTuple):
    status: int
    text: str
    unseen: Sequence[int] = ()
    """The ranks at fault whose stacks `text` lacks."""


def name_ranks(ranks: Sequence[int]) -> str:
    shown = ", ".join(map(str, ranks[:8])) + (f" and {len(ranks) - 8} more" if ranks[8:] else "")
    return f"ranks {shown}" if ranks[1:] else f"rank {shown}"


def raised(rank: int, error: BaseException) -> Fault:
    trace = "".join(traceback.format_exception(error)).rstrip()[-20_000:]
    # The name comes again at the end, where a long traceback cannot push it off the screen.
    who = f"rank {rank} on {socket.gethostname()}"
    lines = str(error).splitlines() or [""]
    cause = lines[-1] if "Traceback" in lines[0] else lines[0]  # XLA quotes a callback's.
    summary = f"{type(error).__name__}: {cause[:300]}"
    return Fault(
        1, f"{who} raised an exception:\n{trace}\ndpjax: {who} failed first, with {summary}"
    )


def note(job: Job, kind: str, rank: int | None = None) -> Path:
    """A file in the launcher's folder. Without a launcher, writing to it does nothing."""
    return (
        Path(job.notes, f"{job.rank if rank is None else rank}.{kind}")
        if job.notes
        else Path(os.devnull)
    )


def read_fault(job: Job) -> Fault | None:
    try:
        return Fault(*json.loads(note(job, "fault").read_text()))
    except (OSError, ValueError):
        return None


def report(job: Job, fault: Fault) -> None:
    """Hands `fault` to the launcher, which prints it last, or else prints it."""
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

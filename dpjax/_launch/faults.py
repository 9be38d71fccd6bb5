"""Why a job ended, and how workers tell their launcher.

A worker leaves *notes*: files named `RANK.KIND` in a folder of its launcher's. "stack" appears when
the worker starts and receives its stack dumps, "joining" when it calls `dpjax.init()`, "ended" when
its script returns, and "fault" holds the `Fault` that it failed with. "catching" holds "yes" while
a SIGTERM would make it save a checkpoint. The launcher writes one itself: "growing" holds "yes" if
the next SIGTERM only asks for room for another node.
"""

import contextlib
import json
import os
import re
import socket
import sys
import threading
import traceback
from collections.abc import Callable, Sequence
from typing import NamedTuple, NoReturn

from dpjax._launch.job import Job

PREEMPTED = 75  # EX_TEMPFAIL, which tells a scheduler to run the job again.
STALLED = 124  # The status that timeout(1) uses.
_PEER_LOST = re.compile(r"Gloo .*failed|NCCL operation .*failed")


class Fault(NamedTuple):
    """An exit status and its explanation. Status 0 is success."""

    status: int
    text: str
    dump_ranks: Sequence[int] = ()
    """Ranks that cannot report their own stacks, so their launcher should dump them."""


def name_numbers(noun: str, numbers: Sequence[int]) -> str:
    more = f" and {len(numbers) - 8} more" if numbers[8:] else ""
    return f"{noun}{'s' if numbers[1:] else ''} {', '.join(map(str, numbers[:8]))}{more}"


def name_ranks(ranks: Sequence[int]) -> str:
    return name_numbers("rank", ranks)


def name_ranks_on_hosts(ranks: Sequence[int], host_of: Callable[[int], str]) -> str:
    return f"{name_ranks(ranks)} on {', '.join(dict.fromkeys(map(host_of, ranks[:8])))}"


def is_peer_lost(error: BaseException) -> bool:
    """Whether the error only follows from the failure of another process."""
    return bool(_PEER_LOST.search(str(error)))


def described(error: BaseException) -> str:
    """The error's traceback, and then its cause in one line."""
    trace = "".join(traceback.format_exception(error)).rstrip()[-20_000:]
    # When a host callback raises, XLA's message is its whole traceback.
    _, is_wrapped, inner = str(error).rpartition("Traceback (most recent call last):\n")
    lines = (line for line in inner.splitlines() if line and not (is_wrapped and line[0] == " "))
    cause = next(lines, "")[:300]
    return f"{trace}\n{cause if is_wrapped else f'{type(error).__name__}: {cause}'}"


def raised(who: str, description: str) -> Fault:
    trace, _, cause = description.rpartition("\n")
    # The name comes again at the end, where a long traceback cannot push it off the screen.
    return Fault(1, f"{who} raised an exception:\n{trace}\ndpjax: {who} failed first, with {cause}")


def on_this_host(rank: int) -> str:
    return f"rank {rank} on {socket.gethostname()}"


def read_fault(job: Job) -> Fault | None:
    try:
        return Fault(*json.loads(job.note("fault").read_text()))
    except (OSError, ValueError):
        return None


def report(job: Job, fault: Fault) -> None:
    """Leaves `fault` for the launcher to print after all other output. Without one, prints it."""
    if job.notes:
        job.note("fault").write_text(json.dumps(fault))
    else:
        say(fault.text)


def say(text: str) -> None:
    """Prints to stderr in one write, so that no other thread's output splits it.

    It does not raise if nobody is reading.
    """
    with contextlib.suppress(OSError), open(2, "wb", closefd=False) as stream:
        stream.write(f"dpjax: {text}\n".encode(errors="replace"))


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

"""Starts a host's workers, relays their output, and ends them together."""

import contextlib
import json
import os
import queue
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from typing import IO

from dpjax._launch.job import Job
from dpjax._launch.resources import Share

_GRACE_SECONDS = 1.0
_printing = threading.Lock()


def run(command: Sequence[str], shares: Sequence[Share]) -> int:
    """Runs one worker for each share, and returns the job's exit status."""
    events: queue.SimpleQueue[tuple[int | None, int]] = queue.SimpleQueue()
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) != signal.SIG_IGN:  # nohup
            signal.signal(number, lambda number, _: events.put((None, -number)))
    coordinator = f"127.0.0.1:{_free_port()}"
    workers, threads = [], []
    with _process_group() as group:
        for rank, share in enumerate(shares):
            worker = _start(command, Job(rank, len(shares), coordinator), share, group)
            workers.append(worker)
            threads += [
                _spawn(_relay, worker.stdout, sys.stdout.buffer, rank),
                _spawn(_relay, worker.stderr, sys.stderr.buffer, rank),
                _spawn(lambda r, w: events.put((r, w.wait())), rank, worker),
            ]
        for _ in workers:
            culprit, status = events.get()
            if status:
                _stop(workers, signalled=culprit is None)
                break
    for thread in threads:
        thread.join(_GRACE_SECONDS)
    if status:
        who = "the job" if culprit is None else f"rank {culprit}"
        how = f"exited with status {status}"
        if status < 0:
            how = f"was ended by {signal.Signals(-status).name}"
        print(f"dpjax: {who} {how}", file=sys.stderr)
    return status if status >= 0 else 128 - status


def _free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


@contextlib.contextmanager
def _process_group() -> Iterator[int]:
    """A process group that is killed when the block ends, or the launcher does, even by SIGKILL."""
    reaper = ["sh", "-c", "read line; kill -s KILL 0"]
    with subprocess.Popen(reaper, stdin=subprocess.PIPE, process_group=0) as leader:
        yield leader.pid


def _start(command: Sequence[str], job: Job, share: Share, group: int) -> subprocess.Popen[bytes]:
    settings = json.dumps([list(share.cores), share.batch_policy])
    return subprocess.Popen(
        [sys.executable, "-u", "-P", "-m", "dpjax._launch.worker", settings, *command],
        env={**os.environ, **share.environment, **job.environment()},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        process_group=group,
    )


def _spawn(target: Callable[..., object], *args: object) -> threading.Thread:
    thread = threading.Thread(target=target, args=args, daemon=True)
    thread.start()
    return thread


def _relay(source: IO[bytes], sink: IO[bytes], rank: int) -> None:
    for line in source:
        if line.startswith(b"[Gloo] Rank"):
            continue
        # A closed sink, as behind `| head`, must not block the worker on a full pipe.
        with _printing, contextlib.suppress(OSError):
            sink.write(b"[%d] %s\n" % (rank, line.removesuffix(b"\n")))
            sink.flush()


def _stop(workers: Sequence[subprocess.Popen[bytes]], signalled: bool) -> None:
    if not signalled:
        _wait(workers)  # Peers that fail for the same reason get to say so.
    for worker in workers:
        worker.terminate()
    _wait(workers)


def _wait(workers: Sequence[subprocess.Popen[bytes]]) -> None:
    deadline = time.monotonic() + _GRACE_SECONDS
    while time.monotonic() < deadline and any(w.returncode is None for w in workers):
        time.sleep(0.01)

"""What both ends of a launcher's link share. `rendezvous.py` lists the messages."""

import contextlib
import dataclasses
import json
import socket
import threading
from collections.abc import Callable
from typing import Any

Message = dict[str, Any]
OWN_PORT = "Give each job its own port in --coordinator."
PING_SECONDS = 0.5
# A node that loses power closes no socket, so silence must count as loss, and soon. A launcher does
# no work that could delay its pings, and a node that is dropped by mistake comes back by itself.
SILENCE_SECONDS = 8.0
_sending = threading.Lock()


@dataclasses.dataclass(frozen=True)
class Cluster:
    """The job as one launcher's command line describes it. `node` is that launcher's number."""

    nodes: int
    """The most that may take part."""
    node: int
    host: str
    port: int
    identity: str
    max_restarts: int
    timeout: float
    least: int | None = None
    """The MIN of `--nodes MIN:MAX`. None for a fixed number."""
    devices: int = 1
    """Of each of this node's workers."""

    @property
    def is_elastic(self) -> bool:
        return self.least is not None

    @property
    def silence(self) -> float | None:
        """After how many seconds without a message a link counts as lost."""
        return SILENCE_SECONDS if self.is_elastic else None


def send(link: socket.socket, kind: str, **fields: Any) -> None:
    with _sending, contextlib.suppress(OSError):  # `read` reports a lost link.
        link.sendall(json.dumps({"kind": kind, **fields}).encode() + b"\n")


def read(link: socket.socket, deliver: Callable[[Message], None]) -> None:
    """Delivers each message, and then "lost" when the link closes or carries anything else."""
    with contextlib.suppress(OSError, ValueError, TypeError), link.makefile("rb") as lines:
        while line := lines.readline(1 << 20):
            deliver({"kind": "unknown", **json.loads(line)})
    deliver({"kind": "lost"})

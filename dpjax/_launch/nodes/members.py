"""Which launchers hold a link to the rendezvous server."""

import contextlib
import dataclasses
import queue
import socket
import time

from dpjax._launch.faults import spawn
from dpjax._launch.nodes.messages import OWN_PORT, PING_SECONDS, Cluster, Message, read, send

# If two jobs with the same command and port start within this time, their nodes may have been
# mixed up, so both are ended. After it, only the newcomer is refused.
_DUPLICATE_SECONDS = 30


class Ended(Exception):
    """Ends the job on all nodes, with this message."""


@dataclasses.dataclass(eq=False)
class Member:
    link: socket.socket
    node: int
    host: str
    workers: int
    heard_at: float = dataclasses.field(default_factory=time.monotonic)
    is_ready: bool = True
    """Whether it has no workers, and waits for a start."""
    is_lost: bool = False

    def __str__(self) -> str:
        return f"node {self.node} on {self.host}"


class Members:
    """A thread reads each link into one inbox, and `receive` alone acts on the messages."""

    def __init__(
        self, cluster: Cluster, server: socket.socket | None, own: socket.socket, hello: Message
    ) -> None:
        self.started_at: float | None = None
        """When the job first started."""
        self._cluster = cluster
        self._inbox: queue.SimpleQueue[tuple[socket.socket, Message]] = queue.SimpleQueue()
        self._members: dict[socket.socket, Member] = {}
        # A node that has rebooted may greet before its old link has been silent for long enough.
        # Its *claim* waits until that link is lost, or proves to be alive.
        self._claims: dict[socket.socket, Member] = {}
        # Queued before anyone can connect, so that a duplicate job cannot take node 0's place.
        self._inbox.put((own, {"kind": "hello", **hello}))
        self._read_from(own)
        if server:
            spawn(self._accept, server)

    def present(self) -> list[Member]:
        return sorted(self._members.values(), key=lambda member: member.node)

    def receive(self, deadline: float | None = None) -> tuple[Member, Message] | None:
        """The next message from a member, or None at the deadline."""
        while True:
            try:
                wait = None if deadline is None else max(0, deadline - time.monotonic())
                link, message = self._inbox.get(timeout=wait)
            except queue.Empty:
                return None
            if message["kind"] == "ping":
                send(link, "pong")
            if message["kind"] == "lost":
                self._claims.pop(link, None)
                link.close()
            elif link not in self._members and link not in self._claims:
                self._admit(link, message)
            if member := self._members.get(link):
                self._note(member, message)
                return member, message

    def _accept(self, server: socket.socket) -> None:
        while True:
            link = server.accept()[0]
            link.settimeout(self._cluster.silence)
            self._read_from(link)

    def _read_from(self, link: socket.socket) -> None:
        spawn(read, link, lambda message: self._inbox.put((link, message)))

    def _note(self, member: Member, message: Message) -> None:
        member.heard_at = time.monotonic()
        member.is_ready |= message["kind"] == "ready"
        if message["kind"] == "lost":
            if not self._cluster.is_elastic or member.node == 0:
                raise Ended(f"the launcher of {member} is gone")
            self._members.pop(member.link).is_lost = True
        for claim in [own for own in self._claims.values() if own.node == member.node]:
            if member.is_lost:
                self._members[claim.link] = self._claims.pop(claim.link)
                break
            if member.heard_at > claim.heard_at + 2 * PING_SECONDS:
                self._refuse_duplicate(self._claims.pop(claim.link))

    def _admit(self, link: socket.socket, hello: Message) -> None:
        if hello.get("identity") != self._cluster.identity:
            return _refuse(
                link,
                f"the coordinator belongs to another job. {OWN_PORT} If it is this job's, give "
                "all nodes the same script name, arguments and --nodes, or the same DPJAX_JOB_ID.",
            )
        if self._cluster.is_elastic and hello["devices"] != self._cluster.devices:
            # Admitted, it would end a job that can go on without it.
            counts = f"{hello['devices']} devices each, and node 0's {self._cluster.devices}"
            return _refuse(link, f"this node's processes have {counts}. Set --devices-per-process.")
        member = Member(link, hello["node"], hello["host"], hello["workers"])
        if all(other.node != member.node for other in self._members.values()):
            self._members[link] = member
        elif self._cluster.is_elastic and member.node:
            self._claims[link] = member
        else:
            self._refuse_duplicate(member)

    def _refuse_duplicate(self, member: Member) -> None:
        text = f"two launchers claim to be node {member.node}. Check --node-rank. {OWN_PORT}"
        _refuse(member.link, text)
        if self.started_at is None or time.monotonic() < self.started_at + _DUPLICATE_SECONDS:
            raise Ended(text)


def _refuse(link: socket.socket, text: str) -> None:
    send(link, "error", text=text)
    with contextlib.suppress(OSError):
        link.shutdown(socket.SHUT_WR)  # It is closed when its reader reports it lost.

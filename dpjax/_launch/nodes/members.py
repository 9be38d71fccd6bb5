"""Which launchers hold a link to the rendezvous server."""

import dataclasses
import math
import queue
import socket
import ssl
import time

from dpjax._launch.channel import Channel, Listener, Message
from dpjax._launch.faults import spawn
from dpjax._launch.nodes.cluster import OWN_PORT, PING_SECONDS, Cluster

# If two jobs with the same command and port start within this time, their nodes may have been
# mixed up, so both are ended. After it, only the newcomer is refused.
_DUPLICATE_SECONDS = 30


class Ended(Exception):
    """An error that ends the job on all nodes, with its message."""


@dataclasses.dataclass(eq=False)
class Member:
    link: Channel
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
    """The launchers that hold a link.

    A thread reads each link into one inbox, and `receive` alone acts on the messages.
    """

    def __init__(self, cluster: Cluster, own: Channel, hello: Message) -> None:
        self.started_at: float | None = None
        """When the job first started."""
        self._cluster = cluster
        self._inbox: queue.SimpleQueue[tuple[Channel, Message]] = queue.SimpleQueue()
        self._members: dict[Channel, Member] = {}
        # A node that has rebooted may greet before its old link has been silent for long enough.
        # Its *claim* waits until that link is lost, or proves to be alive.
        self._claims: dict[Channel, Member] = {}
        # Queued before anyone can connect, so that a duplicate job cannot take node 0's place.
        self._inbox.put((own, {"kind": "hello", **hello}))
        spawn(self._read, own, math.inf)
        self._listener: Listener | None = None

    def listen(self, server: socket.socket, context: ssl.SSLContext) -> None:
        self._listener = Listener(server, context, lambda x: self._read(x, self._cluster.silence))

    def refusal(self) -> str | None:
        """Why to stop waiting for the first start, if a node with another secret came long ago."""
        return self._listener.overdue() if self._listener and self.started_at is None else None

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
                link.send("pong")
            if message["kind"] == "lost":
                self._claims.pop(link, None)
                link.close()
            elif message["kind"] == "hello":
                self._admit(link, message)
            if member := self._members.get(link):
                self._note(member, message)
                return member, message

    def _read(self, link: Channel, silence: float) -> None:
        for message in link.messages(silence):
            self._inbox.put((link, message))

    def _note(self, member: Member, message: Message) -> None:
        member.heard_at = time.monotonic()
        member.is_ready |= message["kind"] == "ready"
        if message["kind"] == "lost":
            if not self._cluster.is_elastic or member.node == 0:
                raise Ended(f"the launcher of {member} {message['how']}")
            self._members.pop(member.link).is_lost = True
        for claim in [own for own in self._claims.values() if own.node == member.node]:
            if member.is_lost:
                self._members[claim.link] = self._claims.pop(claim.link)
                break
            if member.heard_at > claim.heard_at + 2 * PING_SECONDS:
                self._refuse_duplicate(self._claims.pop(claim.link))

    def _admit(self, link: Channel, hello: Message) -> None:
        if hello.get("identity") != self._cluster.identity:
            return link.send(
                "error",
                text=f"the coordinator belongs to another job. {OWN_PORT} If it is this job's, "
                "give all nodes the same script name, arguments and --nodes, or the same "
                "DPJAX_JOB_ID.",
            )
        if self._cluster.is_elastic and hello["devices"] != self._cluster.devices:
            # Admitted, it would end a job that can go on without it.
            counts = f"{hello['devices']} devices each, and node 0's {self._cluster.devices}"
            text = f"this node's processes have {counts}. Set --devices-per-process."
            return link.send("error", text=text)
        member = Member(link, hello["node"], hello["host"], hello["workers"])
        if all(other.node != member.node for other in self._members.values()):
            self._members[link] = member
        elif self._cluster.is_elastic and member.node:
            self._claims[link] = member
        else:
            self._refuse_duplicate(member)

    def _refuse_duplicate(self, member: Member) -> None:
        text = f"two launchers claim to be node {member.node}. Check --node-rank. {OWN_PORT}"
        member.link.send("error", text=text)
        if self.started_at is None or time.monotonic() < self.started_at + _DUPLICATE_SECONDS:
            raise Ended(text)

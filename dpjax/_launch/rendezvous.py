"""The launchers' rendezvous: how a job's nodes agree to start, end and restart.

Each *node* (host) runs one `dpjax run`, its *launcher*, which sees only its own workers. Yet ranks
are numbered over all nodes, and one failure must end or restart them all. So node 0 also runs a
*rendezvous server* that makes these decisions. Every launcher, node 0's included, holds a socket to
it, its *link*, and they exchange lines of JSON:

    launcher: hello {identity, node, workers, host}
    server:   start {first, size, port, token}   once all have joined; `first` is its lowest rank
    launcher: result {fault, final}              how its workers ended; `final` forbids a restart
    server:   end {fault, again}                 at the first failure, or when all have reported
    launcher: ready                              if `again`; the server then sends the next start
    server:   error {text}                       to a launcher that it does not admit

The workers then have a rendezvous of their own, in `_runtime/rendezvous.py`.
"""

import contextlib
import dataclasses
import errno
import json
import queue
import secrets
import socket
import time
from collections.abc import Callable
from typing import Any

from dpjax._launch import network
from dpjax._launch.faults import PREEMPTED, Fault, spawn
from dpjax._launch.job import startup_timeout

Message = dict[str, Any]
# If two jobs with the same command and port start within this time, their nodes may have been
# mixed up, so both are ended. After it, only the newcomer is refused.
_DUPLICATE_SECONDS = 30
_OWN_PORT = "Give each job its own port in --coordinator."


@dataclasses.dataclass(frozen=True)
class Cluster:
    """The job as one launcher's command line describes it. `node` is that launcher's number."""

    nodes: int
    node: int
    host: str
    port: int
    identity: str
    max_restarts: int
    timeout: float


def send(link: socket.socket, kind: str, **fields: Any) -> None:
    with contextlib.suppress(OSError):  # `read` reports a lost link.
        link.sendall(json.dumps({"kind": kind, **fields}).encode() + b"\n")


def read(link: socket.socket, deliver: Callable[[Message], None]) -> None:
    """Delivers each message, and then "lost" when the link closes or carries anything else."""
    with contextlib.suppress(OSError, ValueError, TypeError), link.makefile("rb") as lines:
        while line := lines.readline(1 << 20):
            deliver({"kind": "unknown", **json.loads(line)})
    deliver({"kind": "lost"})


def connect(cluster: Cluster, workers: int) -> socket.socket:
    """This launcher's link to the rendezvous server, which node 0 starts here."""
    hello = {"identity": cluster.identity, "node": cluster.node, "workers": workers}
    hello["host"] = socket.gethostname()
    address = network.join_address(cluster.host, cluster.port)
    if cluster.node == 0:
        try:
            server = network.listen(cluster.host, cluster.port) if cluster.nodes > 1 else None
        except OSError as error:
            advice = "Name an address of node 0 in --coordinator."
            if error.errno == errno.EADDRINUSE:
                advice = _OWN_PORT
                # A duplicate of this job may hold the port and have admitted our other nodes.
                # Greeting it as a second node 0 makes it end too.
                with contextlib.suppress(OSError):
                    _greet(cluster, hello).close()
            raise RuntimeError(f"cannot listen on {address}: {error.strerror}. {advice}") from None
        link, theirs = socket.socketpair()
        spawn(RendezvousServer(cluster, server, theirs, hello).serve)
        return link
    network.route_to(cluster.host)  # Fails at once if the host is unreachable.
    deadline = time.monotonic() + startup_timeout(cluster.timeout)
    while True:
        try:
            return _greet(cluster, hello)
        except OSError as error:
            if time.monotonic() > deadline:
                raise RuntimeError(
                    f"node 0 did not answer at {address} ({error}). Start it with --node-rank "
                    "0, and check that no firewall blocks the port."
                ) from None
            time.sleep(0.1)


def _greet(cluster: Cluster, hello: Message) -> socket.socket:
    link = socket.create_connection((cluster.host, cluster.port), timeout=3)
    link.settimeout(None)
    send(link, "hello", **hello)
    return link


class _Ended(Exception):
    """Ends the job on all nodes, with this message."""


class RendezvousServer:
    """A thread reads each link into one inbox, and `serve` alone acts on the messages."""

    def __init__(
        self, cluster: Cluster, server: socket.socket | None, own: socket.socket, hello: Message
    ) -> None:
        self.cluster, self.started_at = cluster, time.monotonic()
        self.inbox: queue.SimpleQueue[tuple[socket.socket, Message]] = queue.SimpleQueue()
        self.members: dict[socket.socket, Message] = {}
        # Queued before anyone can connect, so that a duplicate job cannot take node 0's place.
        self.inbox.put((own, {"kind": "hello", **hello}))
        self.read_from(own)
        if server:
            spawn(self.accept, server)

    def accept(self, server: socket.socket) -> None:
        while True:
            self.read_from(server.accept()[0])

    def read_from(self, link: socket.socket) -> None:
        spawn(read, link, lambda message: self.inbox.put((link, message)))

    def serve(self) -> None:
        try:
            self.gather("hello")
            self.started_at = time.monotonic()
            for restarts_left in range(self.cluster.max_restarts, -1, -1):
                self.start()
                fault, final = self.outcome()
                again = fault.status not in (0, PREEMPTED) and not final and restarts_left > 0
                self.broadcast("end", fault=fault, again=again)
                if not again:
                    return
                self.gather("ready")
        except Exception as error:  # Even after a bug here, the launchers must not wait for ever.
            crashed = f"node 0's launcher failed: {error!r}"
            text = str(error) if isinstance(error, _Ended) else crashed
            self.broadcast("end", fault=Fault(1, text), again=False)

    def broadcast(self, kind: str, **fields: Any) -> None:
        # Node 0 is told last, because the server dies when that launcher exits.
        for link in sorted(self.members, key=lambda link: -self.members[link]["node"]):
            send(link, kind, **fields)

    def receive(self, timeout: float | None = None) -> tuple[int, Message]:
        """The next message from a member, with its node."""
        while True:
            link, message = self.inbox.get(timeout=timeout)
            if link not in self.members and not self.admit(link, message):
                link.close()
                continue
            member = self.members[link]
            if message["kind"] == "lost":
                raise _Ended(f"the launcher of node {member['node']} on {member['host']} is gone")
            return member["node"], message

    def admit(self, link: socket.socket, hello: Message) -> bool:
        if hello.get("identity") != self.cluster.identity:
            text = (
                f"the coordinator belongs to another job. {_OWN_PORT} If it is this job's, give "
                "all nodes the same script name, arguments and --nodes, or the same DPJAX_JOB_ID."
            )
        elif any(member["node"] == hello["node"] for member in self.members.values()):
            text = f"two launchers claim to be node {hello['node']}. Check --node-rank. {_OWN_PORT}"
            just_started = time.monotonic() < self.started_at + _DUPLICATE_SECONDS
            if just_started or len(self.members) < self.cluster.nodes:
                send(link, "error", text=text)
                raise _Ended(text)
        else:
            self.members[link] = hello
            return True
        send(link, "error", text=text)
        return False

    def gather(self, kind: str) -> None:
        """Waits until every node has sent a message of this kind."""
        missing = set(range(self.cluster.nodes))
        wait = startup_timeout(self.cluster.timeout)
        while missing:
            try:
                node, message = self.receive(wait)
            except queue.Empty:
                raise _Ended(
                    f"nodes {sorted(missing)} did not join within {wait:g} s. Start each with the "
                    "same --nodes and --coordinator, and its own --node-rank."
                ) from None
            if message["kind"] == kind:
                missing.discard(node)

    def start(self) -> None:
        members = sorted(self.members.items(), key=lambda item: item[1]["node"])
        size, first = sum(member["workers"] for _, member in members), 0
        shared = {"port": network.free_port(self.cluster.host), "token": secrets.token_hex(16)}
        for link, member in members:
            send(link, "start", first=first, size=size, **shared)
            first += member["workers"]

    def outcome(self) -> tuple[Fault, bool]:
        """The first failure, or else what all nodes ended with, and whether it is final."""
        results: dict[int, Fault] = {}
        while len(results) < self.cluster.nodes:
            node, message = self.receive()
            results[node] = Fault(*message["fault"])
            if results[node].status not in (0, PREEMPTED):
                return results[node], message["final"]
        return max(results.values()), True

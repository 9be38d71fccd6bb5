"""How the launchers of a job's nodes agree to start, end and restart.

Node 0 runs the hub, and every launcher, its own too, exchanges lines of JSON with it:

    launcher: hello {identity, node, workers, host}, ready, result {fault, final}
    hub:      start {first, size, port, token}, end {fault, again}, error {text}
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
from dpjax._launch.faults import PREEMPTED, Fault
from dpjax._launch.waiting import patience, spawn

Message = dict[str, Any]
# Two identical commands that start within this time cannot be told apart, so both are ended.
_RIVAL_SECONDS = 30
_OWN_PORT = "Give each job its own port in --coordinator."


@dataclasses.dataclass(frozen=True)
class Cluster:
    nodes: int
    node: int
    host: str
    port: int
    identity: str
    max_restarts: int
    timeout: float


def send(link: socket.socket, kind: str, **fields: Any) -> None:
    with contextlib.suppress(OSError):  # The reader reports a lost link.
        link.sendall(json.dumps({"kind": kind, **fields}).encode() + b"\n")


def read(link: socket.socket, deliver: Callable[[Message], None]) -> None:
    with contextlib.suppress(OSError, ValueError, TypeError), link.makefile("rb") as lines:
        while line := lines.readline(1 << 20):
            deliver({"kind": "unknown", **json.loads(line)})
    deliver({"kind": "lost"})


def connect(cluster: Cluster, workers: int) -> socket.socket:
    """This launcher's link to the hub, which node 0 starts."""
    hello = {"identity": cluster.identity, "node": cluster.node, "workers": workers}
    hello["host"] = socket.gethostname()
    address = network.join_address(cluster.host, cluster.port)
    if cluster.node == 0:
        try:
            server = network.listen(cluster.host, cluster.port) if cluster.nodes > 1 else None
        except OSError as error:
            in_use = error.errno == errno.EADDRINUSE
            if in_use:  # If that is our twin, it must know: it may have taken our other nodes.
                with contextlib.suppress(OSError), _dial(cluster) as twin:
                    send(twin, "hello", **hello)
            advice = _OWN_PORT if in_use else "Name an address of node 0 in --coordinator."
            raise RuntimeError(f"cannot listen on {address}: {error.strerror}. {advice}") from None
        link, theirs = socket.socketpair()
        spawn(RendezvousServer(cluster, server, theirs, hello).serve)
    else:
        network.route_to(cluster.host)
        deadline = time.monotonic() + patience(cluster.timeout)
        while True:
            try:
                link = _dial(cluster)
                break
            except OSError as error:
                if time.monotonic() > deadline:
                    raise RuntimeError(
                        f"node 0 did not answer at {address} ({error}). Start it with --node-rank "
                        "0, and check that no firewall blocks the port."
                    ) from None
                time.sleep(0.1)
        send(link, "hello", **hello)
    return link


def _dial(cluster: Cluster) -> socket.socket:
    link = socket.create_connection((cluster.host, cluster.port), timeout=3)
    link.settimeout(None)
    return link


class _Ended(Exception):
    pass


class RendezvousServer:
    def __init__(
        self, cluster: Cluster, server: socket.socket | None, own: socket.socket, hello: Message
    ) -> None:
        self.cluster, self.born = cluster, time.monotonic()
        self.inbox: queue.SimpleQueue[tuple[socket.socket, Message]] = queue.SimpleQueue()
        self.members: dict[socket.socket, Message] = {}
        # Before anyone can connect: a twin must not take node 0's place.
        self.inbox.put((own, {"kind": "hello", **hello}))
        self.attend(own)
        if server:
            spawn(self.accept, server)

    def accept(self, server: socket.socket) -> None:
        while True:
            self.attend(server.accept()[0])

    def attend(self, link: socket.socket) -> None:
        spawn(read, link, lambda message: self.inbox.put((link, message)))

    def serve(self) -> None:
        try:
            self.gather("hello")
            for restarts_left in range(self.cluster.max_restarts, -1, -1):
                self.start()
                fault, final = self.outcome()
                again = fault.status not in (0, PREEMPTED) and not final and restarts_left > 0
                self.tell("end", fault=fault, again=again)
                if not again:
                    return
                self.gather("ready")
        except _Ended as reason:
            self.tell("end", fault=Fault(1, str(reason)), again=False)
        except Exception as error:  # The launchers would wait for ever.
            self.tell("end", fault=Fault(1, f"node 0's launcher failed: {error!r}"), again=False)

    def tell(self, kind: str, **fields: Any) -> None:
        # Node 0 hears last, because the hub ends with it.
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
            if (
                len(self.members) < self.cluster.nodes
                or time.monotonic() < self.born + _RIVAL_SECONDS
            ):
                send(link, "error", text=text)
                raise _Ended(text)
        else:
            self.members[link] = hello
            return True
        send(link, "error", text=text)
        return False

    def gather(self, kind: str) -> None:
        missing = set(range(self.cluster.nodes))
        wait = patience(self.cluster.timeout)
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
        self.born = time.monotonic() if kind == "hello" else self.born

    def start(self) -> None:
        members = sorted(self.members.items(), key=lambda item: item[1]["node"])
        size, first = sum(member["workers"] for _, member in members), 0
        shared = {"port": network.free_port(self.cluster.host), "token": secrets.token_hex(16)}
        for link, member in members:
            send(link, "start", first=first, size=size, **shared)
            first += member["workers"]

    def outcome(self) -> tuple[Fault, bool]:
        """The first failure, or what all nodes ended with."""
        results: dict[int, Fault] = {}
        while len(results) < self.cluster.nodes:
            node, message = self.receive()
            results[node] = Fault(*message["fault"])
            if results[node].status not in (0, PREEMPTED):
                return results[node], message["final"]
        return max(results.values()), True

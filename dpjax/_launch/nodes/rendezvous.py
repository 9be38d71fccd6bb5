"""The launchers' rendezvous: how a job's nodes agree to start, end and restart.

Each *node* (host) runs one `dpjax run`, its *launcher*, which sees only its own workers. Yet ranks
are numbered over all nodes, and one failure must end or restart them all. So node 0 also runs a
*rendezvous server* that makes these decisions (`server.py`). Every launcher, node 0's included,
holds a socket to it, its *link*, and they exchange lines of JSON:

    launcher: hello {identity, node, workers, devices, host}
    server:   start {first, size, port, token}   `first` is its lowest rank
    launcher: result {fault, final, token}       how its workers ended; if `final`, it is leaving
    server:   end {fault, again}                 at the first failure, or when all have reported
    launcher: ready                              if `again`; the server then sends the next start
    server:   error {text}                       to a launcher that it does not admit
    server:   notice {text}                      to be printed

An *elastic* job runs on whichever nodes are there. Its links also carry:

    launcher: ping, and server: pong             so that each notices when the other falls silent
    server:   grow                               to node 0: have the job save, for a node is waiting

The workers then have a rendezvous of their own, in `_runtime/rendezvous.py`.
"""

import contextlib
import errno
import socket
import time
from collections.abc import Callable
from typing import Any

from dpjax._launch import network
from dpjax._launch.faults import say, spawn
from dpjax._launch.job import startup_timeout
from dpjax._launch.nodes.messages import OWN_PORT, PING_SECONDS, Cluster, Message, read, send
from dpjax._launch.nodes.server import RendezvousServer

_GONE = "the launcher of node 0 is gone, or something else listens at --coordinator"
_QUIET_SECONDS = 15.0  # Before a launcher says what it is waiting for.


class Link:
    """One launcher's end. In an elastic job it delivers "rejoining" and mends itself when lost."""

    def __init__(self, cluster: Cluster, workers: int, deliver: Callable[[Message], None]) -> None:
        self._cluster, self._workers, self._deliver = cluster, workers, deliver
        self._socket = connect(cluster, workers)
        self._heard_at, self._is_linked = time.monotonic(), False
        spawn(self._listen)
        if cluster.is_elastic and cluster.node:
            spawn(self._ping)

    def send(self, kind: str, **fields: Any) -> None:
        send(self._socket, kind, **fields)

    def _ping(self) -> None:
        while True:
            self.send("ping")
            time.sleep(PING_SECONDS)

    def _listen(self) -> None:
        read(self._socket, self._receive)
        while self._cluster.is_elastic and self._cluster.node and self._rejoin():
            read(self._socket, self._receive)
        self._deliver({"kind": "error", "text": _GONE})

    def _receive(self, message: Message) -> None:
        if message["kind"] != "lost":
            self._heard_at, self._is_linked = time.monotonic(), True
        if message["kind"] not in ("lost", "pong"):
            self._deliver(message)

    def _rejoin(self) -> bool:
        """Whether node 0 has taken a new link, within the timeout."""
        self._socket.close()
        if self._is_linked:
            self._deliver({"kind": "rejoining"})
            # From now: it may be this node that was frozen, and for any time.
            self._heard_at, self._is_linked = time.monotonic(), False
        while time.monotonic() < self._heard_at + startup_timeout(self._cluster.timeout):
            time.sleep(PING_SECONDS)
            try:
                self._socket = _greet(self._cluster, _hello(self._cluster, self._workers))
                return True
            except ConnectionRefusedError:  # Its host is up, and the job is over.
                break
            except OSError:
                continue
        return False


def connect(cluster: Cluster, workers: int) -> socket.socket:
    """A socket to the rendezvous server, which node 0 starts here."""
    hello, address = _hello(cluster, workers), network.join_address(cluster.host, cluster.port)
    if cluster.node == 0:
        try:
            server = network.listen(cluster.host, cluster.port) if cluster.nodes > 1 else None
        except OSError as error:
            advice = "Name an address of node 0 in --coordinator."
            if error.errno == errno.EADDRINUSE:
                advice = OWN_PORT
                # A duplicate of this job may hold the port and have admitted our other nodes.
                # Greeting it as a second node 0 makes it end too.
                with contextlib.suppress(OSError):
                    _greet(cluster, hello).close()
            raise RuntimeError(f"cannot listen on {address}: {error.strerror}. {advice}") from None
        link, theirs = socket.socketpair()
        spawn(RendezvousServer(cluster, server, theirs, hello).serve)
        return link
    deadline = time.monotonic() + startup_timeout(cluster.timeout)
    network.await_route(cluster.host, startup_timeout(cluster.timeout))
    tell_at = time.monotonic() + _QUIET_SECONDS
    while True:
        try:
            return _greet(cluster, hello)
        except OSError as error:
            if time.monotonic() > deadline:
                raise RuntimeError(
                    f"node 0 did not answer at {address} ({error}). Start it with --node-rank "
                    "0, and check that no firewall blocks the port. Or the job has already ended."
                ) from None
            if time.monotonic() > tell_at:
                say(f"waiting up to {deadline - tell_at:.0f} s more for node 0 at {address}")
                tell_at = float("inf")
            time.sleep(0.1)


def _hello(cluster: Cluster, workers: int) -> Message:
    place = {"identity": cluster.identity, "node": cluster.node}
    return place | {"workers": workers, "devices": cluster.devices, "host": socket.gethostname()}


def _greet(cluster: Cluster, hello: Message) -> socket.socket:
    link = socket.create_connection((cluster.host, cluster.port), timeout=3)
    send(link, "hello", **hello)
    link.settimeout(cluster.silence)
    return link

"""The launchers' rendezvous: how a job's nodes agree to start, end and restart.

Each *node* (host) runs one `dpjax run`, its *launcher*, which sees only its own workers. Yet ranks
are numbered over all nodes, and one failure must end or restart them all. So node 0 also runs a
*rendezvous server* that makes these decisions (`server.py`). Every launcher, node 0's included,
holds a channel to it (see `channel.py`), its *link*, with these messages:

    launcher: hello {identity, node, workers, devices, host}
    server:   start {first, size, port, token}   `first` is its lowest rank
    launcher: result {fault, final, token}       how its workers ended; if `final`, it is leaving
    server:   end {fault, again}                 at the first failure, or when all have reported
    launcher: ready                              if `again`; the server then sends the next start
    server:   error {text}                       to a launcher that it does not admit
    server:   notice {text}                      to be printed
    launcher: ping, and server: pong             so that each notices when the other falls silent

An *elastic* job runs on whichever nodes are there. Its links also carry:

    server:   grow                               to node 0: have the job save, for a node is waiting

The workers then meet by themselves, as under any launcher: see `gate.py`.
"""

import contextlib
import functools
import math
import socket
import time
from collections.abc import Callable
from typing import Any

from dpjax._launch import channel, secret
from dpjax._launch.channel import Channel, Message
from dpjax._launch.credentials import Credentials
from dpjax._launch.faults import spawn
from dpjax._launch.job import startup_timeout
from dpjax._launch.nodes.cluster import OWN_PORT, PING_SECONDS, Cluster
from dpjax._launch.nodes.members import Members
from dpjax._launch.nodes.server import RendezvousServer


class Link:
    """One launcher's end of its link.

    In an elastic job it delivers "rejoining" and mends itself when lost.
    """

    def __init__(self, cluster: Cluster, workers: int, deliver: Callable[[Message], None]) -> None:
        self._cluster, self._deliver = cluster, deliver
        self._hello: Message = {
            "identity": cluster.identity,
            "node": cluster.node,
            "workers": workers,
            "devices": cluster.devices,
            "host": socket.gethostname(),
        }
        self._channel = self._join() if cluster.node else self._start_server()
        self._heard_at, self._is_linked = time.monotonic(), False
        spawn(self._listen)
        if cluster.node:
            spawn(self._ping)

    def send(self, kind: str, **fields: Any) -> None:
        self._channel.send(kind, **fields)

    @functools.cached_property
    def _credentials(self) -> Credentials:
        return Credentials(secret.find())

    def _start_server(self) -> Channel:
        cluster = self._cluster
        ours, theirs = map(Channel, socket.socketpair())
        members = Members(cluster, theirs, self._hello)
        if cluster.nodes > 1:
            context = self._credentials.server
            try:
                members.listen(channel.listen(cluster.host, cluster.port, OWN_PORT), context)
            except RuntimeError:
                # A duplicate of this job may hold the port and have admitted our other nodes.
                # Greeting it as a second node 0 makes it end too.
                with contextlib.suppress(OSError, RuntimeError):
                    self._greet().close()
                raise
        spawn(RendezvousServer(cluster, members).serve)
        return ours

    def _join(self) -> Channel:
        cluster, limit = self._cluster, startup_timeout(self._cluster.timeout)
        context = self._credentials.client
        link = channel.await_answer("node 0", cluster.host, cluster.port, context, limit)
        link.send("hello", **self._hello)
        return link

    def _greet(self) -> Channel:
        link = channel.dial(self._cluster.host, self._cluster.port, self._credentials.client)
        link.send("hello", **self._hello)
        return link

    def _ping(self) -> None:
        while True:
            self.send("ping")
            time.sleep(self._cluster.ping_seconds)

    def _listen(self) -> None:
        how = self._read()
        while self._cluster.is_elastic and self._cluster.node and self._rejoin():
            how = self._read()
        self._deliver({"kind": "error", "text": f"the launcher of node 0 {how}"})

    def _read(self) -> str:
        """Delivers messages until the link is lost, and returns how it was lost."""
        silence = self._cluster.silence if self._cluster.node else math.inf
        for message in self._channel.messages(silence):
            if message["kind"] != "lost":
                self._heard_at, self._is_linked = time.monotonic(), True
            if message["kind"] not in ("lost", "pong"):
                self._deliver(message)
        return message["how"]

    def _rejoin(self) -> bool:
        """Whether node 0 has taken a new link, within the timeout."""
        self._channel.close()
        if self._is_linked:
            self._deliver({"kind": "rejoining"})
            # From now: it may be this node that was frozen, and for any time.
            self._heard_at, self._is_linked = time.monotonic(), False
        while time.monotonic() < self._heard_at + startup_timeout(self._cluster.timeout):
            time.sleep(PING_SECONDS)
            try:
                self._channel = self._greet()
                return True
            except (ConnectionRefusedError, RuntimeError):  # Its host is up, and the job is over.
                break
            except OSError:
                continue
        return False

"""Channels: lines of JSON between two processes that have proved that they know the job's secret.

Mutual TLS does the proving, so no byte of a stranger's reaches the JSON parser.
"""

import contextlib
import errno
import json
import os
import select
import socket
import ssl
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

from dpjax._launch import network, secret
from dpjax._launch.faults import say, spawn

Message = dict[str, Any]
QUIET_SECONDS = 15.0
"""How long a process waits before it says what it is waiting for."""
# A job that has turned away another secret, and is still incomplete after this time, was most
# likely waiting for that very process.
_PATIENCE_SECONDS = 40.0
_HANDSHAKE_SECONDS = _SEND_SECONDS = 10.0
_TICK_SECONDS = 0.5
_MOST_HANDSHAKES = 256  # At once, so that strangers cannot use up this process's threads or files.
_MOST_REFUSALS = 8  # Only so many are reported, so that strangers cannot fill the log.


class Channel:
    """One end of a connection that carries JSON messages. One thread may read while others send."""

    def __init__(self, link: socket.socket) -> None:
        self._link = link
        self._lock = threading.Lock()  # OpenSSL cannot read and write a connection at once.

    def send(self, kind: str, **fields: Any) -> None:
        """Sends a message. It never raises: the reader learns that the channel is lost."""
        line = json.dumps({"kind": kind, **fields}).encode() + b"\n"
        with self._lock:
            try:
                self._link.settimeout(_SEND_SECONDS)
                self._link.sendall(line)
            except TimeoutError:
                self._link.close()  # Half a line may have been sent.
            except OSError:
                pass

    def messages(self, silence: float) -> Iterator[Message]:
        """Each message, and then "lost": when it closes, or nothing comes for `silence` seconds."""
        unfinished, how = b"", "is gone"
        try:
            while data := self._receive(silence):
                *lines, unfinished = (unfinished + data).split(b"\n")
                yield from map(json.loads, lines)
        except TimeoutError:
            how = f"has been silent for {silence:g} s"
        except OSError:
            pass
        yield {"kind": "lost", "how": how}

    def is_local(self) -> bool:
        """Whether the other end has an address of this host."""
        with contextlib.suppress(OSError):
            peer = self._link.getpeername()[0]
            return network.is_loopback(peer) or peer == self._link.getsockname()[0]
        return False

    def close(self) -> None:
        with self._lock:
            self._link.close()

    def _receive(self, silence: float) -> bytes:
        # Ticks are counted, not the clock, so that suspending the whole job is no silence.
        ticks = 0
        while ticks * _TICK_SECONDS < silence:
            with self._lock:
                self._link.setblocking(False)
                with contextlib.suppress(BlockingIOError, ssl.SSLWantReadError):
                    return self._link.recv(1 << 16)
                (readable := select.poll()).register(self._link, select.POLLIN)
            if not readable.poll(1000 * _TICK_SECONDS):
                ticks += 1
        raise TimeoutError


class Listener:
    """Calls `admit`, in a thread of its own, with each channel that a process of the job opens."""

    def __init__(
        self, server: socket.socket, context: ssl.SSLContext, admit: Callable[[Channel], None]
    ) -> None:
        self._server, self._context, self._admit = server, context, admit
        self._handshakes = threading.Semaphore(_MOST_HANDSHAKES)
        self._refused: dict[str, float] = {}
        """For each address that was turned away and has not joined since, when that happened."""
        spawn(self._accept)

    def overdue(self) -> str | None:
        """Why a job that is still incomplete should stop waiting, if it should."""
        for address, when in self._refused.copy().items():
            if time.monotonic() > when + _PATIENCE_SECONDS:
                return _refusal(address)
        return None

    def close(self) -> None:
        with self._server, contextlib.suppress(OSError):
            self._server.shutdown(socket.SHUT_RDWR)  # It wakes the thread that accepts.

    def _accept(self) -> None:
        while self._server.fileno() >= 0:
            self._handshakes.acquire()
            try:
                link, address = self._server.accept()
            except OSError:  # Such as too many open files, which may pass.
                self._handshakes.release()
                time.sleep(_TICK_SECONDS)
            else:
                spawn(self._authenticate, link, address[0])

    def _authenticate(self, link: socket.socket, address: str) -> None:
        try:
            link.settimeout(_HANDSHAKE_SECONDS)
            link = self._context.wrap_socket(_without_delay(link), server_side=True)
        except OSError as error:
            # The peer knows an authority of our name, and another key. A port scanner does not.
            is_dpjax = getattr(error, "reason", "") == "TLSV1_ALERT_DECRYPT_ERROR"
            if is_dpjax and address not in self._refused and len(self._refused) < _MOST_REFUSALS:
                self._refused[address] = time.monotonic()
                say(_refusal(address))
            return link.close()
        finally:
            self._handshakes.release()
        self._refused.pop(address, None)
        self._admit(Channel(link))


def listen(host: str, port: int, advice: str) -> socket.socket:
    """A socket for a `Listener`. `advice` says how a job gets a port of its own."""
    try:
        return network.listen(host, port)
    except OSError as error:
        is_taken = error.errno == errno.EADDRINUSE
        advice = advice if is_taken else "Name an address of this host as the coordinator."
        address = network.join_address(host, port)
        raise RuntimeError(f"cannot listen on {address}: {error.strerror}. {advice}") from None


def dial(host: str, port: int, context: ssl.SSLContext) -> Channel:
    """Makes one attempt to open a channel.

    A retry may get past an `OSError`, but not a `RuntimeError`.
    """
    address = network.join_address(host, port)
    link = _without_delay(socket.create_connection((host, port), timeout=3))
    link.settimeout(_HANDSHAKE_SECONDS)
    try:
        return Channel(context.wrap_socket(link))
    except ssl.SSLCertVerificationError:
        raise RuntimeError(
            f"the job at {address} has another secret than this process on "
            f"{socket.gethostname()}. {secret.ADVICE}"
        ) from None
    except ssl.SSLError as error:
        if error.reason == "WRONG_VERSION_NUMBER":
            raise RuntimeError(f"something else listens at the coordinator, {address}") from None
        raise


def await_route(host: str, limit: float) -> None:
    """Raises if there is no route to `host`.

    On Kubernetes it waits first, since only a started pod's name resolves.
    """
    start, has_told = time.monotonic(), False
    while True:
        try:
            network.route_to(host)
            return
        except RuntimeError:
            waited = time.monotonic() - start
            if waited > limit or "KUBERNETES_SERVICE_HOST" not in os.environ:
                raise
            if waited > QUIET_SECONDS and not has_told:
                say(f"waiting up to {limit - waited:.0f} s more for the pod {host} to start")
                has_told = True
            time.sleep(1)


def await_answer(who: str, host: str, port: int, context: ssl.SSLContext, limit: float) -> Channel:
    """Dials until `who` answers. After `limit` seconds it raises `TimeoutError`."""
    address, start, has_told = network.join_address(host, port), time.monotonic(), False
    await_route(host, limit)
    while True:
        try:
            return dial(host, port, context)
        except OSError as error:
            waited = time.monotonic() - start
            if waited > limit:
                raise TimeoutError(
                    f"{who} did not answer at {address} within {limit:g} s ({error}). Check that "
                    "it has started on that host and not yet ended, and that no firewall blocks "
                    "the port."
                ) from None
            if waited > QUIET_SECONDS and not has_told:
                say(f"waiting up to {limit - waited:.0f} s more for {who} at {address}")
                has_told = True
            time.sleep(0.02 if waited < QUIET_SECONDS else _TICK_SECONDS)


def _refusal(address: str) -> str:
    return f"a process on {address} was turned away, as it has another secret. {secret.ADVICE}"


def _without_delay(link: socket.socket) -> socket.socket:
    """Sets TCP_NODELAY.

    Without it, a message that follows the handshake would wait 40 ms for an acknowledgement.
    """
    link.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
    return link

"""The gate: where the ranks of a job prove that they belong to it, before JAX connects them.

JAX's coordinator cannot say why it refuses a process, and before jax 0.11.2 it refuses none: one
with a rank that is taken ends the job. So the job's known address is not the coordinator's, but a
gate on rank 0. Each other rank opens a channel to it, and waits there until all have come:

    rank: hello {identity, rank, size, host}
    gate: start {host, port}    of JAX's coordinator; no host means the gate's
    gate: error {text}          to a rank that does not belong
    gate: late {text}           to all, if some rank does not come

The gate stays open while the job runs, to tell latecomers why they cannot join.
"""

import contextlib
import socket
import threading
import time

from dpjax._launch import channel, network
from dpjax._launch.channel import Channel, Message
from dpjax._launch.credentials import Credentials
from dpjax._launch.faults import name_ranks, say, spawn
from dpjax._launch.job import Job, startup_timeout

_OWN_PORT = "Give each job its own port with DPJAX_COORDINATOR=HOST:PORT."
_CALL_INIT = "every process must call dpjax.init() and be able to reach that address."
# The watchdog's limit comes first, since it can show where a missing rank of its own host is.
_GRACE_SECONDS = 2.0


def meet(job: Job, credentials: Credentials) -> tuple[str, int]:
    """The host and port for JAX's coordinator, which rank 0 must then start."""
    host, port = network.split_address(job.coordinator)
    limit = startup_timeout(job.timeout) + _GRACE_SECONDS
    if job.rank == 0:
        return _Gate(job, host, port, credentials).gather(limit)
    link = channel.await_answer("rank 0", host, port, credentials.client, limit)
    with contextlib.closing(link):
        link.send(
            "hello", identity=job.identity, rank=job.rank, size=job.size, host=socket.gethostname()
        )
        reply = next(link.messages(limit + _GRACE_SECONDS))
    if reply["kind"] == "start":
        return reply["host"] or host, reply["port"]
    if reply["kind"] == "late":
        raise TimeoutError(reply["text"])
    if reply["kind"] == "lost":
        raise RuntimeError(f"the job did not form, as rank 0 at {job.coordinator} {reply['how']}")
    raise RuntimeError(reply["text"])


class _Gate:
    def __init__(self, job: Job, host: str, port: int, credentials: Credentials) -> None:
        self._job, self._host = job, host
        self._waiting: dict[int, Channel] = {}
        self._is_formed, self._is_one_host = False, True
        self._changed = threading.Condition()
        server = channel.listen(host, port, _OWN_PORT)
        self._listener = channel.Listener(server, credentials.server, self._admit)

    def gather(self, limit: float) -> tuple[str, int]:
        with self._changed:
            self._await_ranks(limit)
            self._is_formed = True
        loopback = None
        if self._is_one_host and not network.is_loopback(self._host):
            loopback = "127.0.0.1"
            self._listener.close()  # A one-host job listens on loopback alone.
        host = loopback or self._host
        port = network.free_port(host)
        spawn(self._start_ranks, loopback, port)
        return host, port

    def _await_ranks(self, limit: float) -> None:
        start, has_told = time.monotonic(), False
        while not self._changed.wait_for(lambda: len(self._waiting) == self._job.size - 1, 0.5):
            missing = name_ranks([r for r in range(1, self._job.size) if r not in self._waiting])
            waited, refusal = time.monotonic() - start, self._listener.overdue()
            if refusal or waited > limit:
                text = f"{missing} did not join the job at {self._job.coordinator}"
                text += f" within {waited:.0f} s: {refusal or _CALL_INIT}"
                for link in self._waiting.values():
                    link.send("late", text=text)
                raise TimeoutError(text)
            if waited > channel.QUIET_SECONDS and not has_told:
                say(f"waiting up to {limit - waited:.0f} s more for {missing} to call dpjax.init()")
                has_told = True

    def _start_ranks(self, loopback: str | None, port: int) -> None:
        """Tells the waiting ranks to start, once the coordinator listens.

        gRPC would wait a second after it is refused.
        """
        network.await_listener(loopback or self._host, port)
        for link in self._waiting.values():
            link.send("start", host=loopback, port=port)

    def _admit(self, link: Channel) -> None:
        with contextlib.closing(link):
            messages = link.messages(2 * startup_timeout(self._job.timeout))
            if (hello := next(messages))["kind"] == "lost":
                return
            with self._changed:
                if text := self._objection(hello):
                    return link.send("error", text=text)
                self._waiting[hello["rank"]] = link
                # Containers on one host have one name, and proxies make any peer look local.
                self._is_one_host &= hello["host"] == socket.gethostname() and link.is_local()
                self._changed.notify()
            next(messages)  # Until it has been told to start, or has died and may come again.
            with self._changed:
                if not self._is_formed:
                    del self._waiting[hello["rank"]]

    def _objection(self, hello: Message) -> str | None:
        job = self._job
        if (hello.get("identity"), hello.get("size")) != (job.identity, job.size):
            return (
                f"two jobs have met at {job.coordinator}, or this process was told of another "
                f"number of processes than {job.size}. {_OWN_PORT}"
            )
        if hello["rank"] in self._waiting:
            return (
                f"the job at {job.coordinator} already has a rank {hello['rank']}. Give each "
                f"process its own rank. {_OWN_PORT}"
            )
        return None

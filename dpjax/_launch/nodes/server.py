"""The rendezvous server's decisions: when an attempt starts, on which nodes, and what follows it.

An *attempt* is one run of the workers. JAX cannot change the processes of a running job, so an
elastic job *resizes* by ending the attempt and starting another, which resumes from a checkpoint.
That uses up none of `--max-restarts`, which counts failures of the script.
"""

import secrets
import time
from typing import Any, NamedTuple

from dpjax._launch import network
from dpjax._launch.channel import QUIET_SECONDS
from dpjax._launch.faults import PREEMPTED, Fault, name_numbers
from dpjax._launch.job import startup_timeout
from dpjax._launch.nodes.cluster import PING_SECONDS, Cluster
from dpjax._launch.nodes.members import Ended, Member, Members

# How long the first attempt waits for a further node, once it could start.
_LATECOMER_SECONDS = 10.0
_GROWS = "a node is waiting. The job grows at its next step inside `with dpjax.Checkpoints`."


class _Result(NamedTuple):
    fault: Fault
    is_final: bool

    @property
    def has_failed(self) -> bool:
        return self.fault.status not in (0, PREEMPTED)


class RendezvousServer:
    def __init__(self, cluster: Cluster, members: Members) -> None:
        self._cluster, self._members = cluster, members
        self._restarts = 0
        # Of the current attempt:
        self._token, self._is_growing = "", False
        self._active: list[Member] = []
        self._results: dict[Member, _Result] = {}

    def serve(self) -> None:
        try:
            while True:
                self._gather()
                self._start()
                self._await_results()
                fault, again = self._outcome()
                self._broadcast("end", fault=fault, again=again)
                if again is None:
                    return
        except Exception as error:  # Even after a bug here, the launchers must not wait for ever.
            crashed = f"node 0's launcher failed: {error!r}"
            text = str(error) if isinstance(error, Ended) else crashed
            self._broadcast("end", fault=Fault(1, text), again=None)

    def _broadcast(self, kind: str, **fields: Any) -> None:
        # Node 0 is told last, because the server dies when that launcher exits.
        for member in reversed(self._members.present()):
            member.link.send(kind, **fields)

    def _gather(self) -> None:
        """Waits until enough nodes are ready, and none is still ending its workers."""
        cluster, most, since = self._cluster, 0, time.monotonic()
        least, limit = cluster.least or cluster.nodes, startup_timeout(cluster.timeout)
        is_first, has_told = self._members.started_at is None, False
        while True:
            present = self._members.present()
            ready = {member.node for member in present if member.is_ready}
            if len(ready) > most:
                most, since = len(ready), time.monotonic()
            can_start = len(ready) >= least and len(ready) == len(present)
            if can_start and (len(ready) == cluster.nodes or not is_first):
                return
            is_quiet = is_first and time.monotonic() < since + QUIET_SECONDS
            if len(present) < least and not (is_quiet or has_told):
                absent = self._missing({member.node for member in present})
                has_told, text = True, f"waiting up to {limit:g} s for {absent}"
                self._broadcast("notice", text=f"{text}, as the job needs {least} nodes")
            deadline = since + (min(limit, _LATECOMER_SECONDS) if can_start else limit)
            # The nodes of an elastic job may come at any time, so a refusal tells nothing of them.
            if not (can_start or cluster.is_elastic) and (refusal := self._members.refusal()):
                raise Ended(f"{self._missing(ready)} did not join: {refusal}")
            if time.monotonic() < deadline:
                self._members.receive(min(deadline, time.monotonic() + PING_SECONDS))
            elif can_start:
                return
            else:
                needed = f", and the job needs {least} nodes" if cluster.is_elastic else ""
                raise Ended(
                    f"{self._missing(ready)} did not join within {limit:g} s{needed}. Start each "
                    "with the same --nodes and --coordinator, and its own --node-rank."
                )

    def _missing(self, ready: set[int]) -> str:
        return name_numbers("node", sorted(set(range(self._cluster.nodes)) - ready))

    def _start(self) -> None:
        self._members.started_at = self._members.started_at or time.monotonic()
        self._active, self._results, self._is_growing = self._members.present(), {}, False
        self._token, port = secrets.token_hex(16), network.free_port(self._cluster.host)
        size, first = sum(member.workers for member in self._active), 0
        if self._cluster.is_elastic:
            nodes = name_numbers("node", [member.node for member in self._active])
            count = f"{len(self._active)} of {self._cluster.nodes}"
            self._broadcast("notice", text=f"running on {nodes} ({count})")
        for member in self._active:
            member.is_ready = False
            member.link.send("start", first=first, size=size, port=port, token=self._token)
            first += member.workers

    def _receive(self) -> None:
        received = self._members.receive()
        assert received
        member, message = received
        if message["kind"] == "result" and message["token"] == self._token:
            self._results.setdefault(member, _Result(Fault(*message["fault"]), message["final"]))

    def _failure(self) -> _Result | None:
        return next((result for result in self._results.values() if result.has_failed), None)

    def _await_results(self) -> None:
        """Waits until all nodes have reported, one has failed, or one is lost."""
        while not self._failure():
            running = [member for member in self._active if member not in self._results]
            if not running or any(member.is_lost for member in running):
                return
            if not self._is_growing and any(m.is_ready for m in self._members.present()):
                self._is_growing = True
                self._active[0].link.send("grow")
                self._broadcast("notice", text=_GROWS)
            self._receive()
        # Workers may notice that a node is gone before its link does. So before their failure
        # counts as the script's, every other node must be heard from, or be found lost.
        after = time.monotonic() + PING_SECONDS
        others = self._active[1:] if self._cluster.is_elastic else []
        while any(m.heard_at < after for m in others) and not any(m.is_lost for m in others):
            self._receive()

    def _outcome(self) -> tuple[Fault, str | None]:
        """How the attempt ended and, if another follows, what to say about that."""
        results, failure = self._results, self._failure()
        final = [member for member, result in results.items() if result.is_final]
        fault = failure.fault if failure else max((r.fault for r in results.values()), default=None)
        if fault and fault.status == 0 and len(results) == len(self._active):
            return fault, None
        if self._cluster.is_elastic and self._active[0] not in final:
            if final:
                return Fault(PREEMPTED, f"{final[0]} was told to stop"), "going on without it"
            if lost := [member for member in self._active if member.is_lost]:
                return Fault(PREEMPTED, f"{lost[0]} is lost"), "going on without it"
            if self._is_growing and not failure:
                return Fault(PREEMPTED, "a node has come"), "growing the job"
        if not failure or final or self._restarts == self._cluster.max_restarts:
            return fault if fault and fault.status else Fault(1, "a node is lost"), None
        self._restarts += 1
        return failure.fault, f"restart {self._restarts} of {self._cluster.max_restarts}"

"""Runs a node's workers until the job succeeds, or has no restarts left.

Three things can happen at any moment: a worker exits, the rendezvous server sends a message, or the
launcher gets a signal. Each becomes an *event* on one queue, so that one thread makes all
decisions. An *attempt* is one run of the workers, from the server's "start" to its "end". The
supervisor reports how its own workers ended, and the server decides for the whole job.

The first SIGTERM is passed on to the workers, which get time to save a checkpoint. Any other
signal, or a second SIGTERM, ends them within seconds.
"""

import queue
import signal
import socket
import tempfile
import time
from collections.abc import Sequence
from typing import NamedTuple

from dpjax._launch import network
from dpjax._launch.channel import Message
from dpjax._launch.faults import PREEMPTED, Fault, say
from dpjax._launch.job import Job
from dpjax._launch.nodes.client import Link
from dpjax._launch.nodes.cluster import SILENCE_SECONDS, Cluster
from dpjax._launch.resources import Share
from dpjax._launch.terminal import Terminal
from dpjax._launch.workers import Workers, started

_GRACE_SECONDS = 1.0  # For other workers to print their own errors before they are killed.
_INTERRUPT_SECONDS = 3.0  # For workers to exit after a signal, the grace period included.
_REPLY_SECONDS = SILENCE_SECONDS + 10  # For the server to answer the report of a failure.
_SAVE_SECONDS = 600.0  # The least time that workers get to save after a SIGTERM.
_Events = queue.SimpleQueue[Message]


class _Ending(NamedTuple):
    fault: Fault
    again: str | None = None
    """If another attempt follows, what to say about it."""


def run(command: Sequence[str], shares: Sequence[Share], cluster: Cluster) -> int:
    """Runs this node's workers through all attempts, and returns the job's exit status."""
    events = _Events()

    def on_signal(number: int, _: object = None) -> None:
        events.put({"kind": "signal", "number": number})

    def deliver(message: Message) -> None:
        if message["kind"] == "notice":
            say(message["text"])
        else:
            events.put(message)

    terminal = Terminal(on_closed=lambda: on_signal(signal.SIGPIPE))
    link = Link(cluster, len(shares), deliver)
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        # Under nohup, SIGHUP stays ignored.
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, on_signal)

    def attempt(start: Message) -> tuple[_Ending, str]:
        def on_exit(fault: Fault) -> None:
            events.put({"kind": "exit", "fault": fault, "token": start["token"]})

        with tempfile.TemporaryDirectory(prefix="dpjax-") as notes:
            address = network.join_address(cluster.host, start["port"])
            shared = (
                start["size"],
                address,
                start["token"],
                cluster.timeout,
                notes,
                cluster.is_elastic,
            )
            jobs = {Job(rank, *shared): share for rank, share in enumerate(shares, start["first"])}
            with started(command, jobs, terminal, on_exit) as workers:
                ending = _Attempt(workers, link, start["token"], cluster.timeout).supervise(events)
                stacks = workers.stacks(ending.fault.dump_ranks)
                # After a resize there are no errors to print, and a node that was dropped must
                # write nothing more.
                workers.wait(0 if ending.fault.status == PREEMPTED else _GRACE_SECONDS)
        return ending, stacks

    while True:
        if (event := events.get())["kind"] in ("exit", "grow"):  # Left over from the last attempt.
            continue
        ending, stacks = attempt(event) if event["kind"] == "start" else (_ending(event), "")
        if cluster.is_elastic and event.get("number") == signal.SIGTERM:
            # Between attempts there is nothing to save, so this is as good as a preemption.
            ending = _Ending(ending.fault._replace(status=PREEMPTED))
        if ending.fault.status:
            say(stacks + ending.fault.text)
        if ending.again is None:
            return ending.fault.status
        say(ending.again)
        if event["kind"] == "start":
            link.send("ready")


def _ending(event: Message) -> _Ending:
    """Why an event ends the attempt, and whether another follows."""
    if event["kind"] == "end":
        return _Ending(Fault(*event["fault"]), event["again"])
    if event["kind"] == "rejoining":
        return _Ending(Fault(PREEMPTED, "the link to node 0 is lost"), "joining the job again")
    if event["kind"] == "signal":
        name = signal.Signals(event["number"]).name
        return _Ending(
            Fault(128 + event["number"], f"the job got {name} on {socket.gethostname()}")
        )
    return _Ending(Fault(1, event["text"]))


class _Attempt:
    def __init__(self, workers: Workers, link: Link, token: str, timeout: float) -> None:
        self._workers, self._link, self._token, self._timeout = workers, link, token, timeout
        self._exits: list[Fault] = []
        self._result: Fault | None = None
        self._terminated: Fault | None = None
        self._deadline = float("inf")
        self._should_grow = False

    def supervise(self, events: _Events) -> _Ending:
        """Reports how this node's workers end. Returns how the job did, and whether it restarts."""
        while time.monotonic() < self._deadline:
            # Not before the script could save: SIGTERM would end it, and its work would be lost.
            if self._should_grow and self._workers.ask_to_save():
                self._should_grow = False
            try:
                event = events.get(timeout=0.2)
            except queue.Empty:
                continue
            if event["kind"] == "exit":
                if event["token"] == self._token:
                    self._on_exit(event["fault"])
            elif event["kind"] == "grow":
                self._should_grow = True
            elif event.get("number") == signal.SIGTERM and not self._terminated:
                self._terminated, self._should_grow = _ending(event).fault, False
                self._workers.send_signal(signal.SIGTERM)
                self._deadline = time.monotonic() + max(self._timeout, _SAVE_SECONDS)
            else:
                return self._end(event)
        # The server has not replied, or the workers have not saved in time.
        fault = self._result or self._terminated
        assert fault
        self._report(fault, final=True)
        return _Ending(fault)

    def _on_exit(self, fault: Fault) -> None:
        self._exits.append(fault)
        failed = fault.status not in (0, PREEMPTED)
        if self._result is None and (failed or len(self._exits) == len(self._workers.processes)):
            self._report(fault if failed else max(self._exits), final=bool(self._terminated))
            self._deadline = time.monotonic() + _REPLY_SECONDS if failed else float("inf")

    def _end(self, event: Message) -> _Ending:
        ending = _ending(event)
        if event["kind"] == "signal":
            self._workers.send_signal(event["number"])
            self._report(ending.fault, final=True)
            self._workers.wait(_INTERRUPT_SECONDS - _GRACE_SECONDS)
        return ending._replace(again=None) if self._terminated else ending

    def _report(self, fault: Fault, final: bool) -> None:
        if self._result is None:
            self._result = fault
            self._link.send("result", fault=fault, final=final, token=self._token)

"""Runs a node's workers until the job succeeds, or has no restarts left."""

import itertools
import queue
import signal
import socket
import sys
import tempfile
import time
from collections.abc import Sequence

from dpjax._launch import network, rendezvous
from dpjax._launch.faults import PREEMPTED, Fault
from dpjax._launch.job import Job
from dpjax._launch.rendezvous import Cluster, Message
from dpjax._launch.resources import Share
from dpjax._launch.waiting import spawn
from dpjax._launch.workers import Workers, explain_exit, started

_GRACE_SECONDS = 1.0
_INTERRUPT_SECONDS = 3.0
_REPLY_SECONDS = 10.0
_SAVE_SECONDS = 600.0


def run(command: Sequence[str], shares: Sequence[Share], cluster: Cluster) -> int:
    """Returns the job's exit status."""
    link = rendezvous.connect(cluster, len(shares))
    events: queue.SimpleQueue[Message] = queue.SimpleQueue()
    spawn(rendezvous.read, link, events.put)
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # nohup
            signal.signal(number, lambda n, _: events.put({"kind": "signal", "number": n}))
    for attempt in itertools.count(1):
        while (event := events.get())["kind"] == "exit":  # Of the last attempt's workers.
            pass
        if event["kind"] != "start":
            fault, again, stacks = *_ending(event), ""
        else:
            with tempfile.TemporaryDirectory(prefix="dpjax-") as notes:
                address = network.join_address(cluster.host, event["port"])
                shared = event["size"], address, event["token"], cluster.timeout, notes
                jobs = {Job(rank, *shared): s for rank, s in enumerate(shares, event["first"])}

                def on_exit(job: Job, status: int) -> None:
                    events.put({"kind": "exit", "fault": explain_exit(job, status)})

                with started(command, jobs, on_exit) as workers:
                    fault, again = _attend(workers, len(jobs), events, link, cluster.timeout)
                    stacks = workers.stacks(fault.unseen)
                    workers.wait(_GRACE_SECONDS)  # Peers that fail alike get to say so.
        if fault.status:
            print(f"{stacks}dpjax: {fault.text}", file=sys.stderr)
        if not again:
            break
        print(f"dpjax: restart {attempt} of {cluster.max_restarts}", file=sys.stderr)
        rendezvous.send(link, "ready")
    return fault.status


def _ending(event: Message) -> tuple[Fault, bool]:
    """Why an event ends the attempt, and whether another follows."""
    if event["kind"] == "end":
        return Fault(*event["fault"]), event["again"]
    if event["kind"] == "signal":
        name = signal.Signals(event["number"]).name
        return Fault(128 + event["number"], f"the job got {name} on {socket.gethostname()}"), False
    lost = "the launcher of node 0 is gone, or something else listens at --coordinator"
    return Fault(1, event.get("text", lost)), False


def _attend(
    workers: Workers,
    count: int,
    events: queue.SimpleQueue[Message],
    link: socket.socket,
    timeout: float,
) -> tuple[Fault, bool]:
    """Tells the hub how this node's workers ended, and returns how the job did."""
    exits: list[Fault] = []
    terminated = result = deadline = None
    while True:
        try:
            event = events.get(timeout=deadline and max(0, deadline - time.monotonic()))
        except queue.Empty:
            fault = result or terminated
            assert fault
            rendezvous.send(link, "result", fault=fault, final=True)
            return fault, False
        if event["kind"] == "exit":
            exits.append(event["fault"])
            failed = exits[-1].status not in (0, PREEMPTED)
            if result is None and (failed or len(exits) == count):
                result = exits[-1] if failed else max(exits)
                rendezvous.send(link, "result", fault=result, final=bool(terminated))
                deadline = time.monotonic() + _REPLY_SECONDS if failed else None
        elif event.get("number") == signal.SIGTERM and not terminated:
            terminated = _ending(event)[0]
            workers.send(signal.SIGTERM)
            deadline = time.monotonic() + max(timeout, _SAVE_SECONDS)
        else:
            fault, again = _ending(event)
            if event["kind"] == "signal":
                workers.send(event["number"])
                if result is None:
                    rendezvous.send(link, "result", fault=fault, final=True)
                workers.wait(_INTERRUPT_SECONDS - _GRACE_SECONDS)
            return fault, again and not terminated

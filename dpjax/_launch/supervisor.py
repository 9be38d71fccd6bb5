"""Runs a node's workers until the job succeeds, or has no restarts left.

Three things can happen at any moment: a worker exits, the rendezvous server sends a message, or the
launcher gets a signal. Each becomes an *event* on one queue, so that one thread makes all
decisions. An *attempt* is one run of the workers, from the server's "start" to its "end". The
supervisor reports how its own workers ended, and the server decides for the whole job.

The first SIGTERM is passed on to the workers, which get time to save a checkpoint. Any other
signal, or a second SIGTERM, ends the job within seconds.
"""

import itertools
import queue
import signal
import socket
import sys
import tempfile
import time
from collections.abc import Sequence

from dpjax._launch import network, rendezvous
from dpjax._launch.faults import PREEMPTED, Fault, spawn
from dpjax._launch.job import Job
from dpjax._launch.rendezvous import Cluster, Message
from dpjax._launch.resources import Share
from dpjax._launch.workers import Workers, started

_GRACE_SECONDS = 1.0  # For other workers to print their own errors before they are killed.
_INTERRUPT_SECONDS = 3.0  # For workers to exit after a signal, the grace period included.
_REPLY_SECONDS = 10.0  # For the rendezvous server to answer the report of a failure.
_SAVE_SECONDS = 600.0  # The least time that workers get to save after a SIGTERM.


def run(command: Sequence[str], shares: Sequence[Share], cluster: Cluster) -> int:
    """Returns the job's exit status."""
    link = rendezvous.connect(cluster, len(shares))
    events: queue.SimpleQueue[Message] = queue.SimpleQueue()
    spawn(rendezvous.read, link, events.put)
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        # Under nohup, SIGHUP stays ignored.
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, lambda n, _: events.put({"kind": "signal", "number": n}))

    def on_exit(fault: Fault) -> None:
        events.put({"kind": "exit", "fault": fault})

    for attempt in itertools.count(1):
        while (event := events.get())["kind"] == "exit":  # Left over from the last attempt.
            pass
        if event["kind"] != "start":
            fault, again, stacks = *_ending(event), ""
        else:
            with tempfile.TemporaryDirectory(prefix="dpjax-") as notes:
                address = network.join_address(cluster.host, event["port"])
                shared = event["size"], address, event["token"], cluster.timeout, notes
                jobs = {Job(rank, *shared): s for rank, s in enumerate(shares, event["first"])}
                with started(command, jobs, on_exit) as workers:
                    fault, again = _supervise(workers, events, link, cluster.timeout)
                    stacks = workers.stacks(fault.dump_ranks)
                    workers.wait(_GRACE_SECONDS)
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


def _supervise(
    workers: Workers, events: queue.SimpleQueue[Message], link: socket.socket, timeout: float
) -> tuple[Fault, bool]:
    """Reports how this node's workers end. Returns how the job did, and whether it restarts."""
    exits: list[Fault] = []
    terminated = result = deadline = None
    while True:
        try:
            event = events.get(timeout=deadline and max(0, deadline - time.monotonic()))
        except queue.Empty:  # The server has not replied, or the workers have not saved in time.
            fault = result or terminated
            assert fault
            rendezvous.send(link, "result", fault=fault, final=True)
            return fault, False
        if event["kind"] == "exit":
            exits.append(event["fault"])
            failed = exits[-1].status not in (0, PREEMPTED)
            if result is None and (failed or len(exits) == len(workers.processes)):
                result = exits[-1] if failed else max(exits)
                rendezvous.send(link, "result", fault=result, final=bool(terminated))
                deadline = time.monotonic() + _REPLY_SECONDS if failed else None
        elif event.get("number") == signal.SIGTERM and not terminated:
            terminated = _ending(event)[0]
            workers.send_signal(signal.SIGTERM)
            deadline = time.monotonic() + max(timeout, _SAVE_SECONDS)
        else:
            fault, again = _ending(event)
            if event["kind"] == "signal":
                workers.send_signal(event["number"])
                if result is None:
                    rendezvous.send(link, "result", fault=fault, final=True)
                workers.wait(_INTERRUPT_SECONDS - _GRACE_SECONDS)
            return fault, again and not terminated

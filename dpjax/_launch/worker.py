"""What the launcher starts: applies a worker's share, then runs the user's script."""

import faulthandler
import json
import os
import runpy
import signal
import sys

from dpjax._launch import faults
from dpjax._launch.job import claim_job

STACK_SIGNAL = signal.SIGVTALRM  # One that neither schedulers nor users' scripts use.


def main() -> None:
    cores, batch_policy = json.loads(sys.argv[1])
    # Threads inherit both settings, so they come before any thread starts.
    if cores:
        os.sched_setaffinity(0, cores)
    if batch_policy:
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    job = claim_job()
    assert job
    faulthandler.register(STACK_SIGNAL, faults.note(job, "stack").open("w"))
    try:
        _run(sys.argv[2:])
    except SystemExit as stop:
        if stop.code == faults.PREEMPTED:
            raise
        if isinstance(stop.code, int) and stop.code:
            faults.die(stop.code % 256 or 1)
        if stop.code not in (None, 0):
            print(stop.code, file=sys.stderr)
            faults.die(1)
    except KeyboardInterrupt:
        faults.die(128 + signal.SIGINT)
    except BaseException as error:
        frames = error.__traceback__
        while frames and any(frames.tb_frame.f_globals is g for g in (globals(), vars(runpy))):
            frames = frames.tb_next
        sys.excepthook(type(error), error.with_traceback(frames), frames)
        faults.report(job, faults.raised(job.rank, error))
        faults.die(1)
    faults.note(job, "ended").touch()


def _run(command: list[str]) -> None:
    if command[0] == "-m":
        sys.argv = command[1:]
        sys.path.insert(0, os.getcwd())
        runpy.run_module(command[1], run_name="__main__", alter_sys=True)
    else:
        sys.argv = command
        sys.path.insert(0, os.path.dirname(os.path.realpath(command[0])))
        runpy.run_path(os.path.abspath(command[0]), run_name="__main__")


if __name__ == "__main__":
    main()

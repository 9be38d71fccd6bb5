"""The program that each worker runs: it takes its cores, then runs the user's script."""

import contextlib
import faulthandler
import gc
import io
import json
import os
import runpy
import signal
import sys
import types
from pathlib import Path
from typing import NoReturn

from dpjax._launch import debugger, faults
from dpjax._launch.job import Job, claim_job

STACK_SIGNAL = signal.SIGVTALRM  # One that neither schedulers nor users' scripts use.


def main() -> None:
    cores, batch_policy, keyboard = json.loads(sys.argv[1])
    # Threads inherit both settings, so they come before any thread starts.
    if cores:
        os.sched_setaffinity(0, cores)
    if batch_policy:
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    job = claim_job()
    assert job
    faulthandler.register(STACK_SIGNAL, job.note("stack").open("w"))
    if keyboard is None:
        debugger.skip_breakpoints(job.rank)
    else:
        debugger.read_keyboard_through(keyboard)
    try:
        _run(sys.argv[2:])
    except SystemExit as stop:
        if stop.code == faults.PREEMPTED:
            raise
        if isinstance(stop.code, int) and stop.code:
            _fail(job, stop.code % 256 or 1)
        if stop.code not in (None, 0):
            print(stop.code, file=sys.stderr)
            _fail(job, 1)
    except KeyboardInterrupt:
        _fail(job, 128 + signal.SIGINT)
    except BaseException as error:
        frames = error.__traceback__  # Shown from the script's first frame on, as Python would.
        while frames and any(frames.tb_frame.f_globals is g for g in (globals(), vars(runpy))):
            frames = frames.tb_next
        sys.excepthook(type(error), error.with_traceback(frames), frames)
        faults.report(job, faults.raised(faults.on_this_host(job.rank), faults.described(error)))
        _fail(job, 1)
    job.note("ended").touch()


def _fail(job: Job, status: int) -> NoReturn:
    if job.size == 1:
        raise SystemExit(status)
    # A normal exit would block in JAX's exit barrier while the peers wait in a collective. Skipping
    # it also skips the flushing of open files, such as logs, so that is done here.
    for file in gc.get_objects():
        if type(file) in (io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom):
            with contextlib.suppress(OSError, ValueError):
                file.flush()
    faults.die(status)


def _run(command: list[str]) -> None:
    if command[0] == "-m":
        sys.argv = command[1:]
        sys.path.insert(0, os.getcwd())
        runpy.run_module(command[1], run_name="__main__", alter_sys=True)
    else:
        sys.argv = command
        sys.path.insert(0, os.path.dirname(os.path.realpath(command[0])))
        # Not runpy, which would take `__main__` away from threads that outlive the script's body.
        script = sys.modules["__main__"] = types.ModuleType("__main__")
        script.__file__ = os.path.abspath(command[0])
        exec(compile(Path(command[0]).read_bytes(), script.__file__, "exec"), vars(script))


if __name__ == "__main__":
    main()

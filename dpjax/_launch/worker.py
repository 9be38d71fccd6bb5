"""What the launcher starts: applies a worker's share, then runs the user's script."""

import json
import os
import runpy
import sys
import traceback
from typing import NoReturn

from dpjax._launch.job import claim_job


def die(status: int) -> NoReturn:
    """Exits without JAX's exit barrier, which would wait for peers that are waiting for us."""
    try:
        sys.stdout.flush()
        sys.stderr.flush()
    finally:
        os._exit(status)


def main() -> None:
    cores, batch_policy = json.loads(sys.argv[1])
    # Threads inherit both settings, so they come before any thread starts.
    if cores:
        os.sched_setaffinity(0, cores)
    if batch_policy:
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    claim_job()
    sys.argv = sys.argv[2:]
    script = sys.argv[0]
    sys.path.insert(0, os.path.dirname(os.path.realpath(script)))
    try:
        runpy.run_path(script, run_name="__main__")
    except SystemExit as stop:
        if isinstance(stop.code, int) and stop.code:
            die(stop.code)
        if stop.code not in (None, 0):
            print(stop.code, file=sys.stderr)
            die(1)
    except BaseException as error:
        frames = error.__traceback__
        while frames and frames.tb_frame.f_code.co_filename != script:
            frames = frames.tb_next
        traceback.print_exception(type(error), error, frames)
        die(1)


if __name__ == "__main__":
    main()

"""A worker: runs the functions of one module as the driver asks for them."""

import importlib
import resource
import sys
import time
from collections.abc import Callable
from multiprocessing.connection import Client


def timed(run: Callable[[int], object], barrier: Callable[[], object], count: int) -> dict:
    """Milliseconds, page faults and preemptions for each of `count` repetitions."""
    run(1)  # The caches hold the previous variant.
    barrier()
    before, start = resource.getrusage(resource.RUSAGE_SELF), time.perf_counter()
    run(count)
    seconds, after = time.perf_counter() - start, resource.getrusage(resource.RUSAGE_SELF)
    return {
        "ms": 1e3 * seconds / count,
        "page faults": (after.ru_minflt - before.ru_minflt) / count,
        "preemptions": (after.ru_nivcsw - before.ru_nivcsw) / count,
    }


def memory(field: str = "VmRSS") -> float:
    """This process's resident memory in MB, or with "VmHWM" its peak."""
    with open("/proc/self/status") as status:
        return next(int(line.split()[1]) for line in status if line.startswith(field)) * 1024 / 1e6


if __name__ == "__main__":
    module = importlib.import_module(sys.argv[1])
    with Client(sys.argv[2]) as driver:
        driver.send(module.join())
        while True:
            try:
                function, args = driver.recv()
            except EOFError:
                break
            driver.send(getattr(module, function)(*args))

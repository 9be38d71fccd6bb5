"""Reading ahead while the step runs.

Not a `ThreadPoolExecutor`: Python joins its threads at exit, so a loader that is blocked on a queue
would keep the script from ending.
"""

import atexit
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from queue import SimpleQueue
from typing import Any

_DEPTH = 2
_EXIT_SECONDS = 1.0
Reads = deque[Future[Any]]


class ReadAhead:
    """A thread, and the results that it has read early. It ends when this object is dropped.

    Reading must run no collective: its order among the main thread's would differ by process.
    """

    def __init__(self) -> None:
        self.reads: Reads = deque()
        self._tasks = SimpleQueue[Any]()
        thread = threading.Thread(None, _work, "dpjax-prefetch", (self._tasks,), daemon=True)
        thread.start()
        _stops[thread] = weakref.finalize(self, _stop, self.reads, self._tasks)

    def next(self, read: Callable[[], Any]) -> Any:
        """The oldest result of `read` that has not been returned yet."""
        while len(self.reads) <= _DEPTH:
            self.reads.append(Future())
            self._tasks.put((self.reads[-1], read))
        self.reads[0].exception()  # Waits first, so that an interrupt loses nothing.
        return self.reads.popleft().result()


_stops = weakref.WeakKeyDictionary[threading.Thread, Callable[[], Any]]()


def _work(tasks: SimpleQueue[Any]) -> None:
    while task := tasks.get():
        _run(*task)
        del task  # An idle thread must not keep the loader alive.


def _run(future: Future[Any], read: Callable[[], Any]) -> None:
    if future.set_running_or_notify_cancel():
        try:
            future.set_result(read())
        except BaseException as error:
            future.set_exception(error)


def _stop(reads: Reads, tasks: SimpleQueue[Any]) -> None:
    for future in reads:
        future.cancel()
    tasks.put(None)


@atexit.register
def _stop_all() -> None:
    """Stops every prefetch thread at exit.

    A thread that is inside JAX while the interpreter shuts down may crash the process.
    """
    stops, deadline = dict(_stops), time.monotonic() + _EXIT_SECONDS
    for stop in stops.values():
        stop()
    for thread in stops:
        thread.join(max(0, deadline - time.monotonic()))

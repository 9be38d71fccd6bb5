"""Reading ahead while the step runs."""

from collections import deque
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

_T = TypeVar("_T")
_DEPTH = 2
_END: Any = object()


def prefetched(items: Iterator[_T]) -> Iterator[_T]:
    """`items`, read ahead in a thread.

    Reading must run no collective: its order among the main thread's would differ by process.
    """
    reader = ThreadPoolExecutor(1, "dpjax-prefetch")
    ahead = deque(reader.submit(next, items, _END) for _ in range(_DEPTH))
    try:
        while (item := ahead.popleft().result()) is not _END:
            ahead.append(reader.submit(next, items, _END))
            yield item
    finally:
        # Not by `cancel_futures`, which fails when the interpreter is exiting.
        for future in ahead:
            future.cancel()
        reader.shutdown(wait=False)

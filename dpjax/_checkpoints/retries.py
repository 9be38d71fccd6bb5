"""Telling a read that has failed for the moment from a checkpoint that is damaged."""

import re
import time
from collections.abc import Callable
from typing import TypeVar

_T = TypeVar("_T")
PAUSES = (0.25, 1.0, 4.0, 15.0)
"""The seconds before each new attempt."""
ABSENT = (FileNotFoundError, NotADirectoryError, IsADirectoryError)
# Orbax and TensorStore raise plain errors, with the cause only in their text.
_PASSING = re.compile(
    r"UNAVAILABLE|DEADLINE_EXCEEDED|ABORTED|UNAUTHENTICATED|PERMISSION_DENIED|ESTALE|\bEIO\b"
    r"|Stale (NFS )?file handle|Input/output error|Too many open files|Permission denied"
    r"|(?i:timed out|connection (reset|refused|closed)|service unavailable|too many requests)"
    r"|(?i:(http|status|code)\W[^/]{0,20}\b(408|429|5\d\d)\b)"
)


def is_passing(error: BaseException | None) -> bool:
    """Whether `error` is a fault of the storage or the network, and says nothing of the files."""
    while error is not None:
        if isinstance(error, ABSENT):
            return False
        if isinstance(error, OSError) or _PASSING.search(str(error)):
            return True
        error = error.__cause__
    return False


def unreadable(path: object, why: str) -> OSError:
    return OSError(
        f"{path} cannot be read at the moment ({why}). Nothing has been changed. Check the storage "
        "and its permissions, and run again."
    )


def retried(read: Callable[[], _T]) -> _T:
    """What `read` returns, tried again after each passing error."""
    for pause in PAUSES:
        try:
            return read()
        except Exception as error:
            if not is_passing(error):
                raise
        time.sleep(pause)
    return read()


def patiently(path: object, read: Callable[[], _T]) -> _T:
    """`retried`, with an error that names `path` if the storage does not recover."""
    try:
        return retried(read)
    except Exception as error:
        if is_passing(error):
            raise unreadable(path, f"{type(error).__name__}: {error}") from error
        raise

"""From what a user passes to a directory that all processes are known to share."""

import contextlib
import os
import pathlib
import re
import time
import uuid
import warnings
from collections.abc import Callable
from typing import Any, TypeVar

from etils import epath

from dpjax import host
from dpjax._checkpoints.retries import patiently
from dpjax._core.trees import listing
from dpjax._host.exchange import agree, exchange
from dpjax._host.objects import decode, encode
from dpjax._launch.faults import name_ranks
from dpjax._runtime import activity
from dpjax._runtime.world import init

_T = TypeVar("_T")
SHARED = "Every process must pass the same state, and a directory that all hosts share."
_PROBE_SECONDS = 5.0  # For a network file system to show a new file.
# `pathlib` leaves only one slash after a scheme.
_URL = re.compile(r"(gs|gcs|s3|s3a|az|abfs|hf|hdfs|https?|file):/+(.*)", re.IGNORECASE | re.DOTALL)


def parsed(directory: str | os.PathLike[str]) -> epath.Path:
    text = os.fspath(directory)
    url = _URL.fullmatch(text.strip())
    if url and url[1].lower() == "gs" and url[2]:
        return epath.Path(f"gs://{url[2]}")
    if url or "://" in text or not text.strip():
        raise ValueError(
            f"directory={directory!r} is not valid. Pass a path on a file system, or gs://bucket/"
            "folder. Orbax writes to no other store, so mount S3 as a file system that can rename."
        )
    path = str(pathlib.Path(text).expanduser().resolve())
    if "\\" in path:
        raise ValueError(
            f"{path} has a backslash, which Orbax would take for a slash. Use slashes between "
            "folders, and no backslash in a name."
        )
    if (misread := os.fspath(epath.Path(path))) != path:
        raise ValueError(
            f"Orbax would take the path {path} for the URL {misread}. Mount that file system under "
            "another name, such as /mnt/checkpoints."
        )
    return epath.Path(path)


def is_bucket(path: epath.Path) -> bool:
    return os.fspath(path).startswith("gs://")


def _forget_listings(path: epath.Path) -> None:
    """Clears gcsfs's cached listings, which go stale as other processes and TensorStore write."""
    if is_bucket(path):
        import fsspec

        # With these arguments, fsspec returns the instance that epath uses.
        fsspec.filesystem("gcs", finalize_on_close=True).invalidate_cache()


def names_in(path: epath.Path) -> list[str]:
    """The names in a folder, or none if there is no such folder.

    It does not ask `is_dir`, which takes a read error for False.
    """
    _forget_listings(path)
    try:
        return patiently(path, lambda: [x.name for x in path.iterdir()])
    except (FileNotFoundError, NotADirectoryError):
        return []
    finally:
        _forget_listings(path)


def on_main(call: str, fn: Callable[[], _T]) -> _T:
    """What `fn` returns on process 0, or its error, on every process."""

    def prepare() -> tuple[dict[str, str], Any]:
        with activity.working():
            return {"call": call}, encode(fn() if init().is_main else None)

    return decode(exchange(prepare)[0]) if init().size > 1 else fn()


def check_shared(path: epath.Path) -> str | None:
    """Checks that all processes share the directory: process 0 leaves a file for the others.

    If each has its own copy of a run, they can restore. The result then says why they cannot save.
    """
    if init().size == 1:
        return None

    def leave() -> str | None:
        with contextlib.suppress(OSError):
            path.mkdir(parents=True, exist_ok=True)
            (path / (name := f".dpjax-{uuid.uuid4().hex}")).write_text("")
            return name
        return None

    if (name := on_main("Checkpoints", leave)) is None:
        # It may only be read from, and for that equal copies will do.
        agree(lambda: {"directory": str(path)}, SHARED)
        return None
    deadline = time.monotonic() + _PROBE_SECONDS
    while not (seen := (path / name).exists()) and time.monotonic() < deadline:
        time.sleep(0.1)
        _forget_listings(path)
    views = host.all_gather_object((str(path), seen))
    on_main("Checkpoints", (path / name).unlink)
    if all(seen for _, seen in views):
        return None
    lines = []
    for view in dict.fromkeys(views):
        ranks = name_ranks([rank for rank, own in enumerate(views) if own == view])
        lines.append(f"{view[0]} on {ranks}" + ("" if view[1] else ", without rank 0's files"))
    problem = (
        f"the processes do not share one directory:{listing(lines)}"
        "To save, pass the same path everywhere, on a disk that all hosts share or in a gs:// "
        "bucket."
    )
    steps = host.all_gather_object(set(filter(str.isdecimal, names_in(path))))
    if not steps[0] or any(own != steps[0] for own in steps):
        raise ValueError(problem)
    warnings.warn(problem, stacklevel=3)
    return problem

"""The user's source line for an equation, for warnings and errors."""

import functools
import linecache
import os
import sys
import traceback
from collections.abc import Iterable
from typing import Any

from jax.extend import core

from dpjax._jaxpr.interpret import open_jaxpr

_LIBRARIES = ("dpjax", "equinox", "flax", "jax", "optax")


def _folder(package: str) -> str:
    return os.path.dirname(sys.modules[package].__file__ or "") + os.sep


def is_jaxs_own(jaxpr: Any) -> bool:
    """Whether it was traced from one of JAX's functions, such as `jnp.var`."""
    return _folder("jax") in (open_jaxpr(jaxpr).debug_info.func_src_info or "")


def source_line(eqn: core.JaxprEqn | None) -> str | None:
    """The innermost line outside the libraries: `train.py:12 (x = norm(x))`."""
    frames: Any = eqn.source_info.traceback.frames if eqn and eqn.source_info.traceback else []
    return _users_line((frame.file_name, frame.line_num) for frame in frames)


def failing_line(error: Exception) -> str | None:
    frames = reversed(traceback.extract_tb(error.__traceback__))
    return _users_line((frame.filename, frame.lineno or 0) for frame in frames)


def _users_line(frames: Iterable[tuple[str, int]]) -> str | None:
    folders = tuple(_folder(name) for name in _LIBRARIES if name in sys.modules)
    for file, line in frames:
        if not file.startswith((*folders, "<frozen")) and not _is_standard(file):
            text = linecache.getline(file, line).strip()
            return f"{file}:{line}" + (f" ({text})" if text else "")
    return None


def _is_standard(file: str) -> bool:
    """Whether it is beside `functools`, as `contextlib` is."""
    return os.path.dirname(file) == os.path.dirname(functools.__file__)

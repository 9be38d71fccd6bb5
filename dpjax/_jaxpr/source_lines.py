"""The user's source line for an equation, for warnings and errors."""

import functools
import linecache
import os
import sys
import traceback
from collections.abc import Collection, Iterable
from typing import Any

from jax.extend import core

from dpjax._jaxpr.atoms import open_jaxpr

_INSTALLED = ("site-packages", "dist-packages")


def _folder(package: str) -> str:
    return os.path.dirname(sys.modules[package].__file__ or "") + os.sep


def is_jaxs_own(jaxpr: Any) -> bool:
    """Whether the jaxpr was traced from one of JAX's functions, such as `jnp.var`."""
    return _folder("jax") in (open_jaxpr(jaxpr).debug_info.func_src_info or "")


def is_from_jax_function(eqn: core.JaxprEqn, names: Collection[str]) -> bool:
    """Whether the equation calls one of JAX's functions of those `names`, or was made by one."""
    if "jaxpr" in eqn.params and eqn.params.get("name") in names:
        return is_jaxs_own(eqn.params["jaxpr"])
    frames: Any = eqn.source_info.traceback.frames if eqn.source_info.traceback else []
    return any(x.function_name in names and x.file_name.startswith(_folder("jax")) for x in frames)


def is_called_by(eqn: core.JaxprEqn, packages: Collection[str], helper: str) -> bool:
    """Whether the code that made the equation, through the file `helper`, is in `packages`."""
    frames: Any = eqn.source_info.traceback.frames if eqn.source_info.traceback else []
    files = (x.file_name for x in frames if not x.file_name.startswith(_folder("jax")))
    caller = next((file for file in files if not file.endswith(helper)), "")
    return any(name in sys.modules and caller.startswith(_folder(name)) for name in packages)


def is_installed(jaxpr: Any) -> bool:
    """Whether the jaxpr was traced from a function of any installed library."""
    where = open_jaxpr(jaxpr).debug_info.func_src_info or ""
    return is_jaxs_own(jaxpr) or any(folder in where for folder in _INSTALLED)


def source_line(eqn: core.JaxprEqn | None) -> str | None:
    """The innermost line outside the libraries: `train.py:12 (x = norm(x))`."""
    frames: Any = eqn.source_info.traceback.frames if eqn and eqn.source_info.traceback else []
    return _users_line((frame.file_name, frame.line_num) for frame in frames)


def failing_line(error: BaseException) -> str | None:
    frames = reversed(traceback.extract_tb(error.__traceback__))
    return _users_line((frame.filename, frame.lineno or 0) for frame in frames)


def _users_line(frames: Iterable[tuple[str, int]]) -> str | None:
    """The first of `frames` that the user wrote, or if there is none, that a library did."""
    ours, jaxs = _folder("dpjax"), _folder("jax")
    frames = [x for x in frames if not x[0].startswith((ours, jaxs, "<frozen"))]
    frames = [x for x in frames if not _is_standard(x[0])]
    own = [x for x in frames if not any(folder in x[0] for folder in _INSTALLED)]
    for file, line in own or frames:
        text = linecache.getline(file, line).strip()
        return f"{file}:{line}" + (f" ({text})" if text else "")
    return None


def _is_standard(file: str) -> bool:
    """Whether `file` is in the standard library's top folder, as `contextlib` is."""
    return os.path.dirname(file) == os.path.dirname(functools.__file__)

"""Compiling a traced step in order to read it."""

import contextlib
import os
import sys
from collections.abc import Iterator
from typing import Any

import jax
from jax.sharding import Mesh

from dpjax._execute.per_device import lowered
from dpjax._inspect.imagined import QUICK_COMPILE
from dpjax._runtime.world import is_real


def compiled_alone(traced: jax.stages.Traced, mesh: Mesh) -> jax.stages.Compiled:
    """The program, compiled without the other processes, and alike on any that does so."""
    device = mesh.devices.flat[0]
    if not is_real(device):
        return lowered(traced).compile(QUICK_COMPILE)
    # GPU processes share out the autotuning, and would wait for those that do not call this.
    alone = {"xla_gpu_shard_autotuning": False, "xla_gpu_autotune_level": 0}
    is_shared = mesh.is_multi_process and device.platform == "gpu"
    return lowered(traced).compile(alone if is_shared else None)


def peak_bytes(compiled: jax.stages.Compiled) -> int:
    """The bytes of one device's arguments, results and temporaries.

    A donated argument is also a result, and counts once.
    """
    sizes: Any = compiled.memory_analysis()
    held = sizes.argument_size_in_bytes + sizes.output_size_in_bytes - sizes.alias_size_in_bytes
    return held + sizes.temp_size_in_bytes


@contextlib.contextmanager
def without_xlas_log() -> Iterator[None]:
    """Discards what native code writes to standard error. Python's own output goes on.

    XLA reads the level of its log only when it starts.
    """
    sys.stderr.flush()
    with open(os.dup(2), "w", buffering=1) as saved, open(os.devnull, "w") as nowhere:
        os.dup2(nowhere.fileno(), 2)
        try:
            with contextlib.redirect_stderr(saved if sys.stderr is sys.__stderr__ else sys.stderr):
                yield
        finally:
            os.dup2(saved.fileno(), 2)

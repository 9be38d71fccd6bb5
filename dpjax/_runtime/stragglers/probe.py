"""The probe: a fixed computation of some milliseconds, which shows how fast a device is.

A step with collectives from its start, as with sharded parameters, keeps all ranks in lockstep, so
no rank's own time can be taken. A throttled GPU or a shared core still shows in the probe.
"""

import functools
import time
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import Mesh

_GPU_ELEMENTS, _CPU_ELEMENTS = 1 << 22, 1 << 13
_LOOPS, _UNROLLED = 32, 32


def probe_seconds() -> float:
    """On this process's slowest device, or 0 if it cannot run. The devices must be idle."""
    try:
        programs = _programs()
        start = time.perf_counter()
        jax.block_until_ready([program() for program in programs])
    except (RuntimeError, ValueError):  # Such as a full GPU. Training must not end for a hint.
        return 0.0
    return time.perf_counter() - start


@functools.cache
def _programs() -> list[Any]:
    def work(elements: int) -> jax.Array:
        # With no matrix product there is nothing to autotune, which would involve other processes.
        x = jnp.arange(elements, dtype=jnp.float32)
        return jax.lax.fori_loop(
            0, _LOOPS * _UNROLLED, lambda _, x: jnp.tanh(x + 1), x, unroll=_UNROLLED
        ).sum()

    programs = []
    for device in jax.local_devices():
        elements = _CPU_ELEMENTS if device.platform == "cpu" else _GPU_ELEMENTS
        with jax.set_mesh(mesh := Mesh([device], ("probe",))), jax.no_tracing(False):
            placed = jax.NamedSharding(mesh, jax.P())
            jitted = jax.jit(work, static_argnums=0, out_shardings=placed)
            programs.append(jitted.lower(elements).compile())
    jax.block_until_ready([program() for program in programs])  # The first call is slower.
    return programs

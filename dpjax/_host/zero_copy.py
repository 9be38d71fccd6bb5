"""Sharing memory between NumPy and JAX on the CPU, in both directions.

JAX has no public way to promise either, so all that relies on it is here. Without it, every chunk
would be copied once more on each side. `benchmarks.step.ablations` measures what each gains.
"""

import ctypes
import functools

import jax
import numpy as np

from dpjax._host.plan import CHUNK
from dpjax._runtime.mesh import by_rows
from dpjax._runtime.world import host_mesh


def aligned(size: int) -> np.ndarray:
    """Uninitialised bytes that `device_put` can use without a copy."""
    raw = np.empty(size + 64, np.uint8)
    start = -raw.ctypes.data % 64
    return raw[start : start + size]


@functools.cache
def outbox() -> np.ndarray:
    """The one buffer that every chunk is written to before it is sent."""
    return aligned(CHUNK)


def outbox_array(size: int) -> jax.Array:
    """The first `size` bytes of every process's outbox, as one global array."""
    return _wrapped(size) if (shared := _shared(size)) is None else shared


def writable(array: jax.Array) -> np.ndarray:
    """This process's bytes of `array`, in place. Nobody else may hold the array."""
    own = np.asarray(array.addressable_data(0))
    memory = (ctypes.c_uint8 * own.size).from_address(own.ctypes.data)
    memory.owner = own  # type: ignore[attr-defined]
    return np.frombuffer(memory, np.uint8)


def _wrapped(size: int) -> jax.Array:
    local = jax.device_put(outbox()[:size], host_mesh().local_devices[0], may_alias=True)
    return jax.make_array_from_single_device_arrays(
        (host_mesh().size * size,), by_rows(host_mesh()), [local]
    )


@functools.cache
def _shared(size: int) -> jax.Array | None:
    """The outbox as an array, if JAX has not copied it. Wrapping anew takes as long as sending."""
    array = _wrapped(size)
    same = array.addressable_data(0).unsafe_buffer_pointer() == outbox().ctypes.data
    return array if same else None

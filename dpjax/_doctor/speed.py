"""Finding a device that is slower than the others, as a throttled or shared GPU is."""

import statistics
import time
from collections.abc import Iterator, Mapping

import jax
import jax.numpy as jnp

_GPU_ELEMENTS, _CPU_ELEMENTS = 1 << 22, 1 << 13
_LOOPS, _UNROLLED = 128, 32
_REPEATS = 15
_SLOWER = 1.25


def device_seconds(device: jax.Device) -> float:
    """The median time of a fixed computation of some milliseconds."""

    @jax.jit
    def work(x: jax.Array) -> jax.Array:
        # With no matrix product there is nothing to autotune, which would involve other processes.
        return jax.lax.fori_loop(
            0, _LOOPS * _UNROLLED, lambda _, x: jnp.tanh(x + 1), x, unroll=_UNROLLED
        )

    x = jnp.zeros(_CPU_ELEMENTS if device.platform == "cpu" else _GPU_ELEMENTS, device=device)
    times = []
    for _ in range(_REPEATS + 1):
        start = time.perf_counter()
        work(x).block_until_ready()
        times.append(time.perf_counter() - start)
    return statistics.median(times[1:])  # The first call compiles.


def slow_devices(seconds: Mapping[str, float]) -> Iterator[str]:
    """A sentence about each device that stands out. `seconds` is by the devices' names."""
    usual = statistics.median_low(seconds.values())
    for name, own in seconds.items():
        if own > _SLOWER * usual:
            yield (
                f"{name} is slow: a fixed computation takes {1e3 * own:,.1f} ms, against "
                f"{1e3 * usual:,.1f} ms elsewhere. Look for throttling, or another program on it."
            )

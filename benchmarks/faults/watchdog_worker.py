"""A small step, for the watchdog's cost and for memory over a long run."""

import functools
import threading
import time as clock

import jax
import numpy as np
import optax

import dpjax
from benchmarks.harness.jax_job import join, version  # noqa: F401
from benchmarks.harness.worker import memory
from dpjax._runtime import activity
from dpjax._runtime.preemption import preemption


@functools.cache
def _tiny() -> list:
    init, step = dpjax.make_train_step(lambda w, x: (w - x) ** 2, optax.adam(0.1))
    return [step, init(0.0), iter(dpjax.batches(np.ones(1000), 8, epochs=10**6, shuffle=True))]


def memory_after(steps: int) -> float:
    step, state, batches = _tiny()
    for _ in range(steps):
        state, _ = step(state, next(batches))
    _tiny()[1] = jax.block_until_ready(state)
    return memory()


def idle_shares(seconds: float) -> list[float]:
    """Of a core, while the script does nothing: all threads, and Python's (the watchdog's)."""
    threads = [clock.pthread_getcpuclockid(t.ident) for t in threading.enumerate()]

    def used() -> np.ndarray:
        return np.array([clock.process_time(), sum(map(clock.clock_gettime, threads))])

    before = used()
    clock.sleep(seconds)
    return ((used() - before) / seconds).tolist()


def hook_microseconds() -> float:
    """What each step does for the watchdog and for preemption."""
    result = jax.numpy.zeros(())

    def hooks(count: int) -> float:
        start = clock.perf_counter()
        for _ in range(count):
            preemption.point(None)
            activity.enter("hooks")
            activity.running(result)
        return (clock.perf_counter() - start) * 1e6 / count

    hooks(100)  # To warm up.
    return hooks(10_000)

"""A job whose third step goes wrong on one device: faulty_job.py FAULT RANK.

It never reads a step's results before the end, and so learns of the fault as late as a script can.
"""

import ctypes
import os
import resource
import signal
import sys
import time
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
import psutil
from jax.experimental import io_callback

import dpjax

fault, culprit = sys.argv[1], int(sys.argv[2])
world = dpjax.init()
HUGE = 1 << 29


def host_code(bad: Any) -> np.ndarray:
    if bad:
        if fault == "killed":
            os.kill(os.getpid(), signal.SIGKILL)
        if fault == "frozen":
            os.kill(os.getpid(), signal.SIGSTOP)
        if fault == "crashed":
            ctypes.string_at(1)
        if fault in ("endless callback", "frozen"):
            time.sleep(3600)
        raise KeyError("no such label")
    return np.float32(0)


def loss_fn(w: jax.Array, marks: jax.Array) -> jax.Array:
    bad, scalar = marks[0] > 0, jax.ShapeDtypeStruct((), np.float32)
    if fault == "error_if":
        import equinox

        marks = equinox.error_if(marks, bad, "a label is out of range")
    elif fault == "full buffer":
        rows = jnp.where(bad, 2, 1)
        full = dpjax.all_gather_ragged(jnp.ones(2), rows, "data", capacity=world.device_count)
        marks += full.values.sum()
    elif fault == "out of memory":
        marks += jnp.sort(marks[0] * jnp.arange(HUGE if len(marks) > 1 else 1))[0]
    elif fault == "debug.callback":
        jax.debug.callback(host_code, bad)
    elif fault == "io_callback":
        marks += io_callback(host_code, scalar, bad)
    else:
        marks += jax.pure_callback(host_code, scalar, bad)
    return w * marks


def leave_little_memory() -> jax.Array | None:
    if jax.default_backend() == "gpu":
        return jnp.zeros(
            jax.local_devices()[0].memory_stats()["bytes_limit"] // 8 - HUGE // 4, "c8"
        )
    limit = psutil.Process().memory_info().vms + 2 * HUGE
    resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
    return None


init, step = dpjax.make_train_step(loss_fn, optax.sgd(1.0), global_batch=False)
state = init(0.0)
for number in range(6):
    rows = 2 if fault == "out of memory" and number >= 2 else 1
    marks = np.zeros(rows * jax.local_device_count(), np.float32)
    if number == 2 and world.rank == culprit:
        marks[-rows:] = 1
        if fault == "out of memory":
            taken = leave_little_memory()
    state, _ = step(state, dpjax.shard(marks, size=len(marks)))
dpjax.host.barrier()
print("ended with", state.params)

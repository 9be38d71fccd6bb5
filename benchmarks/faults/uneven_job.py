"""A job in which the last rank may be slowed by 30%: uneven_job.py CAUSE FROM STEPS FEED WORK.

CAUSE is "step", "loader", "none" or "core", with which another program shares the rank's core.
FEED is "shard", "shard_batches", "reads the loss" or "lockstep", where a collective comes first.
WORK is "computes", or "sleeps" for a step whose time does not depend on the host's other tenants.
"""

import subprocess
import sys
import time
from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np
import optax

import dpjax

cause, first, steps = sys.argv[1], int(sys.argv[2]), int(sys.argv[3])
feed, work = sys.argv[4:]
world = dpjax.init()
ROUNDS = 200
mixer = np.float32(np.random.default_rng(0).normal(size=(256, 256)) / 16)


def sleep(rounds: np.ndarray) -> np.ndarray:
    time.sleep(0.025 * int(rounds[0]) / ROUNDS)
    return mixer[:128]


def loss_fn(w: jax.Array, rounds: jax.Array) -> jax.Array:
    """The rank's own data says how much there is to compute."""
    if work == "sleeps":
        features = jax.pure_callback(sleep, jax.ShapeDtypeStruct((128, 256), np.float32), rounds)
    else:
        features = jax.lax.fori_loop(0, rounds[0], lambda _, x: jnp.sin(x @ mixer), mixer[:128])
    return jnp.mean((features @ w - 1) ** 2)[None]


def is_slow(kind: str, number: int) -> bool:
    return cause == kind and number >= first and world.rank == world.size - 1


def rows(number: int) -> np.ndarray:
    if number == first and is_slow("core", number):
        subprocess.Popen([sys.executable, "-c", "while True: pass"])  # The launcher ends it.
    if is_slow("loader", number):
        # Unless the loop waits for each step, the loader runs beside it. A step with a
        # callback always makes it wait.
        waits = feed == "reads the loss" or work == "sleeps"
        time.sleep(seconds * (0.3 if waits else 1.3))
    return np.array([ROUNDS * 13 // 10 if is_slow("step", number) else ROUNDS])


def batches() -> Iterator[dpjax.Batch]:
    if feed == "shard_batches":
        return dpjax.shard_batches(map(rows, range(steps)))
    size = 1 if feed == "lockstep" else None  # The step must then look for devices with no rows.
    return (dpjax.shard(rows(number), size=size) for number in range(steps))


init, step = dpjax.make_train_step(loss_fn, optax.sgd(0.01), global_batch=False)
state, times = init(np.zeros(256)), []
for _ in range(8):
    start = time.perf_counter()
    state, _ = jax.block_until_ready(step(state, np.array([ROUNDS])))
    times.append(time.perf_counter() - start)
seconds, start = float(np.median(times)), time.perf_counter()
for number, batch in enumerate(batches()):
    state, metrics = step(state, batch)
    if feed == "reads the loss":
        float(metrics["loss"])
    if world.is_main:
        print("step", number, file=sys.stderr)
jax.block_until_ready(state)
if world.is_main:
    print("seconds", seconds, time.perf_counter() - start)

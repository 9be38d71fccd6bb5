"""A job whose last rank has a slow loader: uneven_job.py FEED DELAY STEPS.

FEED is "shard", "shard_batches" or "reads the loss". DELAY is the share by which that rank's loader
lengthens each step.
"""

import sys
import time

import jax
import jax.numpy as jnp
import numpy as np
import optax

import dpjax

feed, delay, steps = sys.argv[1], float(sys.argv[2]), int(sys.argv[3])
world = dpjax.init()
mixer = np.float32(np.random.default_rng(0).normal(size=(256, 256)) / 16)
rng = np.random.default_rng(world.rank)


def loss_fn(w: jax.Array, x: jax.Array) -> jax.Array:
    return (jax.lax.fori_loop(0, 200, lambda _, x: jnp.sin(x @ mixer), x) @ w - 1) ** 2


def rows(pause: float) -> np.ndarray:
    time.sleep(pause)
    return rng.random((128, 256), np.float32)


init, step = dpjax.make_train_step(loss_fn, optax.sgd(0.001))
state, times = init(np.zeros(256)), []
for _ in range(8):
    start = time.perf_counter()
    state, _ = jax.block_until_ready(step(state, rows(0)))
    times.append(time.perf_counter() - start)
# Unless the loop waits for each step, the loader runs beside it.
share = delay if feed == "reads the loss" else 1 + delay
is_slow = delay and world.rank == world.size - 1
loader = (rows(share * float(np.median(times)) if is_slow else 0) for _ in range(steps))
start = time.perf_counter()
for batch in dpjax.shard_batches(loader) if feed == "shard_batches" else map(dpjax.shard, loader):
    state, metrics = step(state, batch)
    if feed == "reads the loss":
        float(metrics["loss"])
    if world.is_main:
        print(f"at {time.perf_counter() - start:.2f}", file=sys.stderr)

"""The job that the fault drill disturbs: training_job.py DIRECTORY STEPS."""

import hashlib
import os
import sys
import time

import jax
import numpy as np
import optax

import dpjax

directory, steps = sys.argv[1], int(sys.argv[2])
world = dpjax.init()
rng = np.random.default_rng(0)
data = {"x": np.float32(rng.normal(size=(200, 256))), "y": np.float32(rng.normal(size=(200, 256)))}


def loss_fn(w: jax.Array, batch: dict[str, jax.Array], ctx: dpjax.Context) -> jax.Array:
    keep = jax.random.bernoulli(ctx.key, float(os.environ.get("KEEP", 0.9)), batch["x"].shape)
    return (jax.numpy.tanh((keep * batch["x"]) @ w) - batch["y"]) ** 2


init, step = dpjax.make_train_step(loss_fn, optax.sgd(0.1, momentum=0.9))
with dpjax.Checkpoints(directory) as checkpoints:
    state = checkpoints.restore(init(np.zeros((256, 256))))
    start = int(state.step)
    batches = dpjax.batches(data, 32, epochs=10**6, shuffle=True, start=start)
    print("training", os.getpid())
    for number, batch in zip(range(start + 1, steps + 1), batches, strict=False):
        state, _ = step(state, batch)
        time.sleep(0.02)  # Without it, nearly every kill would fall in a save.
        if number % 20 == 0:
            checkpoints.save(state)
if world.is_main:
    np.save(f"{directory}.npy", state.params)
    print(
        "digest",
        hashlib.sha256(
            b"".join(x.tobytes() for x in jax.tree.leaves(jax.device_get(state)))
        ).hexdigest(),
    )

"""A short run with dropout and checkpoints: train.py DIRECTORY [EVENT STEP]."""

import os
import signal
import sys
import time
from pathlib import Path

import jax
import numpy as np
import optax

import dpjax

world = dpjax.init()
directory, event, when = (*sys.argv[1:], "", "-1")[:3]
rng = np.random.default_rng(0)
data = {"x": rng.normal(size=(37, 5)), "y": rng.normal(size=37)}


def loss_fn(w, batch, ctx):
    keep = jax.random.bernoulli(ctx.key, float(os.environ.get("KEEP", 0.8)), batch["x"].shape)
    return ((keep * batch["x"]) @ w - batch["y"]) ** 2


init, step = dpjax.make_train_step(loss_fn, optax.sgd(0.02, momentum=0.9))
with dpjax.Checkpoints(directory) as checkpoints:
    state = checkpoints.restore(init(np.zeros(5), seed=3))
    start = int(state.step)
    for number, batch in enumerate(
        dpjax.batches(data, 8, epochs=20, shuffle=True, start=start), start
    ):
        first_time = not Path(directory + ".done").exists()
        if number == int(when) and world.rank == world.size - 1 and first_time:
            Path(directory + ".done").touch()
            os.kill(
                os.getppid() if event == "launcher" else os.getpid(),
                signal.SIGKILL if event == "kill" else signal.SIGTERM,
            )
        if event in ("term", "launcher") and start == 0:
            time.sleep(0.1)
        state, _ = step(state, batch)
        if number % 7 == 6 and event not in ("term", "launcher"):
            checkpoints.save(state)
print("from", start, "to", state.params.tolist())

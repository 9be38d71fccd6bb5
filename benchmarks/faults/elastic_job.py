"""The job that loses nodes: elastic_job.py DIRECTORY [EPOCHS].

Without EPOCHS it trains slowly, until the end of an epoch at which DIRECTORY.stop exists.
"""

import sys
import time
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax

import dpjax

ROWS, BATCH, STEPS_PER_EPOCH = 200, 32, 7
directory, epochs = sys.argv[1], int(sys.argv[2]) if sys.argv[2:] else None
world = dpjax.init()
x, y = np.float32(np.random.default_rng(0).normal(size=(2, ROWS, 64)))


def loss_fn(w: jax.Array, batch: dict[str, jax.Array], ctx: dpjax.Context) -> dpjax.Output:
    keep = jax.vmap(lambda key: jax.random.bernoulli(key, 0.9, (64,)))(ctx.row_keys)
    uses, spread = ctx.model_state
    # If every example is used once in each epoch, none is ever two uses ahead of another.
    counted = uses + jnp.zeros_like(uses).at[batch["id"]].add(1), jnp.maximum(spread, jnp.ptp(uses))
    return dpjax.Output(((keep * batch["x"]) @ w - batch["y"]) ** 2, model_state=counted)


data = {"x": x, "y": y, "id": np.arange(ROWS)}
train = dpjax.batches(data, BATCH, epochs=epochs or 10**5, shuffle=True)
# A rate so low that the result still depends on the first steps.
init, step = dpjax.make_train_step(loss_fn, optax.sgd(0.01, momentum=0.5))
with dpjax.Checkpoints(directory, data=train) as checkpoints:
    state = checkpoints.restore(init(np.zeros((64, 64)), model_state=(np.zeros(ROWS, int), 0)))
    first = int(state.step) + 1
    for number, batch in enumerate(train, first):
        state, _ = step(state, batch)
        if number == first and world.is_main:
            print("training on", world.size, "from step", int(state.step) - 1)
        if epochs:
            continue
        time.sleep(0.03)
        if number % 20 == 0:
            checkpoints.save(state)
        is_last = number % STEPS_PER_EPOCH == 0
        if is_last and dpjax.host.broadcast_object(Path(f"{directory}.stop").exists()):
            break
if world.is_main:
    uses, spread = state.model_state
    epochs = int(state.step) // STEPS_PER_EPOCH
    np.savez(f"{directory}.npz", params=state.params, uses=uses, spread=spread, epochs=epochs)

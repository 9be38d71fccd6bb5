"""The job that the fault drill disturbs: training_job.py DIRECTORY EPOCHS."""

import hashlib
import os
import sys
import time
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

import dpjax

ROWS = 200
directory, epochs = sys.argv[1], int(sys.argv[2])
world = dpjax.init()
x, y = np.float32(np.random.default_rng(0).normal(size=(2, ROWS, 256)))
examples = [{"x": x[i], "y": y[i], "id": i} for i in range(ROWS)]


def open_data(kind: str, size: int) -> Any:
    if kind == "batches":
        return dpjax.batches(examples, size, epochs=epochs, shuffle=True)
    own, size = examples[world.rank :: world.size], size // world.size
    if kind == "Grain":
        import grain

        dataset = grain.MapDataset.source(own).shuffle(0).batch(size)
        loader = dataset.to_iter_dataset(grain.ReadOptions(num_threads=2))
    else:
        import torch
        from torchdata.stateful_dataloader import StatefulDataLoader

        seeded = torch.Generator().manual_seed(0)
        loader = StatefulDataLoader(own, size, shuffle=True, generator=seeded)
    return dpjax.shard_batches(loader, epochs=epochs)


def loss_fn(w: jax.Array, batch: dict[str, jax.Array], ctx: dpjax.Context) -> dpjax.Output:
    keep = jax.random.bernoulli(ctx.key, float(os.environ.get("KEEP", 0.9)), batch["x"].shape)
    uses, spread = ctx.model_state
    # If every example is used once in each epoch, none is ever two uses ahead of another.
    counted = uses + jnp.zeros_like(uses).at[batch["id"]].add(1), jnp.maximum(spread, jnp.ptp(uses))
    return dpjax.Output((jnp.tanh((keep * batch["x"]) @ w) - batch["y"]) ** 2, model_state=counted)


train = open_data(os.environ.get("DATA", "batches"), int(os.environ.get("BATCH", 32)))
init, step = dpjax.make_train_step(loss_fn, optax.sgd(0.1, momentum=0.9))
with dpjax.Checkpoints(directory, data=train) as checkpoints:
    state = checkpoints.restore(init(np.zeros((256, 256)), model_state=(np.zeros(ROWS, int), 0)))
    print("training", os.getpid())
    for number, batch in enumerate(train, int(state.step) + 1):
        state, _ = step(state, batch)
        time.sleep(0.02)  # Without it, nearly every kill would fall in a save.
        if number % 20 == 0:
            checkpoints.save(state)
uses, spread = jax.device_get(state.model_state)
if (uses != epochs).any() or spread > 1:
    raise SystemExit(f"examples were used {set(uses.tolist())} times, and up to {spread} apart")
if world.is_main:
    np.save(f"{directory}.npy", state.params)
    values = b"".join(x.tobytes() for x in jax.tree.leaves(jax.device_get(state)))
    print("digest", hashlib.sha256(values).hexdigest())

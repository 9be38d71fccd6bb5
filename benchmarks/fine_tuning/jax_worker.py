"""The LoRA example's model and loss, with the step's options on, on short random rows."""

import ctypes
import gc
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

import dpjax
from benchmarks.harness import worker
from benchmarks.harness.jax_job import join, version  # noqa: F401
from examples import lora

built: dict[str, Any] = {}


def megabytes(tree: Any) -> float:
    return sum(x.nbytes for x in jax.tree.leaves(tree)) / 1e6


def resident() -> float:
    """Without what the launcher's allocator settings keep for later."""
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    return worker.memory()


def build(folder: str) -> dict[str, float]:
    idle = resident()
    model = lora.load(Path(folder), jnp.bfloat16, rank=8)
    loss_fn, params, _ = dpjax.nnx.split(model, lora.token_mean, wrt=nnx.LoRAParam)
    optimizer = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(1e-3))
    options: Any = {"accumulate": 2, "norms": True, "skip_nonfinite": True}
    init, built["step"] = dpjax.make_train_step(loss_fn, optimizer, **options)
    built["state"] = state = jax.block_until_ready(init(params))
    del model, params
    adapters = megabytes(state.params.filter(nnx.LoRAParam))
    sizes = {"base": megabytes(state.params) - adapters, "adapters": adapters}
    sizes["adapters with their optimizer's state"] = adapters + megabytes(state.opt_state)
    sizes["resident above idle, after init"] = resident() - idle
    run(1)
    return sizes | {"and after a step, with the compiler's memory": resident() - idle}


def run(count: int) -> None:
    rows = np.random.default_rng(dpjax.init().rank).integers(50257, size=(count, 2, 9))
    loader = ({"tokens": x[:, :-1], "next": x[:, 1:], "real": x[:, 1:] > 0} for x in rows)
    for batch in dpjax.shard_batches(loader, pad=0):
        built["state"], _ = built["step"](built["state"], batch)
    jax.block_until_ready(built["state"])


def save(folder: str, count: int) -> None:
    with dpjax.Checkpoints(folder, keep=None) as checkpoints:
        for _ in range(count):
            run(1)
            checkpoints.save(built["state"])

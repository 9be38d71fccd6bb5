"""The two variants of `first_steps`: 120 layers of width 64, with Adam."""

import gc
from time import perf_counter
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

import dpjax
from benchmarks.harness.jax_job import join  # noqa: F401

variants: dict[str, list[Any]] = {}
"""Each one's step, state and batch."""
optimizer = optax.adam(1e-4)


def loss_fn(params: Any, x: jax.Array) -> jax.Array:
    for w, b in params:
        x = jnp.tanh(x @ w + b)
    return jnp.mean(x**2)


def by_hand(state: Any, x: jax.Array) -> Any:
    params, opt_state = state
    loss, grads = jax.lax.pmean(jax.value_and_grad(loss_fn)(params, x), "data")
    updates, opt_state = optimizer.update(grads, opt_state)
    return (optax.apply_updates(params, updates), opt_state), loss


def build() -> None:
    """Compiles each variant, by its first step."""
    world, rng = dpjax.init(), np.random.default_rng(0)
    params = [(np.float32(rng.normal(size=(64, 64)) / 8), np.zeros(64, "f4")) for _ in range(120)]
    batch = dpjax.shard(np.random.default_rng(world.rank).random((32, 64), np.float32))
    init, step = dpjax.make_train_step(loss_fn, optimizer)
    specs = {"in_specs": (jax.P(), jax.P("data")), "out_specs": jax.P(), "check_vma": False}
    plain = jax.jit(jax.shard_map(by_hand, mesh=world.mesh, **specs), donate_argnums=0)
    theirs = init(params)
    variants["dpjax"] = [step, init(params), batch]
    variants["pmean"] = [plain, (theirs.params, theirs.opt_state), batch.data]
    for name in variants:
        time(name, 1)
    # A full collection of what compiling left takes eight steps' time, in whichever variant's turn
    # it falls. What the steps themselves allocate is still collected, and timed.
    gc.freeze()


def time(name: str, count: int) -> dict[str, float]:
    step, state, batch = variants[name]
    dpjax.host.barrier()
    start = perf_counter()
    for _ in range(count):
        state, _ = step(state, batch)
    variants[name][1] = jax.block_until_ready(state)
    return {"ms": 1e3 * (perf_counter() - start) / count}

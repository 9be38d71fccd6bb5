"""The JAX side of the benchmarks of sharded parameters."""

import functools
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.experimental.multihost_utils import process_allgather

import dpjax
from benchmarks.harness import worker
from benchmarks.harness.jax_job import join, version  # noqa: F401
from benchmarks.sparse.jax_worker import OPTIMIZER, losses
from benchmarks.workloads import embeddings, models, networks_jax

built: dict[str, list[Any]] = {}


def plain(model: str, shardings: Any, gathers: bool) -> Any:
    """With `gathers`, a constraint asks for whole parameters. Otherwise XLA decides."""
    norm, whole = networks_jax.batch_norm(nn.BatchNorm(False)), shardings.step

    def loss(params: Any, batch: Any) -> jax.Array:
        params = jax.lax.with_sharding_constraint(params, whole) if gathers else params
        return networks_jax.losses(model, norm, params, batch).mean()

    def step(state: dpjax.TrainState, batch: dpjax.Batch) -> Any:
        value, grads = jax.value_and_grad(loss)(state.params, batch.data)
        updates, opt_state = networks_jax.optimizer(model).update(grads, state.opt_state)
        params = optax.apply_updates(state.params, updates)
        return dpjax.TrainState(params, opt_state, None, state.step + 1, state.key), value

    return jax.jit(step, out_shardings=(shardings, whole), donate_argnums=0)


def build(model: str, variant: str) -> np.ndarray:
    """Compiles a variant, and returns how its first steps move the parameters."""
    init, step = networks_jax.ours(model, shard_params=True)
    state = init(models.parameters(model))
    if variant != "dpjax":
        step = plain(model, jax.tree.map(lambda x: x.sharding, state), variant == "jit gathering")
    built[variant] = [step, state, dpjax.shard(models.rows(model, dpjax.init().rank, False))]
    run(variant, models.first_steps(model))
    return models.movement(model, process_allgather(built[variant][1].params, tiled=True))


def build_table(rows: int, distinct: int, sparse: bool) -> None:
    """The sparse benchmark's model, of whose lookups only `distinct` differ on each process."""
    options: Any = {"sparse": ["table"] if sparse else [], "shard_params": True}
    init, step = dpjax.make_train_step(losses, OPTIMIZER, **options)
    shape = rows, embeddings.WIDTH
    state = init(lambda: {"table": jnp.full(shape, embeddings.START), "out": embeddings.READ_OUT})
    ids, targets = embeddings.batches("uniform", rows, dpjax.init().rank)[0]
    built["table"] = [step, state, dpjax.shard((ids[np.arange(len(ids)) % distinct], targets))]
    run("table", 1)


def run(variant: str, count: int) -> None:
    step, state, batch = built[variant]
    for _ in range(count):
        state, _ = step(state, batch)
    built[variant][1] = jax.block_until_ready(state)


def time(variant: str, count: int) -> dict[str, float]:
    return worker.timed(functools.partial(run, variant), dpjax.host.barrier, count)


def life(layers: int, width: int, shard_params: bool, directory: str) -> dict[str, float]:
    """The peak resident MB above this idle process's, up to the end of each stage of a run."""

    def make_params() -> jax.Array:
        return jax.random.normal(jax.random.key(0), (layers, width, width)) / width**0.5

    def loss_fn(params: jax.Array, x: jax.Array) -> jax.Array:
        return jax.lax.scan(lambda x, w: (jnp.tanh(x @ w), None), x, params)[0] ** 2

    idle, peaks = worker.memory(), {}

    def record(stage: str, state: dpjax.TrainState) -> None:
        jax.block_until_ready(state)
        peaks[stage] = worker.memory("VmHWM") - idle

    init, step = dpjax.make_train_step(loss_fn, optax.adam(1e-3), shard_params=shard_params)
    record("init", state := init(make_params))
    record("step", state := step(state, np.ones((8, width)))[0])
    dpjax.Checkpoints(directory).save(state)
    record("save", state)
    del state
    record("restore", dpjax.Checkpoints(directory).restore(init(make_params)))
    return peaks

"""The JAX variants of the sparse benchmark."""

import functools
from typing import Any
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import PartitionSpec as P

import dpjax
from benchmarks.harness import worker
from benchmarks.harness.jax_job import join, version  # noqa: F401
from benchmarks.workloads import embeddings

OPTIMIZER = optax.adagrad(embeddings.RATE, initial_accumulator_value=1e-4, eps=0)
built: dict[str, list[Any]] = {}


def losses(params: dict[str, jax.Array], batch: Any) -> jax.Array:
    return (params["table"][batch[0]] @ params["out"] - batch[1]) ** 2


def dense_step(state: dpjax.TrainState, batch: dpjax.Batch) -> Any:
    loss, grads = jax.value_and_grad(lambda p: losses(p, batch.data).mean())(state.params)
    loss, grads = jax.lax.pmean((loss, grads), "data")
    updates, opt_state = OPTIMIZER.update(grads, state.opt_state)
    params = optax.apply_updates(state.params, updates)
    return dpjax.TrainState(params, opt_state, None, state.step + 1, state.key), loss


def build(name: str, variant: str, rows: int) -> float:
    """Returns the MB of the compiled step's temporaries."""
    mesh = dpjax.init().mesh
    init, step = dpjax.make_train_step(losses, OPTIMIZER, sparse=["table"])
    if variant == "dense":
        specs = {"in_specs": (P(), P("data")), "out_specs": P(), "check_vma": False}
        step = jax.jit(jax.shard_map(dense_step, mesh=mesh, **specs), donate_argnums=0)

    def start() -> dpjax.TrainState:
        table = jnp.full((rows, embeddings.WIDTH), embeddings.START, jnp.float32)
        return init({"table": table, "out": embeddings.READ_OUT})

    built[name] = [step, jax.jit(start, out_shardings=jax.NamedSharding(mesh, P()))(), None]
    use_ids(name, "uniform")
    method = "padded" if variant == "pad to max" else "auto"

    def gather(*args: Any, **_: Any) -> dpjax.Ragged:
        return dpjax.all_gather_ragged(*args, method=method)

    with mock.patch("dpjax._collectives.sparse_rows.all_gather_ragged", gather):
        run(name, 2)
        compiled = step.lower(built[name][1], built[name][2][0]).compile()
    return compiled.memory_analysis().temp_size_in_bytes / 1e6


def use_ids(name: str, kind: str) -> None:
    rows = len(built[name][1].params["table"])
    built[name][2] = [dpjax.shard(b) for b in embeddings.batches(kind, rows, dpjax.init().rank)]


def first_rows(name: str) -> np.ndarray:
    return np.array(built[name][1].params["table"][:1000])


def program(name: str) -> str:
    step, state, batches = built[name]
    return step.lower(state, batches[0]).as_text()


def run(name: str, count: int) -> None:
    step, state, batches = built[name]
    for _ in range(count):
        state, _ = step(state, batches[0])
        batches.append(batches.pop(0))
    built[name][1] = jax.block_until_ready(state)


def time(name: str, count: int) -> dict[str, float]:
    return worker.timed(functools.partial(run, name), dpjax.host.barrier, count)

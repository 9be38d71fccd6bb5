"""Saves a state of 150 MB in the background, with dpjax or with Orbax's own manager."""

import contextlib
import time
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp

import dpjax
from benchmarks.harness.jax_job import join, version  # noqa: F401

built: dict[str, Any] = {}
_open = contextlib.ExitStack()


def build(shard_params: bool, folder: str) -> None:
    def loss_fn(params: list[jax.Array], x: jax.Array) -> jax.Array:
        for w in params:
            x = jnp.tanh(x @ w)
        return x**2

    init, step = dpjax.make_train_step(loss_fn, optax.adam(1e-3), shard_params=shard_params)
    rng = np.random.default_rng(0)
    state = init(list(rng.normal(size=(12, 1024, 1024)) / 32))
    batch = dpjax.shard(rng.normal(size=(8, 1024)))
    options = ocp.CheckpointManagerOptions(max_to_keep=3, enable_background_delete=True)
    orbax = _open.enter_context(ocp.CheckpointManager(f"{folder}/orbax", options=options))
    ours = _open.enter_context(dpjax.Checkpoints(f"{folder}/dpjax"))
    built.update(state=state, step=lambda state: step(state, batch)[0], orbax=orbax, ours=ours)


def held_up(variant: str) -> float:
    """Milliseconds for a save and the step after it, less those of a step alone.

    On the CPU, that step pays for whatever copy the save has left to it.
    """

    def seconds(saves: bool) -> float:
        dpjax.host.barrier()
        start, state = time.perf_counter(), built.pop("state")
        if saves and variant == "dpjax":
            built["ours"].save(state)
        elif saves:
            built["orbax"].save(int(state.step), args=ocp.args.StandardSave(state))
        built["state"] = jax.block_until_ready(built["step"](state))
        return time.perf_counter() - start

    alone, with_save = min(seconds(False), seconds(False)), seconds(True)
    built["orbax"].wait_until_finished()
    built["ours"].steps()
    return 1e3 * (with_save - alone)


def close() -> None:
    _open.close()

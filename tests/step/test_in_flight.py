"""Virtual CPU devices deadlock if XLA's queue of computations fills up."""

import jax
import jax.numpy as jnp
import numpy as np
import optax

import dpjax
from tests.oracle import mesh_of


def test_python_stays_within_two_steps_of_several_cpu_devices():
    def slow(w, x):
        return jax.lax.fori_loop(0, 50, lambda _, h: jnp.tanh(h @ w), x)

    init, step = dpjax.make_train_step(slow, optax.sgd(0.1), mesh=mesh_of(2))
    state, batch, losses = init(np.eye(128)), dpjax.shard(np.ones((64, 128)), mesh=mesh_of(2)), []
    for _ in range(8):
        state, metrics = step(state, batch)
        losses.append(metrics["loss"])
        assert all(loss.is_ready() for loss in losses[:-2])

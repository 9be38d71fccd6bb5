"""Whether steps give the right gradients on these devices, with dpjax's scheduling and without.

The scheduling lets collectives run beside other kernels, through options that XLA calls
experimental. A fault there would raise no error, and depends on the cards, the driver and XLA.
"""

import os
from collections.abc import Iterator
from typing import Any
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import optax

from dpjax._collectives.shards import unpadded
from dpjax._data.shard import shard
from dpjax._execute.xla_options import SCHEDULING_SWITCH, scheduling_is_on
from dpjax._runtime.mesh import replicated
from dpjax._runtime.world import init
from dpjax._step.train_step import make_train_step

Params = dict[str, Any]
_LAYERS, _STEPS, _RATE = 4, 5, 0.5
_TOLERANCE = 2e-3  # Of a leaf's largest element. Rounding stays far below it.


def checks() -> Iterator[tuple[str, bool]]:
    """Each layout's name, and whether this process got plain JAX's gradients both ways."""
    world = init()
    # On GPUs, large enough that a layer lasts about as long as its collective.
    width, rows = (1024, 256) if jax.default_backend() == "gpu" else (32, 4)
    rng = np.random.default_rng(0)
    weights = rng.standard_normal((2, _LAYERS, width, width), np.float32) / np.float32(width**0.5)
    params = {"scanned": weights[0], "unrolled": list(weights[1])}

    def rows_of(rank: int) -> np.ndarray:
        return np.random.default_rng([1, rank]).standard_normal((rows, width), np.float32)

    expected = _plain_gradients(params, np.concatenate(list(map(rows_of, range(world.size)))))
    layouts: dict[str, dict[str, Any]] = {
        "replicated": {"bucket_bytes": weights[0, 0].nbytes},
        "sharded": {"shard_params": True},
    }
    switches = {"0": "off", "1": "on"} if scheduling_is_on() else {"0": "off"}
    for name, options in layouts.items():
        for switch, word in switches.items():
            with mock.patch.dict(os.environ, {SCHEDULING_SWITCH: switch}):
                found = _gradients(params, rows_of(world.rank), options)
            is_right = all(jax.tree.leaves(jax.tree.map(_is_close, found, expected)))
            yield f"gradients of a {name} model, scheduling {word}", is_right


def _loss(params: Params, x: jax.Array) -> jax.Array:
    def layer(x: jax.Array, w: jax.Array) -> tuple[jax.Array, None]:
        return jnp.tanh(jnp.matmul(x, w, precision="highest")), None

    x, _ = jax.lax.scan(layer, x, params["scanned"])
    for w in params["unrolled"]:
        x, _ = layer(x, w)
    return jnp.mean((x - 0.5) ** 2)


def _optimizer() -> optax.GradientTransformation:
    """SGD, whose state also adds up the gradients of all steps."""
    total = optax.GradientTransformation(
        optax.tree.zeros_like, lambda grads, total, _=None: (grads, optax.tree.add(total, grads))
    )
    return optax.chain(total, optax.sgd(_RATE))


def _gradients(params: Params, rows: np.ndarray, options: dict[str, Any]) -> Params:
    init_state, step = make_train_step(_loss, _optimizer(), **options)
    state, batch = init_state(params), shard(rows)
    for _ in range(_STEPS):
        state, _ = step(state, batch)
    mesh = init().mesh
    return jax.jit(lambda x: x, out_shardings=replicated(mesh))(unpadded(state.opt_state[0], mesh))


def _plain_gradients(params: Params, batch: np.ndarray) -> Params:
    """The reference gradients, summed over the steps.

    Every device computes all of them, with no collective.
    """

    @jax.jit(out_shardings=replicated(init().mesh))
    def train(params: Params, batch: jax.Array) -> Params:
        def step(carry: Any, _: None) -> tuple[Any, None]:
            params, state = carry
            updates, state = _optimizer().update(jax.grad(_loss)(params, batch), state)
            return (optax.apply_updates(params, updates), state), None

        (_, state), _ = jax.lax.scan(step, (params, _optimizer().init(params)), length=_STEPS)
        return state[0]

    return train(params, batch)


def _is_close(found: jax.Array, expected: jax.Array) -> bool:
    reference = np.asarray(expected.addressable_data(0))
    errors = [np.abs(copy.data - reference).max() for copy in found.addressable_shards]
    return all(error <= _TOLERANCE * np.abs(reference).max() for error in errors)

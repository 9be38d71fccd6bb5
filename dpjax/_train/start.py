"""The first state of a run."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import Mesh

from dpjax._checks import check_count
from dpjax._host.exchange import exchange
from dpjax._train.state import TrainState, as_array, check_trainable, from_main
from dpjax._train.tables import find_tables
from dpjax._trees import PyTree, describe, map_named
from dpjax._world.compat import is_tracing
from dpjax._world.mesh import replicated, using


def first_state(
    optimizer: optax.GradientTransformation,
    mesh: Mesh,
    sparse: tuple[str, ...],
    params: PyTree,
    *,
    model_state: PyTree = None,
    seed: int = 0,
) -> TrainState:
    """The first state, from process 0's values. The caller's arrays stay usable."""

    def prepare() -> tuple[dict[str, str], list[Any]]:
        nonlocal params, model_state, seed
        params = map_named(as_array, params, "params")
        model_state = map_named(as_array, model_state, "model_state")
        check_trainable(params)
        find_tables(params, sparse)
        seed = check_count("seed", seed, 0)
        shapes = describe(params, "params") | describe(model_state, "model_state")
        return {"call": "init", **shapes}, []

    def start(params: PyTree, seed: jax.Array) -> PyTree:
        key = jax.random.fold_in(jax.random.key(seed[1]), seed[0])
        # A weakly typed leaf would come out of the first step strong, and compile a second.
        opt_state = jax.tree.map(_strong, optimizer.init(params))
        return opt_state, jnp.zeros((), jnp.int32), jax.random.key_data(key)

    exchange(prepare, advice="Every process must build the same model.")
    first = params, model_state, np.array(divmod(seed % 2**64, 2**32), np.uint32)
    params, model_state, words = first if is_tracing() else from_main(first, mesh)
    with using(mesh):
        opt_state, step, key = jax.jit(start, out_shardings=replicated(mesh))(params, words)
    return TrainState(params, opt_state, model_state, step, key)


def _strong(x: Any) -> jax.Array:
    x = jnp.asarray(x)
    return x.astype(x.dtype) if x.weak_type else x

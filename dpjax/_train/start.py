"""The first state of a run."""

import dataclasses
from typing import Any, Protocol

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import Mesh

from dpjax._checks import check_count
from dpjax._collectives.low_rank import PowerSGD, first_memory
from dpjax._host.exchange import agree
from dpjax._train.layout import is_split, state_specs, to_stored
from dpjax._train.options import Options
from dpjax._train.state import TrainState, as_array, check_trainable, from_main
from dpjax._train.tables import find_tables
from dpjax._trees import PyTree, describe, map_named
from dpjax._world.compat import is_tracing
from dpjax._world.mesh import shardings_of, using


class Init(Protocol):
    """What `make_train_step` returns beside the step."""

    def __call__(self, params: PyTree, *, model_state: PyTree = None, seed: int = 0) -> TrainState:
        """The first state, from process 0's values. The caller's arrays stay usable."""


def first_state(
    optimizer: optax.GradientTransformation,
    mesh: Mesh,
    options: Options,
    params: PyTree,
    *,
    model_state: PyTree = None,
    seed: int = 0,
) -> TrainState:
    def prepare() -> dict[str, str]:
        nonlocal params, model_state, seed
        params = map_named(as_array, params, "params")
        model_state = map_named(as_array, model_state, "model_state")
        check_trainable(params)
        find_tables(params, options.sparse)
        seed = check_count("seed", seed, 0)
        shapes = describe(params, "params") | describe(model_state, "model_state")
        return {"call": "init", **shapes}

    def start(params: PyTree, seed: jax.Array) -> TrainState:
        key = jax.random.fold_in(jax.random.key(seed[1]), seed[0])
        # A weakly typed leaf would come out of the first step strong, and compile a second.
        opt_state, memory = jax.tree.map(_strong, optimizer.init(params)), None
        if options.shard_optimizer:
            opt_state = to_stored(opt_state, mesh.size)
        if isinstance(options.compression, PowerSGD):
            tables = find_tables(params, options.sparse)
            dense = {n: x for n, x in enumerate(jax.tree.leaves(params)) if n not in tables}
            memory = first_memory(dense, options.compression.rank, mesh.size)
        step = jnp.zeros((), jnp.int32)
        return TrainState(None, opt_state, None, step, jax.random.key_data(key), memory)

    if is_tracing():  # As for `explain`, which one process may call alone.
        prepare()
    else:
        agree(prepare, "Every process must build the same model.")
    first = params, model_state, np.array(divmod(seed % 2**64, 2**32), np.uint32)
    params, model_state, words = first if is_tracing() else from_main(first, mesh)
    with using(mesh):
        specs: Any = jax.P()
        if is_split(options):
            like = dataclasses.replace(jax.eval_shape(start, params, words), params=params)
            specs = state_specs(optimizer, options, like)
        state = jax.jit(start, out_shardings=shardings_of(mesh, specs))(params, words)
    return dataclasses.replace(state, params=params, model_state=model_state)


def _strong(x: Any) -> jax.Array:
    x = jnp.asarray(x)
    return x.astype(x.dtype) if x.weak_type else x

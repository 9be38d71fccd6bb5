"""The first state of a run."""

import dataclasses
from collections.abc import Callable
from typing import Any, Protocol

import jax
import jax.numpy as jnp
import numpy as np
import optax

from dpjax._core.checks import check_count
from dpjax._core.state import TrainState
from dpjax._core.trees import PyTree, describe, map_named
from dpjax._execute.replicate import as_array, from_main
from dpjax._host.exchange import agree
from dpjax._runtime.compat import is_tracing
from dpjax._runtime.mesh import shardings_of, using
from dpjax._step.layout import first_reducer_state, state_specs, stored_opt_state
from dpjax._step.plan import StepPlan


class Init(Protocol):
    """What `make_train_step` returns beside the step."""

    def __call__(self, params: PyTree, *, model_state: PyTree = None, seed: int = 0) -> TrainState:
        """The first state, from process 0's values. The caller's arrays stay usable."""


def first_state(
    optimizer: optax.GradientTransformation,
    plan_for: Callable[[PyTree], StepPlan],
    params: PyTree,
    *,
    model_state: PyTree = None,
    seed: int = 0,
) -> TrainState:
    def prepare() -> dict[str, str]:
        nonlocal params, model_state, seed
        params = map_named(as_array, params, "params")
        model_state = map_named(as_array, model_state, "model_state")
        plan_for(params)  # So that what it refuses on one process is raised on all.
        seed = check_count("seed", seed, 0)
        shapes = describe(params, "params") | describe(model_state, "model_state")
        return {"call": "init", **shapes}

    def start(params: PyTree, seed: jax.Array) -> TrainState:
        key = jax.random.fold_in(jax.random.key(seed[1]), seed[0])
        # A weakly typed leaf would come out of the first step strong, and compile a second.
        opt_state = stored_opt_state(plan, jax.tree.map(_strong, optimizer.init(params)))
        step, compression = jnp.zeros((), jnp.int32), first_reducer_state(plan, params)
        return TrainState(None, opt_state, None, step, jax.random.key_data(key), compression)

    if is_tracing():  # As for `explain`, which one process may call alone.
        prepare()
    else:
        agree(prepare, "Every process must build the same model.")
    plan = plan_for(params)
    mesh = plan.topology.mesh
    first = params, model_state, np.array(divmod(seed % 2**64, 2**32), np.uint32)
    params, model_state, words = first if is_tracing() else from_main(first, mesh)
    with using(mesh):
        shardings = shardings_of(mesh, state_specs(plan, params))
        state = jax.jit(start, out_shardings=shardings)(params, words)
    return dataclasses.replace(state, params=params, model_state=model_state)


def _strong(x: Any) -> jax.Array:
    x = jnp.asarray(x)
    return x.astype(x.dtype) if x.weak_type else x

"""The first state of a run."""

import dataclasses
import functools
import warnings
from collections.abc import Callable
from typing import Any, Protocol

import jax
import jax.numpy as jnp
import numpy as np
import optax

from dpjax._core.checks import check_count
from dpjax._core.dtypes import strongly_typed
from dpjax._core.optimizers import refuse_per_example_gradients
from dpjax._core.origin import Layout, Origin, new_name
from dpjax._core.per_row import carried_rows
from dpjax._core.state import TrainState
from dpjax._core.trees import PyTree, by_path, without
from dpjax._data.positions import RECORD_WORDS
from dpjax._execute.groups import meet_in_groups
from dpjax._execute.replicate import from_main
from dpjax._execute.sources import Source, source_of, warn_if_made_whole
from dpjax._host.exchange import agree
from dpjax._runtime.compat import is_tracing
from dpjax._runtime.mesh import shardings_of, using
from dpjax._step.layout import (
    checked_specs,
    first_reducer_state,
    state_specs,
    stored_opt_state,
    whole_opt_state,
)
from dpjax._step.plan import StepPlan, sharding_warnings


class Init(Protocol):
    """What `make_train_step` returns beside the step."""

    def __call__(self, params: PyTree, *, model_state: PyTree = None, seed: int = 0) -> TrainState:
        """The first state, from process 0's values. The caller's arrays stay usable.

        `params` and `model_state` may be functions of no arguments that return them. Those are
        compiled, so that each device makes only its own shards.
        """


def first_state(
    optimizer: optax.GradientTransformation,
    plan_for: Callable[[PyTree], StepPlan],
    params: PyTree,
    *,
    model_state: PyTree = None,
    seed: int = 0,
) -> TrainState:
    sources: list[Source] = []

    def prepare() -> dict[str, str]:
        nonlocal seed
        sources.extend([source_of(params, "params"), source_of(model_state, "model_state")])
        # So that what these refuse on one process is raised on all.
        layout = plan_for(sources[0].shapes).choice.layout
        carried_rows(sources[1].shapes)
        seed = check_count("seed", seed, 0)
        return (
            {"call": "init", "what is sharded": repr(layout)} | sources[0].terms | sources[1].terms
        )

    def start(params: PyTree, seed: jax.Array) -> TrainState:
        key = jax.random.fold_in(jax.random.key(seed[1]), seed[0])
        opt_state = optimizer.init(without(params, plan.frozen))
        refuse_per_example_gradients(opt_state)
        opt_state = jax.tree.map(lambda x: strongly_typed(jnp.asarray(x)), opt_state)
        opt_state = stored_opt_state(plan, opt_state)
        step, compression = jnp.zeros((), jnp.int32), first_reducer_state(plan, params)
        key, position = jax.random.key_data(key), jnp.zeros(RECORD_WORDS, jnp.uint32)
        return TrainState(None, opt_state, None, step, key, compression, position=position)

    if is_tracing():  # As for `explain`, which one process may call alone.
        prepare()
    else:
        agree(prepare, "Every process must build the same model.")
    plan = plan_for(sources[0].shapes)
    mesh = plan.topology.mesh
    words: Any = np.array(divmod(seed % 2**64, 2**32), np.uint32)
    shardings = shardings_of(mesh, state_specs(plan, *(source.shapes for source in sources)))
    if not is_tracing():
        meet_in_groups(plan.topology)
        words = from_main({"seed": words}, mesh, {})["seed"]
    for message in sharding_warnings(plan):
        warnings.warn(message, stacklevel=2)
    if not plan.shards_params:  # With it, the warning above names those that matter.
        warn_if_made_whole(params, shardings.params, mesh)
    with using(mesh):
        params = sources[0].place(shardings.params, mesh)
        model_state = sources[1].place(shardings.model_state, mesh)
        rest = dataclasses.replace(shardings, params=None, model_state=None)
        state = jax.jit(start, out_shardings=rest)(params, words)
    state = dataclasses.replace(state, params=params, model_state=model_state)
    return dataclasses.replace(state, origin=Origin(_layout(plan, shardings, state), new_name()))


def _layout(plan: StepPlan, shardings: TrainState, state: TrainState) -> Layout:
    each = by_path(jax.tree.broadcast(shardings, state))
    return Layout(each, frozenset(plan.frozen), plan.choice.layout, is_tracing())


def as_stored_by(plan: StepPlan, state: TrainState) -> TrainState:
    """The state of any layout, with the leaves that the plan's layout stores."""
    opt_state = stored_opt_state(plan, whole_opt_state(state.opt_state))
    return dataclasses.replace(state, opt_state=opt_state)


def moved(plan: StepPlan, state: TrainState) -> TrainState:
    """The state in the plan's layout. Its own arrays are deleted, since the step needs the room."""
    mesh, convert = plan.topology.mesh, functools.partial(as_stored_by, plan)
    meet_in_groups(plan.topology)
    shardings = shardings_of(mesh, checked_specs(plan, jax.eval_shape(convert, state)))
    with using(mesh), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Some donated buffers were not usable")
        new = jax.jit(convert, out_shardings=shardings, donate_argnums=0)(state)
    for x in jax.tree.leaves(state):
        if isinstance(x, jax.Array):
            x.delete()
    origin = dataclasses.replace(state.origin, layout=_layout(plan, shardings, new))
    return dataclasses.replace(new, origin=origin)

"""The stored form of the state and its shardings, from the plan."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec as P

from dpjax._collectives.shards import Shard, flat_padded, in_shape, is_shard
from dpjax._core.dtypes import is_key
from dpjax._core.per_row import carried_rows, is_per_row
from dpjax._core.placement import FLATTENED, REPLICATED, PerDevice
from dpjax._core.state import ReducerState, TrainState, is_reducer_state
from dpjax._core.trees import (
    PyTree,
    by_path,
    describe,
    differences,
    from_paths,
    listing,
    without,
)
from dpjax._reducers.types import States
from dpjax._step.plan import LeafPlan, StepPlan

_OTHER_STEP = (
    "Start from the init that came with this step. To carry a run over, save it with "
    "dpjax.Checkpoints and restore it into that state."
)


def stored_opt_state(plan: StepPlan, opt_state: PyTree) -> PyTree:
    """The optimizer's state as it is stored.

    A leaf keeps its shape, unless it is sharded and no axis divides evenly.
    """

    def stored(leaf: LeafPlan, x: jax.Array) -> Any:
        padded = leaf.placement == FLATTENED
        return Shard(flat_padded(x, plan.topology.shards), x.shape) if padded else x

    return opt_state if plan.opt_state is None else jax.tree.map(stored, plan.opt_state, opt_state)


def whole_opt_state(opt_state: PyTree) -> PyTree:
    """The inverse of `stored_opt_state`, on global arrays."""
    return jax.tree.map(
        lambda x: in_shape(x.data, x.shape) if is_shard(x) else x, opt_state, is_leaf=is_shard
    )


def as_shards(plan: StepPlan, state: TrainState) -> tuple[PyTree, PyTree]:
    """Inside a step, the parameters and the optimizer's state, with each sharded leaf a `Shard`."""
    if plan.opt_state is None:
        return state.params, state.opt_state
    plans, structure = jax.tree.flatten((from_paths(state.params, plan.params), plan.opt_state))
    return structure.unflatten(
        x if leaf.placement == REPLICATED else Shard(x, leaf.shape, leaf.dim)
        for leaf, x in zip(plans, jax.tree.leaves((state.params, state.opt_state)), strict=True)
    )


def as_stored(state: TrainState, new: tuple[PyTree, PyTree]) -> tuple[PyTree, PyTree]:
    """The inverse of `as_shards`."""
    return jax.tree.structure((state.params, state.opt_state)).unflatten(jax.tree.leaves(new))


def first_reducer_state(plan: StepPlan, params: PyTree) -> PyTree:
    """A tree like `params` of `ReducerState`s and Nones, or None if no reducer keeps any."""
    states = {path: leaf.reducer.init(leaf.like) for path, leaf in plan.params.items()}
    for path, state in states.items():
        if state:
            errors = jnp.broadcast_to(state.error, (plan.topology.replicas, *state.error.shape))
            states[path] = state._replace(error=errors)
    return from_paths(params, dict.fromkeys(plan.frozen) | states) if any(states.values()) else None


def own_reducer_states(state: TrainState) -> States:
    """Inside a step, this device's reducer states, with each error's first axis dropped.

    That axis has only this device's entry.
    """
    states = by_path(state.compression, is_reducer_state)
    return {path: own._replace(error=own.error[0]) for path, own in states.items()}


def stored_reducer_states(state: TrainState, states: States) -> PyTree:
    """The inverse of `own_reducer_states`."""
    paths = by_path(state.compression, is_reducer_state)
    stacked = (states[path]._replace(error=states[path].error[None]) for path in paths)
    return jax.tree.structure(state.compression, is_reducer_state).unflatten(stacked)


def _reducer_shapes(plan: StepPlan, params: PyTree) -> PyTree:
    return jax.eval_shape(lambda: first_reducer_state(plan, params))


def _model_state_specs(plan: StepPlan, model_state: PyTree) -> PyTree:
    """The model state's specs.

    `PerRow` values are split along the batch axis, if that divides evenly. The rest is replicated.
    """
    length, topology = carried_rows(model_state), plan.topology
    whole, by_rows = REPLICATED.spec(topology), P(topology.replica_axis)
    if length is None or length % topology.replicas:
        return whole

    def one(node: Any) -> PyTree:
        return jax.tree.map(
            lambda x: by_rows if is_per_row(node) and not is_key(x) else whole, node
        )

    return jax.tree.map(one, model_state, is_leaf=is_per_row)


def state_specs(plan: StepPlan, params: PyTree, model_state: PyTree) -> TrainState:
    """A prefix of the state with the `PartitionSpec` of each leaf's placement."""
    topology, whole = plan.topology, REPLICATED.spec(plan.topology)
    opt_state = jax.tree.map(lambda leaf: leaf.placement.spec(topology), plan.opt_state)
    opt_state = whole if opt_state is None else opt_state
    per_reducer = ReducerState(PerDevice().spec(topology), whole)
    shapes = _reducer_shapes(plan, params)
    reducers = jax.tree.map(lambda _: per_reducer, shapes, is_leaf=is_reducer_state)
    own = {
        path: leaf.placement.spec(topology) for path, leaf in (plan.params | plan.frozen).items()
    }
    specs = from_paths(params, own) if plan.gatherer.is_needed else whole
    carried = _model_state_specs(plan, model_state)
    rest: Any = dict.fromkeys(["step", "key", "position", "origin"], whole)
    return TrainState(specs, opt_state, carried, compression=reducers, **rest)


def check_trained_leaves(plan: StepPlan, state: TrainState, optimizer: Any) -> None:
    """Raises if the optimizer's state was made for other parameters than those that are trained."""
    expected = jax.eval_shape(optimizer.init, without(state.params, plan.frozen))
    odd = sorted(by_path(expected).keys() ^ by_path(state.opt_state, is_shard).keys())
    if odd:
        raise ValueError(
            "opt_state was made for another trainable, or for another optimizer. Only it, or only "
            f"this step, has:{listing(('opt_state' + path for path in odd), 4)}To freeze or "
            "unfreeze parameters, start a new optimizer state with this step's init: "
            "dataclasses.replace(init(state.params, model_state=state.model_state), "
            "step=state.step, key=state.key, position=state.position)."
        )


def checked_specs(plan: StepPlan, state: TrainState) -> TrainState:
    """The specs for `state`, which must have been made for this plan."""
    expected = _reducer_shapes(plan, state.params)
    sides = (describe(tree, "compression") for tree in (state.compression, expected))
    if wrong := differences(*sides):
        lines = [f"{name}: {given}, where this step has {own}" for name, given, own in wrong]
        raise ValueError(f"the state is not for this compression:{listing(lines)}{_OTHER_STEP}")
    # A subclass of `TrainState` may have further fields, which are replicated.
    fields = vars(state_specs(plan, state.params, state.model_state))
    specs = dataclasses.replace(jax.tree.map(lambda _: P(), state), **fields)
    if plan.opt_state is None:
        if any(map(is_shard, jax.tree.leaves(state.opt_state, is_shard))):
            raise ValueError(f"opt_state is sharded, and this step's is not. {_OTHER_STEP}")
        return specs
    whole = jax.tree.map(lambda leaf: leaf.like, plan.opt_state)
    stored = jax.tree.leaves(jax.eval_shape(functools.partial(stored_opt_state, plan), whole))
    given, structure = jax.tree.flatten(state.opt_state)
    if list(map(np.shape, stored)) != list(map(np.shape, given)):
        raise ValueError(f"opt_state is not this sharded optimizer's. {_OTHER_STEP}")
    leaves = [leaf.placement.spec(plan.topology) for leaf in jax.tree.leaves(plan.opt_state)]
    return dataclasses.replace(specs, opt_state=structure.unflatten(leaves))

"""From each device's sums to the global gradient: every leaf through its reducer, one division."""

import operator

import jax
import jax.numpy as jnp
from jax import lax

from dpjax._collectives.sparse_rows import is_sparse, map_values
from dpjax._collectives.totals import as_floats, from_floats, over_devices
from dpjax._core.trees import PyTree, by_path, named_leaves
from dpjax._loss.means import Mean, as_float, either, is_mean
from dpjax._loss.model_state import contribution, merged_state, with_finished
from dpjax._loss.objective import ROWS, Objective, op_of
from dpjax._loss.sums import TracedLoss
from dpjax._loss.types import Output
from dpjax._reducers.all_reduce import AllReduce
from dpjax._reducers.types import Communicator, Grads, Stage, States
from dpjax._step.backward import LocalSums, Sums
from dpjax._step.plan import Order, StepPlan


def reduce(
    objective: Objective, comm: Communicator, local: LocalSums, states: States
) -> tuple[Output, Grads, States, jax.Array]:
    """The global results and gradients, the reducers' next states, and the number of real rows."""
    loss, ctx, plan, own_state = objective.loss, objective.ctx, local.plan, local.model_state
    state = contribution(own_state, loss.state_changes, loss.state_varies, local.sums.rows)
    sums, state = _in_buckets(plan, comm, local, state)
    grads, states = _run(Stage.SUMS, plan, comm, sums.grads, states)
    totals = sums.terms | _extremes(loss, local.extremes) | {ROWS: sums.rows}
    finished = objective.finish(totals)
    factor, sums = objective.factor(sums.loss, totals), sums._replace(grads={})
    if any(map(is_sparse, grads.values())):
        # Whatever reads a table must end before its update starts, or XLA copies the table.
        results = lax.optimization_barrier((grads, sums, state, own_state, finished))
        grads, sums, state, own_state, finished = results
    grads = {path: map_values(lambda x: x * factor, grads[path]) for path in plan.params}
    grads, states = _run(Stage.GRADIENTS, plan, comm, grads, states)
    casts = {p: operator.methodcaller("astype", leaf.dtype) for p, leaf in plan.params.items()}
    grads = {path: map_values(cast, grads[path]) for path, cast in casts.items()}
    state = merged_state(ctx.model_state, own_state, state, loss.state_varies, sums.rows)
    output = Output(
        sums.loss.value() if sums.loss else jnp.where(sums.rows > 0, as_float(finished.loss), 0),
        sums.loss.weight if sums.loss else sums.rows,
        either(jax.tree.map(Mean.value, sums.metrics, is_leaf=is_mean), finished.metrics, 0),
        with_finished(state, finished.model_state, sums.rows),
    )
    return output, grads, states, sums.rows


def _in_buckets(
    plan: StepPlan, comm: Communicator, local: LocalSums, state: PyTree
) -> tuple[Sums, PyTree]:
    """Reduces the gradients whose reducers take buckets, and all the other sums with them."""
    grads, terms = local.sums.grads, local.sums.terms
    due = [p for p in grads if plan.params[p].reducer.stage is Stage.BUCKETS]
    due = [path for path in due if path not in local.reduced]
    others = local.sums._replace(grads={}, terms=jax.tree.map(as_floats, terms))
    named = {name[1:]: x for name, x in by_path(others).items()}
    named |= named_leaves(state, "model_state")
    leaves = {"grads" + path: grads[path] for path in due}
    reducers = {"grads" + path: plan.params[path].reducer for path in due}
    reducers |= dict.fromkeys(named, AllReduce())
    if plan.order is Order.SCHEDULE:
        # The denominator goes first, so that updates can run beside the last buckets.
        totals = comm.in_buckets(named, reducers) | comm.in_buckets(leaves, reducers)
    else:
        # It goes in the last bucket, so no update starts before the backward pass ends. Otherwise
        # XLA copies each parameter that it overwrites early, and on the CPU makes the backward pass
        # wait for a bucket's memory.
        totals = comm.in_buckets(leaves | named, reducers)
    sums, state = jax.tree.structure((others, state)).unflatten(totals[name] for name in named)
    grads = grads | {path: totals["grads" + path] for path in due}
    return sums._replace(grads=grads, terms=jax.tree.map(from_floats, sums.terms, terms)), state


def _run(
    stage: Stage, plan: StepPlan, comm: Communicator, grads: Grads, states: States
) -> tuple[Grads, States]:
    """Calls each reducer of `stage` once, on all of its leaves."""
    reducers = {p: leaf.reducer for p, leaf in plan.params.items() if leaf.reducer.stage is stage}
    for reducer in dict.fromkeys(reducers.values()):
        own = {path: grads[path] for path in reducers if reducers[path] == reducer}
        reduced, new = reducer.reduce(own, {p: states[p] for p in own if p in states}, comm)
        grads, states = grads | reduced, states | new
    return grads, states


def _extremes(loss: TracedLoss, stacked: dict[int, jax.Array]) -> dict[int, jax.Array]:
    ops = [op_of(loss, n) for n in stacked]
    with jax.named_scope("dpjax_extremes"):
        own = [getattr(jnp, op)(x, 0) for x, op in zip(stacked.values(), ops, strict=True)]
        return dict(zip(stacked, over_devices(own, ops), strict=True))

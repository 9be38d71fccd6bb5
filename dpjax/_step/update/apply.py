"""From the global gradient to the next state."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import lax
from jax.extend import core

from dpjax._collectives.shards import is_shard
from dpjax._core.dtypes import is_inexact, loses_precision
from dpjax._core.optimizers import updates_of
from dpjax._core.state import TrainState
from dpjax._core.trees import Path, PyTree, by_path, from_paths, map_named
from dpjax._embeddings.lazy_update import lazily
from dpjax._jaxpr.interpret import bind, interpret
from dpjax._partition.shards.optimizer import ApplyGradients, update_on_shards
from dpjax._step.gradients import Gradients
from dpjax._step.layout import as_shards, as_stored
from dpjax._step.plan import StepPlan, Update
from dpjax._step.update import norms


def is_finite(gradients: Gradients, model_state: PyTree) -> jax.Array:
    """Whether a step made nothing non-finite. A running minimum may start at infinity."""
    output, grads = gradients.output, list(gradients.grads.values())
    checks = [jnp.isfinite(x).all() for x in jax.tree.leaves((output.loss, grads))]
    finite = jnp.stack(checks).all()
    checks = [finite | (output.weight == 0)]
    for old, new in zip(*map(jax.tree.leaves, (model_state, output.model_state)), strict=True):
        if is_inexact(old):
            checks.append((jnp.isfinite(new) | ~jnp.isfinite(old)).all())
    finite = jnp.stack(checks).all()
    if any(map(is_shard, grads)) or (gradients.report.carried and gradients.report.is_split):
        finite = lax.pmin(finite.astype(jnp.int32), gradients.plan.topology.replica_axis) > 0
    return finite


def select(condition: jax.Array | bool, new: PyTree, old: PyTree) -> PyTree:
    """`new` or `old`, in the dtypes of `old` so that the next step needs no new program."""

    def choose(new: Any, old: jax.Array) -> jax.Array:
        is_unchanged = condition is True and jax.typeof(new) == jax.typeof(old)
        return new if is_unchanged else jnp.where(condition, new, old).astype(old.dtype)

    return jax.tree.map(choose, new, old)


def _check_kind(name: str, new: Any, old: jax.Array) -> None:
    if is_inexact(jnp.asarray(new)) and not is_inexact(old):
        raise TypeError(
            f"{name} starts as {old.dtype}, and the optimizer returns a float for it. "
            "Make its first value a float in the optimizer's init."
        )
    if loses_precision(jnp.asarray(new), old):
        raise TypeError(
            f"{name} starts as {old.dtype}, and the optimizer returns {new.dtype} for it, which "
            "would be rounded at every step. Start from the state that this step's init makes."
        )


def for_optimizer(gradients: Gradients, params: PyTree) -> PyTree:
    """The gradients as a tree, with zeros for the leaves that are overwritten."""
    grads, scales = gradients.grads, gradients.plan.updated_by(Update.OVERWRITE)
    return from_paths(params, grads | {path: jnp.zeros_like(grads[path]) for path in scales})


def with_zeros(gradients: Gradients, plan: StepPlan, state: TrainState) -> Gradients:
    """Fills in the gradients that `freezing` spared, so that the optimizer gets its whole tree."""
    params = by_path(as_shards(plan, state)[0], is_shard)
    zeros = {p: jax.tree.map(jnp.zeros_like, params[p]) for p in params if p not in gradients.grads}
    plan = dataclasses.replace(plan, params=plan.params | gradients.plan.params)
    return gradients._replace(grads=gradients.grads | zeros, plan=plan)


def update(
    optimizer: optax.GradientTransformation,
    state: TrainState,
    gradients: Gradients,
    objective: Callable[[PyTree], tuple[jax.Array, PyTree]],
    accept: jax.Array | bool,
    with_norms: bool,
) -> tuple[PyTree, PyTree, dict[str, jax.Array]]:
    """The next parameters and optimizer state, which are the old ones unless `accept`, and norms.

    `objective` gives a line search the loss and the gradient at other parameters.
    """
    plan, grads, loss = gradients.plan, gradients.grads, gradients.output.loss
    if with_norms:
        optimizer = norms.recording(optimizer, _dense(plan))
    objective = jax.jit(objective)

    @jax.custom_jvp
    def value_fn(params: PyTree) -> jax.Array:
        return objective(params)[0]

    @value_fn.defjvp
    def _(primals: PyTree, tangents: PyTree) -> tuple[jax.Array, jax.Array]:
        value, grads = objective(*primals)
        slopes = jax.tree.map(lambda g, t: (g * t).real.sum(dtype=value.dtype), grads, *tangents)
        return value, sum(jax.tree.leaves(slopes), jnp.zeros_like(value))

    def plain(grads: PyTree, params: PyTree, opt_state: PyTree) -> tuple[PyTree, PyTree]:
        offered = None if plan.tables else value_fn
        updates, new_state = updates_of(optimizer, grads, opt_state, params, loss, offered)
        map_named(_check_kind, new_state, "opt_state", opt_state)
        return optax.apply_updates(params, updates), new_state

    def guarded(grads: PyTree, params: PyTree, opt_state: PyTree) -> tuple[PyTree, PyTree]:
        return apply_if(accept, functools.partial(plain, grads), params, opt_state)

    apply: ApplyGradients = guarded
    if gradients.report.is_split and plan.topology.replicas > 1:
        apply = update_on_shards(apply, plan.topology.link, plan.sharding, plan.limits, plan.tables)
    if plan.tables:
        # Chunks suit the CPU's cache, and would repeat the collectives of a sharded update.
        chunked = not plan.topology.link.gpu and plan.opt_state is None
        apply = lazily(apply, plain, optimizer, plan.tables, chunked)
    args = for_optimizer(gradients, state.params), *as_shards(plan, state)
    with jax.named_scope("dpjax_optimizer"):
        new, sizes = _measured(apply, gradients, *args) if with_norms else (apply(*args), {})
    params, opt_state = as_stored(state, new)
    scales = plan.updated_by(Update.OVERWRITE)

    def overwrite(path: Path, new: jax.Array, old: jax.Array) -> jax.Array:
        grad = grads[path]  # All zeros if its layer did not run. Zero is no scale.
        return select(accept & grad.any(), grad, old) if path in scales else new

    return map_named(overwrite, params, "", state.params), opt_state, sizes


def _dense(plan: StepPlan) -> list[Path]:
    return plan.updated_by(Update.DENSE) + plan.updated_by(Update.ON_SHARDS)


def _measured(
    apply: ApplyGradients, gradients: Gradients, grads: PyTree, params: PyTree, opt_state: PyTree
) -> tuple[tuple[PyTree, PyTree], dict[str, jax.Array]]:
    """Runs `apply`, whose optimizer is `norms.recording`, and returns its results and the norms."""
    plan, own, old = gradients.plan, gradients.grads, by_path(params, is_shard)
    blank = jax.tree.map(jnp.zeros_like, norms.magnitudes({p: own[p] for p in _dense(plan)}))
    before = {path: norms.rows_that_move(old[path], own[path]) for path in plan.tables}
    if before:  # Whatever reads a table must end before its update starts, or XLA copies it.
        before, grads = lax.optimization_barrier((before, grads))
    params, (opt_state, updates) = apply(grads, params, (opt_state, blank))
    new = by_path(params, is_shard)
    for path, rows in before.items():
        updates[path] = jax.tree.map(jnp.subtract, norms.rows_that_move(new[path], own[path]), rows)
    named = {"grad_norm": own, "update_norm": updates, "param_norm": new}
    lists = {name: [tree[path] for path in updates] for name, tree in named.items()}
    sizes = norms.global_norms(lists, plan.topology)
    sizes["grad_norm"] = jnp.where(gradients.has_weight, sizes["grad_norm"], 0)
    return (params, opt_state), sizes


def apply_if(condition: jax.Array | bool, fn: Callable[..., PyTree], *old: PyTree) -> PyTree:
    """`select(condition, fn(*old), old)`, with each result selected as soon as it exists.

    Selecting afterwards makes new parameters read the old momentum, which XLA must then copy before
    overwriting it. A `cond` would keep unpacking and division from fusing with the update.
    """
    if condition is True:
        return select(True, fn(*old), old)
    jaxpr = jax.make_jaxpr(fn)(*old)
    leaves, structure = jax.tree.flatten(old)
    results = jaxpr.jaxpr.outvars
    pairs = zip(results, leaves, strict=True)
    early = {id(var): x for var, x in pairs if var.aval == jax.typeof(x)}
    kept = {}

    def rule(eqn: core.JaxprEqn, args: list[Any]) -> list[Any]:
        values = bind(eqn, args)
        for i, var in enumerate(eqn.outvars):
            if id(var) in early:
                kept[id(var)] = early[id(var)]
                values[i] = jnp.where(condition, values[i], early[id(var)])
        return values

    return structure.unflatten(
        new if kept.get(id(var)) is x else select(condition, new, x)
        for var, new, x in zip(results, interpret(jaxpr, leaves, rule), leaves, strict=True)
    )

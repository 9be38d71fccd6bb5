"""From the global gradient to the next state."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import lax
from jax.extend import core

from dpjax._collectives.shards import is_shard
from dpjax._core.dtypes import is_inexact
from dpjax._core.state import TrainState
from dpjax._core.trees import Path, PyTree, from_paths, map_named
from dpjax._embeddings.lazy_update import ApplyGradients, lazily
from dpjax._jaxpr.interpret import bind, interpret
from dpjax._step.layout import as_shards, as_stored
from dpjax._step.plan import Update
from dpjax._step.sharded_update import OBJECTIVE, on_shards
from dpjax._step.value_and_grad import Gradients


def is_finite(gradients: Gradients, model_state: PyTree) -> jax.Array:
    """Whether a step made nothing non-finite. A running minimum may start at infinity."""
    output, grads = gradients.output, list(gradients.grads.values())
    checks = [jnp.isfinite(x).all() for x in jax.tree.leaves((output.loss, grads))]
    finite = jnp.stack(checks).all()
    if any(map(is_shard, grads)):
        finite = lax.pmin(finite.astype(jnp.int32), gradients.plan.topology.replica_axis) > 0
    checks = [finite | (output.weight == 0)]
    for old, new in zip(*map(jax.tree.leaves, (model_state, output.model_state)), strict=True):
        if is_inexact(old):
            checks.append((jnp.isfinite(new) | ~jnp.isfinite(old)).all())
    return jnp.stack(checks).all()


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


def for_optimizer(gradients: Gradients, params: PyTree) -> PyTree:
    """The gradients as a tree, with zeros for the leaves that are overwritten."""
    grads, scales = gradients.grads, gradients.plan.updated_by(Update.OVERWRITE)
    return from_paths(params, grads | {path: jnp.zeros_like(grads[path]) for path in scales})


def update(
    optimizer: optax.GradientTransformation,
    state: TrainState,
    gradients: Gradients,
    objective: Callable[[PyTree], tuple[jax.Array, PyTree]],
    accept: jax.Array | bool,
) -> tuple[PyTree, PyTree]:
    """The next parameters and optimizer state, which are the old ones unless `accept`.

    `objective` gives a line search the loss and the gradient at other parameters.
    """
    plan, optimizer = gradients.plan, optax.with_extra_args_support(optimizer)
    objective.__name__ = OBJECTIVE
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
        extra = {"value": gradients.output.loss, "grad": grads}
        extra |= {} if plan.tables else {"value_fn": value_fn}
        updates, new_state = optimizer.update(grads, opt_state, params, **extra)
        map_named(_check_kind, new_state, "opt_state", opt_state)
        return optax.apply_updates(params, updates), new_state

    def guarded(grads: PyTree, params: PyTree, opt_state: PyTree) -> tuple[PyTree, PyTree]:
        return apply_if(accept, functools.partial(plain, grads), params, opt_state)

    apply: ApplyGradients = guarded
    if plan.opt_state is not None:
        apply = on_shards(apply, plan)
    if plan.tables:
        # Chunks suit the CPU's cache, and would repeat the collectives of a sharded update.
        chunked = not plan.topology.link.gpu and plan.opt_state is None
        apply = lazily(apply, plain, optimizer, plan.tables, chunked)
    grads = for_optimizer(gradients, state.params)
    with jax.named_scope("dpjax_optimizer"):
        params, opt_state = as_stored(state, apply(grads, *as_shards(plan, state)))
    scales = plan.updated_by(Update.OVERWRITE)

    def overwrite(path: Path, new: jax.Array, old: jax.Array) -> jax.Array:
        grad = gradients.grads[path]  # All zeros if its layer did not run. Zero is no scale.
        return select(accept & grad.any(), grad, old) if path in scales else new

    return map_named(overwrite, params, "", state.params), opt_state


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

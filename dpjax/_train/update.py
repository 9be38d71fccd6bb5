"""From the global gradient to the next state."""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
import optax

from dpjax._train.objective import Output
from dpjax._train.state import TrainState
from dpjax._trees import PyTree, is_inexact


def is_finite(output: Output, grads: PyTree, model_state: PyTree) -> jax.Array:
    """Whether a step made nothing non-finite. A running minimum may start at infinity."""
    checks = [jnp.isfinite(x).all() for x in jax.tree.leaves((output.loss, grads))]
    for old, new in zip(*map(jax.tree.leaves, (model_state, output.model_state)), strict=True):
        if is_inexact(old):
            checks.append((jnp.isfinite(new) | ~jnp.isfinite(old)).all())
    return jnp.stack(checks).all()


def select(condition: jax.Array, new: PyTree, old: PyTree) -> PyTree:
    """`new` or `old`, in the dtypes of `old` so that the next step needs no new program."""
    return jax.tree.map(lambda n, o: jnp.where(condition, n, o).astype(o.dtype), new, old)


def updated(
    optimizer: optax.GradientTransformation,
    state: TrainState,
    output: Output,
    grads: PyTree,
    objective: Callable[[PyTree], tuple[jax.Array, PyTree]],
    accept: jax.Array,
) -> TrainState:
    """Applies the optimizer if `accept`. `objective` gives line searches a loss and gradient."""

    @jax.custom_jvp
    def value_fn(params: PyTree) -> jax.Array:
        return objective(params)[0]

    @value_fn.defjvp
    def _(primals: PyTree, tangents: PyTree) -> tuple[jax.Array, jax.Array]:
        value, grads = objective(*primals)
        slopes = jax.tree.map(lambda g, t: (g * t).real.sum(dtype=value.dtype), grads, *tangents)
        return value, sum(jax.tree.leaves(slopes), jnp.zeros_like(value))

    with jax.named_scope("dpjax_optimizer"):
        updates, opt_state = optax.with_extra_args_support(optimizer).update(
            grads, state.opt_state, state.params, value=output.loss, grad=grads, value_fn=value_fn
        )
        params = optax.apply_updates(state.params, updates)
        params, opt_state = select(accept, (params, opt_state), (state.params, state.opt_state))
    return dataclasses.replace(state, params=params, opt_state=opt_state)

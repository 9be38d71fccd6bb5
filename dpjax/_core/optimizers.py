"""Calling any Optax transformation, and naming those that a step cannot run."""

import operator
import re
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax

from dpjax._core.dtypes import is_floating, loses_precision
from dpjax._core.trees import Path, PyTree, by_path

# Optimizers are recognised by their state, since a transformation is only a pair of closures.
_UNSUPPORTED = {
    optax.LookaheadState: (
        "optax.lookahead takes gradients for only the fast half of its parameters. Keep the slow "
        "weights in the state of a transformation of your own, or average weights as the manual's "
        "recipes do."
    ),
    optax.contrib.HutchinsonState: (
        "optax.contrib.sophia and hutchinson_estimator_diag_hessian differentiate the loss twice, "
        "which a step cannot do exactly. Choose a first-order optimizer."
    ),
}


def states_of(opt_state: PyTree, kind: type | tuple[type, ...]) -> list[Any]:
    """The outermost parts of `opt_state` that are instances of `kind`."""
    nodes = jax.tree.leaves(opt_state, lambda node: isinstance(node, kind))
    return [node for node in nodes if isinstance(node, kind)]


def refuse_per_example_gradients(opt_state: PyTree) -> None:
    """Raises if the optimizer needs a gradient for each example.

    Such a transformation would run, and take a parameter's first axis for the examples.
    """
    if states_of(opt_state, optax.contrib.DifferentiallyPrivateAggregateState):
        raise ValueError(
            "optax.contrib.dpsgd and differentially_private_aggregate need a gradient for each "
            "example, and a step gives the optimizer their mean. Clip each example's gradient in "
            "the loss, as the manual's recipes do, and use optax.add_noise."
        )


def updates_of(
    optimizer: optax.GradientTransformation,
    grads: PyTree,
    opt_state: PyTree,
    params: PyTree,
    value: jax.Array,
    value_fn: Callable[[PyTree], jax.Array] | None,
) -> tuple[PyTree, PyTree]:
    """`optimizer.update`, with those of Optax's extra arguments that it takes."""
    extra: dict[str, Any] = {"value": value, "grad": grads}
    if value_fn:
        extra["value_fn"] = value_fn
        if states_of(opt_state, optax.contrib.SAMState):  # A line search would refuse this one.
            extra["grad_fn"] = lambda params, _: jax.grad(value_fn)(params)
    update = optax.with_extra_args_support(optimizer).update
    while True:
        try:
            return update(grads, opt_state, params, **extra)
        except Exception as error:
            # A signature would not tell, since `optax.chain` takes everything and passes it on.
            refused = re.search(r"unexpected keyword argument '(\w+)'", str(error))
            if isinstance(error, TypeError) and refused and refused[1] in extra:
                del extra[refused[1]]
                continue
            for kind, message in _UNSUPPORTED.items():
                if states_of(opt_state, kind):
                    raise ValueError(message) from error
            raise


def with_lasting_dtypes(optimizer: optax.GradientTransformation) -> optax.GradientTransformation:
    """`optimizer`, whose first state has the dtypes that it would have after some updates.

    Optax makes moments in the parameters' dtype, and promotes them when it adds wider gradients, as
    after a cast to float32. A step keeps its state's dtypes, so they must be wide from the start.
    """

    def widened(old: Any, new: Any) -> Any:
        return old.astype(new.dtype) if loses_precision(new, jnp.asarray(old)) else old

    def init(params: PyTree) -> PyTree:
        def after_one(state: PyTree) -> PyTree:
            return updates_of(optimizer, params, state, params, jnp.zeros(()), _no_loss)[1]

        state = optimizer.init(params)
        while any(_is_narrow(jax.typeof(x)) for x in jax.tree.leaves(state)):
            before, state = state, jax.tree.map(widened, state, jax.eval_shape(after_one, state))
            if all(map(operator.is_, *map(jax.tree.leaves, (before, state)))):
                break
        return state

    return optax.GradientTransformationExtraArgs(
        init, optax.with_extra_args_support(optimizer).update
    )


def _is_narrow(x: Any) -> bool:
    return is_floating(x) and x.dtype.itemsize < 4


def _no_loss(params: PyTree) -> jax.Array:
    """Stands for the loss where only a line search's dtypes are read."""
    return jnp.zeros(())


def unread_gradients(
    optimizer: optax.GradientTransformation, params: PyTree, opt_state: PyTree
) -> set[Path]:
    """The paths of the gradients that the optimizer does not read.

    A mask sends them to `optax.set_to_zero`, as `optax.freeze` does.
    """
    if not states_of(opt_state, optax.MaskedState):
        return set()

    def update(grads: PyTree, params: PyTree) -> PyTree:
        return updates_of(optimizer, grads, optimizer.init(params), params, jnp.zeros(()), None)

    try:
        jaxpr = jax.make_jaxpr(update)(params, params).jaxpr
    except Exception:  # A line search needs the loss. The step itself reports any real fault.
        return set()
    read = {id(x) for eqn in jaxpr.eqns for x in eqn.invars} | set(map(id, jaxpr.outvars))
    return {p for p, x in zip(by_path(params), jaxpr.invars, strict=False) if id(x) not in read}

"""Gathering a shard, with a backward rule that reduce-scatters the gradient.

Each device has its own term of the gradient of a whole array. The gradient of a shard is always
*complete*: summed over all devices, in all groups. Every rule that leads from a shard to a whole
array must keep to that.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_derivatives import SymbolicZero

from dpjax._core.dtypes import is_floating, is_inexact
from dpjax._core.topology import traced_platform
from dpjax._partition.shards.weights import Weight

Scatter = Callable[[jax.Array, int], jax.Array]
"""A function from a whole array and an axis to this device's shard of its sum over all devices."""


def moved(collective: Callable[[jax.Array], jax.Array], x: jax.Array) -> jax.Array:
    """Runs a collective that only moves `x`.

    The CPU gets integers, since it would widen the floats.
    """
    if traced_platform() == "gpu" or not is_floating(x) or x.dtype.itemsize > 2:
        return collective(x)
    return collective(x.view(f"uint{8 * x.dtype.itemsize}")).view(x.dtype)


def all_gather(weight: Weight, scatter: Scatter | None) -> jax.Array:
    """The whole array. Without `scatter`, it must not be differentiated."""
    dim, wire, dtype, stored = weight.dim, weight.wire, weight.dtype, weight.data.dtype
    collective = functools.partial(lax.all_gather, axis=dim, tiled=True, **weight.groups.within)

    def gather(data: jax.Array) -> jax.Array:
        with jax.named_scope("dpjax_params"):
            return moved(collective, data.astype(wire)).astype(dtype)

    if scatter and is_inexact(weight):

        def backward(_: None, grad: jax.Array) -> tuple[jax.Array]:
            with jax.named_scope("dpjax_param_grads"):
                return (scatter(grad, dim).astype(stored),)

        rule = jax.custom_vjp(gather)
        rule.defvjp(lambda data: (gather(data), None), backward)
        whole = rule(weight.data)
    else:
        whole = gather(weight.data)
    return lax.slice_in_dim(whole, 0, weight.length, axis=dim) if weight.is_padded else whole


@jax.custom_vjp
def finite_grad_unless(has_weight: jax.Array, x: jax.Array) -> jax.Array:
    """Returns `x`. Unless `has_weight`, what is not finite in its gradient is taken as zero."""
    return x


finite_grad_unless.defvjp(
    lambda has_weight, x: (x, has_weight),
    lambda has_weight, grad: (None, jnp.where(has_weight | jnp.isfinite(grad), grad, 0)),
)


def regathering(
    fn: Callable[[list[Any], Any], list[Any]], shards: list[jax.Array], others: Any
) -> list[Any]:
    """`fn(shards, others)`, whose backward pass keeps the shards and gathers them again.

    `jax.checkpoint` would tie that gather to the cotangent, so that it could not start early.
    """
    leaves, structure = jax.tree.flatten((shards, others))

    def flat(*leaves: Any) -> list[Any]:
        return fn(*structure.unflatten(leaves))

    def forward(*primals: Any) -> tuple[list[Any], Any]:
        values = [x.value for x in primals]
        # A dict's keys are static, which tells the backward rule what to differentiate.
        return flat(*values), (values, {i: None for i, x in enumerate(primals) if x.perturbed})

    def backward(residuals: Any, cotangents: Sequence[Any]) -> tuple[Any, ...]:
        values, wanted = list(residuals[0]), residuals[1]
        # Without the barrier, XLA would merge the two gathers and keep the first one's result.
        values[: len(shards)] = lax.optimization_barrier(values[: len(shards)])
        used = [i for i, x in enumerate(cotangents) if not isinstance(x, SymbolicZero)]

        def part(own: dict[int, Any]) -> list[Any]:
            results = flat(*(own.get(i, x) for i, x in enumerate(values)))
            return [results[i] for i in used]

        (grads,) = jax.vjp(part, {i: values[i] for i in wanted})[1]([cotangents[i] for i in used])
        return tuple(grads.get(i) for i in range(len(values)))

    rule = jax.custom_vjp(flat)
    rule.defvjp(forward, backward, symbolic_zeros=True)
    return rule(*leaves)

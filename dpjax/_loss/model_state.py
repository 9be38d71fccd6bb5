"""Keeping the model state equal on all devices."""

import warnings
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from dpjax._core.dtypes import accumulation_dtype, is_inexact, is_key, loses_precision
from dpjax._core.topology import AXIS
from dpjax._core.trees import PyTree, describe, differences, listing, map_named


def checked_state(new: PyTree, old: PyTree) -> PyTree:
    """The model state that a loss returned, in the structure and dtypes of the one it was given."""
    if new is None:
        return old
    new = jax.tree.map(jnp.asarray, new)
    before, after = describe(old, "model_state"), describe(new, "model_state")
    if list(before) == list(after):
        leaves = map(_like, before, jax.tree.leaves(new), jax.tree.leaves(old))
        new = jax.tree.structure(old).unflatten(leaves)
        after = describe(new, "model_state")
    if list(before.items()) != list(after.items()):
        lines = [f"{name}: was {a}, is {b}" for name, a, b in differences(before, after)]
        raise ValueError(
            f"the loss returned a model_state unlike the one it was given:{listing(lines)}"
            "Pass the first one as model_state=..., and keep its structure, shapes and dtypes."
        )
    return new


def _like(name: str, new: jax.Array, old: jax.Array) -> jax.Array:
    if loses_precision(new, old):
        raise ValueError(
            f"{name} starts as {old.dtype}, and the loss returns {new.dtype} for it, which would "
            f"be rounded at every step. Give init a {new.dtype} value, or cast it in the loss."
        )
    floats = all(jnp.issubdtype(x.dtype, jnp.floating) for x in (new, old))
    return new.astype(old.dtype) if floats and new.dtype != old.dtype else new


def _averaged(x: jax.Array, varies: bool) -> bool:
    return varies and is_inexact(x)


def contribution(state: PyTree, changes: PyTree, varies: PyTree, rows: jax.Array) -> PyTree:
    """This device's term in the sum from which `merged_state` makes the next state."""

    def one(name: str, x: jax.Array, changes: bool, varies: bool) -> Any:
        if _averaged(x, varies) and changes:
            return jnp.where(rows > 0, x.astype(accumulation_dtype(x.dtype)) * rows, 0)
        # A float that is the same in theory may differ in its last bit between GPUs.
        if not (changes and (varies or is_inexact(x))):
            return None
        if varies and not is_key(x):
            warnings.warn(
                f"{name} is {x.dtype}, which cannot be averaged, and may differ between devices: "
                "all take the first device's value. To count over all devices, add "
                "jax.lax.psum(count, ctx.axis) to it.",
                stacklevel=2,
            )
        x = jax.random.key_data(x) if is_key(x) else x
        return jnp.where(lax.axis_index(AXIS) == 0, x, x.dtype.type(0))

    return map_named(one, state, "model_state", changes, varies)


def merged_state(
    old: PyTree, own: PyTree, total: PyTree, varies: PyTree, rows: jax.Array
) -> PyTree:
    """The next state: floats averaged over real rows. A batch without any changes nothing."""

    def one(old: jax.Array, own: jax.Array, total: jax.Array | None, varies: bool) -> jax.Array:
        if total is None:
            return old if is_inexact(old) else jnp.where(rows > 0, own, old)
        if is_key(old):
            total = jax.random.wrap_key_data(total, impl=jax.random.key_impl(old))
        else:
            total = (total / rows if _averaged(old, varies) else total).astype(old.dtype)
        return jnp.where(rows > 0, total, old)

    return jax.tree.map(one, old, own, total, varies)


def with_finished(state: PyTree, finished: PyTree, rows: jax.Array) -> PyTree:
    """`state` with the leaves that were computed from totals.

    `finished` has None for the others.
    """
    return jax.tree.map(
        lambda old, new: old if new is None else jnp.where(rows > 0, new, old), state, finished
    )

"""A parameter on its way through a loss, as a shard, and the operations that leave it one."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend import core

from dpjax._collectives.groups import Groups
from dpjax._collectives.shards import own_shard
from dpjax._core.dtypes import accumulation_dtype, is_floating
from dpjax._core.placement import Split
from dpjax._jaxpr.atoms import dtype_of, shape_of
from dpjax._jaxpr.interpret import bind
from dpjax._jaxpr.primitives import Trait, has, is_identity
from dpjax._partition import strategies

_STATIC = {"static": True}


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Weight:
    """This device's shard of a parameter, or of an array that is computed from parameters alone."""

    data: jax.Array
    dim: int = dataclasses.field(metadata=_STATIC)
    length: int = dataclasses.field(metadata=_STATIC)
    """The whole array's length along `dim`. After `recut`, the shards together may be longer."""
    dtype: np.dtype = dataclasses.field(metadata=_STATIC)
    """The dtype that the model has cast it to. The cast waits for the gather, so that the
    gradient's sum over devices is not rounded to it."""
    groups: Groups = dataclasses.field(metadata=_STATIC)

    @property
    def shape(self) -> tuple[int, ...]:
        return (*self.data.shape[: self.dim], self.length, *self.data.shape[self.dim + 1 :])

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def is_padded(self) -> bool:
        return self.data.shape[self.dim] * self.groups.size != self.length

    @property
    def wire(self) -> np.dtype:
        """The narrower of its two dtypes, which is all that a gather has to send."""
        return min(self.dtype, self.data.dtype, key=lambda dtype: dtype.itemsize)

    def cast(self) -> jax.Array:
        return self.data.astype(self.dtype)

    def cast_to(self, dtype: Any) -> "Weight":
        return dataclasses.replace(self, data=self.cast(), dtype=dtype)

    def holding(self, data: jax.Array, dim: int | None = None) -> "Weight":
        return dataclasses.replace(self, data=data, dim=self.dim if dim is None else dim)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Constant:
    """A value that is the same on all devices and has no gradient, such as a loop's counter.

    Only these may meet a shard. With a value of its own, each device would compute its shard of
    another array.
    """

    value: Any


def is_weight(x: Any) -> bool:
    return isinstance(x, Weight)


def bare(x: Any) -> Any:
    return x.value if isinstance(x, Constant) else x


def recut(weight: Weight, dim: int) -> Weight:
    """`weight` cut along `dim` instead, by an all-to-all."""
    shape, groups = weight.shape, weight.groups
    widths = [(0, -n % groups.size if i == dim else 0) for i, n in enumerate(shape)]
    padded = jnp.pad(weight.data, widths)
    data = lax.all_to_all(
        padded, split_axis=dim, concat_axis=weight.dim, tiled=True, **groups.within
    )
    data = lax.slice_in_dim(data, 0, weight.length, axis=weight.dim)
    return dataclasses.replace(weight, data=data, dim=dim, length=shape[dim])


def without_gather(eqn: core.JaxprEqn, args: list[Any]) -> list[Any] | None:
    """The equation's results without a gather, or None if it needs whole arrays."""
    if is_identity(eqn):
        results = bind(eqn, [x.data if is_weight(x) else bare(x) for x in args])
        return [x.holding(y) if is_weight(x) else y for x, y in zip(args, results, strict=True)]
    weights = list(filter(is_weight, args))
    first, groups = weights[0], weights[0].groups
    allowed = Weight if has(eqn, Trait.PRODUCT) else Weight | Constant
    if not (eqn.outvars and all(isinstance(x, allowed) for x in args)):
        return None
    is_cast = eqn.primitive is lax.convert_element_type_p
    if is_cast and is_floating(first) and is_floating(eqn.outvars[0].aval):
        return [first.cast_to(eqn.params["new_dtype"])]
    is_ravel = eqn.primitive is lax.reshape_p and len(shape_of(eqn.outvars[0])) == 1
    if is_ravel and first.dim and not first.shape[0] % groups.size:
        args = [first := recut(first, 0)]  # As for a norm. Only then is each shard contiguous.

    splits = [Split(x.dim) if is_weight(x) else None for x in args]
    strategy = strategies.for_shards(eqn, splits, groups.size)
    if not strategy or strategy.op not in (None, "sum"):  # Only a sum over devices has a gradient.
        return None
    pairs = list(zip(args, strategy.operands, strict=True))
    if any(is_weight(x) and split != Split(x.dim) for x, split in pairs):
        return None
    # An operation that only moves entries can do that before the model's cast, and with padding.
    only_moves = (has(eqn, Trait.REARRANGES) or eqn.primitive is lax.dynamic_slice_p) or (
        has(eqn, Trait.JOINS)
        and all(is_weight(x) and x.data.dtype == first.data.dtype for x in args)
    )
    if not only_moves and any(x.is_padded for x in weights):
        return None

    def local(x: Any, split: Split | None) -> Any:
        if is_weight(x):
            return x.data if only_moves else x.cast()
        return own_shard(jnp.asarray(x.value), split.axis, groups).data if split else x.value

    operands = [local(x, split) for x, split in pairs]
    if strategy.op:
        return [_total(eqn, operands, groups)]
    results = bind(strategies.on_shards(eqn, strategy, groups.size), operands)
    return [
        Weight(x, split.axis, shape_of(v)[split.axis], dtype_of(v), groups)
        for x, v, split in zip(results, eqn.outvars, filter(None, strategy.results), strict=True)
    ]


def _total(eqn: core.JaxprEqn, shards: list[jax.Array], groups: Groups) -> jax.Array:
    """A sum over the split axis, as in a penalty: each device sums its shard, in 32 bits."""
    dtype = accumulation_dtype(dtype_of(eqn.outvars[0]))
    wide = {name: dtype for name in ("preferred_element_type",) if name in eqn.params}
    (term,) = bind(eqn.replace(params=eqn.params | wide), [x.astype(dtype) for x in shards])
    with jax.named_scope("dpjax_params"):
        total = lax.psum(summed_across(term, groups), **groups.within)
    return total.astype(dtype_of(eqn.outvars[0]))


def summed_across(x: jax.Array, groups: Groups) -> jax.Array:
    """`x`, with its gradient summed across the groups."""
    if len(groups.grid) == 1:
        return x

    def backward(_: None, grad: jax.Array) -> tuple[jax.Array]:
        return (groups.sum_across(grad.astype(accumulation_dtype(grad.dtype))).astype(grad.dtype),)

    rule = jax.custom_vjp(lambda x: x)
    rule.defvjp(lambda x: (x, None), backward)
    return rule(x)

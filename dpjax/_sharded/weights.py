"""A parameter on its way through a loss, as a shard, and the operations that leave it one."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend import core

from dpjax._collectives.groups import Groups
from dpjax._core.dtypes import accumulation_dtype, is_floating
from dpjax._jaxpr import primitives
from dpjax._jaxpr.interpret import bind, shape_of

_STATIC = {"static": True}


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Weight:
    """This device's shard of a parameter, or of an array that is computed from parameters alone."""

    data: jax.Array
    dim: int = dataclasses.field(metadata=_STATIC)
    length: int = dataclasses.field(metadata=_STATIC)
    """Of the whole array along `dim`. After `recut`, the shards together may be longer."""
    dtype: np.dtype = dataclasses.field(metadata=_STATIC)
    """What the model has cast it to. The cast waits for the gather, so that the gradient's sum over
    devices is not rounded to it."""
    groups: Groups = dataclasses.field(metadata=_STATIC)

    @property
    def shape(self) -> tuple[int, ...]:
        return _with(self.data.shape, self.dim, self.length)

    @property
    def is_padded(self) -> bool:
        return self.data.shape[self.dim] * self.groups.size != self.length

    @property
    def wire(self) -> np.dtype:
        """The narrower of its two dtypes, which is all that a gather has to send."""
        return min(self.dtype, self.data.dtype, key=lambda dtype: dtype.itemsize)

    def cast(self) -> jax.Array:
        return self.data.astype(self.dtype)

    def holding(self, data: jax.Array, dim: int | None = None) -> "Weight":
        return dataclasses.replace(self, data=data, dim=self.dim if dim is None else dim)

    def computed(self, data: jax.Array) -> "Weight":
        """For the result of an operation on `cast()`."""
        return dataclasses.replace(self, data=data, dtype=data.dtype)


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


def _with(shape: Sequence[int], dim: int, length: int) -> tuple[int, ...]:
    return (*shape[:dim], length, *shape[dim + 1 :])


def recut(weight: Weight) -> Weight:
    """One that was cut along its first axis, cut along another, for a loop over the first."""
    shape, groups = weight.shape, weight.groups
    dim = max(range(1, len(shape)), key=shape.__getitem__)
    widths = [(0, -n % groups.size if i == dim else 0) for i, n in enumerate(shape)]
    padded = jnp.pad(weight.data, widths)
    data = lax.all_to_all(padded, split_axis=dim, concat_axis=0, tiled=True, **groups.within)
    return dataclasses.replace(weight, data=data[: shape[0]], dim=dim, length=shape[dim])


def on_shards(eqn: core.JaxprEqn, args: list[Any]) -> list[Any] | None:
    """The equation's results without any communication, or None if it needs whole arrays."""
    name = eqn.primitive.name
    if name in primitives.IDENTITIES and len(args) == len(eqn.outvars):
        results = bind(eqn, [x.data if is_weight(x) else bare(x) for x in args])
        return [x.holding(y) if is_weight(x) else y for x, y in zip(args, results, strict=True)]
    if not all(isinstance(x, Weight | Constant) for x in args):
        return None
    is_cast = eqn.primitive is lax.convert_element_type_p
    if is_cast and is_floating(args[0]) and is_floating(eqn.outvars[0].aval):
        return [dataclasses.replace(args[0], data=args[0].cast(), dtype=eqn.params["new_dtype"])]
    rule = _elementwise if name in primitives.ELEMENTWISE else _RULES.get(name)
    return rule(eqn, args) if rule else None


def _alike(weights: Sequence[Weight]) -> bool:
    return len({(x.dim, x.length, x.data.shape[x.dim]) for x in weights}) == 1


def _elementwise(eqn: core.JaxprEqn, args: list[Any]) -> list[Any] | None:
    weights = list(filter(is_weight, args))
    first, shape = weights[0], shape_of(eqn.outvars[0])
    if not _alike(weights) or first.is_padded or first.length != shape[first.dim]:
        return None

    def own(x: Any) -> Any:
        if jnp.shape(x)[first.dim : first.dim + 1] in ((), (1,)):
            return x
        length = first.data.shape[first.dim]
        return lax.dynamic_slice_in_dim(x, first.groups.place() * length, length, first.dim)

    return [first.computed(*bind(eqn, [x.cast() if is_weight(x) else own(x.value) for x in args]))]


def _transpose(eqn: core.JaxprEqn, args: list[Any]) -> list[Any]:
    (weight,) = args
    return [weight.holding(*bind(eqn, [weight.data]), eqn.params["permutation"].index(weight.dim))]


def _reshape(eqn: core.JaxprEqn, args: list[Any]) -> list[Any] | None:
    """Also `squeeze`, and a `broadcast_in_dim` that only adds axes of length one."""
    weight, shape = args[0], shape_of(eqn.outvars[0])
    transposes = eqn.primitive is lax.reshape_p and eqn.params["dimensions"] is not None
    if transposes or math.prod(shape) != math.prod(weight.shape):
        return None
    before, shards = math.prod(weight.shape[: weight.dim]), weight.groups.size
    # The shards stay contiguous only along the axis that starts where theirs did.
    for dim, length in enumerate(shape):
        fits = length == weight.length or not (length % shards or weight.is_padded)
        if math.prod(shape[:dim]) == before and fits:
            data = weight.data.reshape(_with(shape, dim, -(-length // shards)))
            return [dataclasses.replace(weight, data=data, dim=dim, length=length)]
    if len(shape) == 1 and weight.dim and not (weight.shape[0] % shards or weight.is_padded):
        # Flattened, as for a norm. Cut along its first axis, each shard is contiguous.
        axes = {"split_axis": 0, "concat_axis": weight.dim}
        data = lax.all_to_all(weight.data, **axes, tiled=True, **weight.groups.within)
        return [dataclasses.replace(weight, data=data.ravel(), dim=0, length=shape[0])]
    return None


def _reverse(eqn: core.JaxprEqn, args: list[Any]) -> list[Any] | None:
    (weight,) = args
    if weight.dim in eqn.params["dimensions"]:
        return None
    return [weight.holding(*bind(eqn, [weight.data]))]


def _sum(eqn: core.JaxprEqn, args: list[Any]) -> list[Any] | None:
    (weight,), axes = args, eqn.params["axes"]
    if weight.dim in axes:
        return None
    dim = weight.dim - sum(axis < weight.dim for axis in axes)
    return [dataclasses.replace(weight.computed(*bind(eqn, [weight.cast()])), dim=dim)]


def inner_product_terms(eqn: core.JaxprEqn, args: list[Any]) -> Weight | None:
    """The products that it adds, if it is `jnp.vdot` of two vectors that are cut alike."""
    if eqn.primitive is not lax.dot_general_p or shape_of(eqn.outvars[0]):
        return None
    if not all(is_weight(x) and len(x.shape) == 1 and not x.is_padded for x in args):
        return None
    dtype = eqn.outvars[0].aval.dtype  # type: ignore[attr-defined]
    left, right = (x.cast().astype(accumulation_dtype(dtype)) for x in args)
    return dataclasses.replace(args[0], data=left * right, dtype=dtype)


def _slice(eqn: core.JaxprEqn, args: list[Any]) -> list[Any] | None:
    weight, *starts = args
    dim, shape = weight.dim, shape_of(eqn.outvars[0])
    if shape[dim] != weight.length:
        return None
    own = weight.data.shape[dim]
    if eqn.primitive is lax.dynamic_slice_p:
        sizes = {"slice_sizes": _with(shape, dim, own)}
    else:
        sizes = {"limit_indices": _with(eqn.params["limit_indices"], dim, own)}
    eqn = eqn.replace(params=eqn.params | sizes)
    return [weight.holding(*bind(eqn, [weight.data, *map(bare, starts)]))]


def _split(eqn: core.JaxprEqn, args: list[Any]) -> list[Any] | None:
    """Also `unstack`."""
    (weight,), axis = args, eqn.params["axis"]
    if axis == weight.dim:
        return None
    dim = weight.dim - (eqn.primitive.name == primitives.UNSTACK and axis < weight.dim)
    return [weight.holding(x, dim) for x in bind(eqn, [weight.data])]


def _concatenate(eqn: core.JaxprEqn, args: list[Any]) -> list[Any] | None:
    """Also `stack`."""
    first, stacks = args[0], eqn.primitive.name == primitives.STACK
    axis = eqn.params["axis" if stacks else "dimension"]
    if not (all(map(is_weight, args)) and _alike(args)) or (axis == first.dim and not stacks):
        return None
    same = len({x.data.dtype for x in args}) == 1
    (data,) = bind(eqn, [x.data if same else x.cast() for x in args])
    return [first.holding(data, first.dim + (stacks and axis <= first.dim))]


_RULES: dict[str, Callable[[core.JaxprEqn, list[Any]], list[Any] | None]] = {
    lax.transpose_p.name: _transpose,
    lax.reshape_p.name: _reshape,
    lax.squeeze_p.name: _reshape,
    lax.broadcast_in_dim_p.name: _reshape,
    lax.rev_p.name: _reverse,
    lax.reduce_sum_p.name: _sum,
    lax.slice_p.name: _slice,
    lax.dynamic_slice_p.name: _slice,
    lax.split_p.name: _split,
    primitives.UNSTACK: _split,
    lax.concatenate_p.name: _concatenate,
    primitives.STACK: _concatenate,
}

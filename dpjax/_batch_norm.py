"""Batch statistics over the real rows of all devices, for both BatchNorm layers."""

from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from dpjax._core.dtypes import accumulation_dtype
from dpjax._core.topology import AXIS
from dpjax._data.batch import on_rows


class Normalised(NamedTuple):
    y: jax.Array
    mean: jax.Array
    var: jax.Array
    seen: jax.Array
    """Whether any device had a real row."""

    def affine(self, scale: jax.Array | None, bias: jax.Array | None) -> jax.Array:
        y = self.y if scale is None else self.y * scale.reshape(self.mean.shape)
        return y if bias is None else y + bias.reshape(self.mean.shape)

    def running(self, mean: jax.Array, var: jax.Array, momentum: float) -> list[jax.Array]:
        """The next running mean and variance."""

        def update(old: jax.Array, new: jax.Array) -> jax.Array:
            seen = self.seen.reshape(old.shape)
            average = momentum * old + (1 - momentum) * new.reshape(old.shape)
            return lax.stop_gradient(jnp.where(seen, average, old).astype(old.dtype))

        return [update(mean, self.mean), update(var, self.var)]


def bound_axes(axis_name: Any) -> tuple[Hashable, ...]:
    """Which of the data axis and the layer's own `axis_name` are being mapped over."""
    names = axis_name if isinstance(axis_name, tuple | list) else [axis_name]
    return tuple(name for name in dict.fromkeys([AXIS, *names]) if name and _is_bound(name))


def _is_bound(name: Hashable) -> bool:
    try:
        lax.axis_size(name)
    except NameError:
        return False
    return True


def aligned_mask(mask: Any, x: jax.Array) -> jax.Array | None:
    """A mask of the leading axes, such as `ctx.mask`, made to broadcast as Flax's masks do."""
    if mask is None:
        return None
    mask = jnp.asarray(mask, bool)
    return on_rows(mask, x) if mask.shape == x.shape[: mask.ndim] else mask


def feature_axes(axis: int | Sequence[int], ndim: int) -> list[int]:
    return sorted(a % ndim for a in ([axis] if isinstance(axis, int) else axis))


def normalise(layer: Any, x: jax.Array, mask: jax.Array | None) -> Normalised:
    """Normalises `x` as the Flax BatchNorm `layer` would on the whole batch."""
    features = feature_axes(layer.axis, x.ndim)
    others = tuple(a for a in range(x.ndim) if a not in features)
    x = x.astype(accumulation_dtype(jnp.result_type(layer.dtype or x.dtype, 0.0)))
    real = jnp.broadcast_to(True if mask is None else mask, x.shape)
    axes = bound_axes(layer.axis_name)

    def totals(*terms: jax.Array) -> jax.Array:
        sums = jnp.stack([jnp.where(real, t, 0).sum(others, keepdims=True) for t in terms])
        return lax.psum(sums, axes, axis_index_groups=layer.axis_index_groups)

    count, total, squares = totals(jnp.ones_like(x), x, _square(x))
    divisor = jnp.maximum(lax.stop_gradient(count.real), 1)
    mean = total / divisor
    if layer.use_fast_variance:
        var = jnp.maximum(0, squares.real / divisor - _square(mean))
    else:
        var = totals(_square(x - mean))[0] / divisor
    seen = count.real > 0
    # With no real row the variance is 0, and every layer would scale the padding by 1/√epsilon.
    var = jnp.where(seen, var, 1)
    y = (x - mean) * lax.rsqrt(var + layer.epsilon)
    return Normalised(y, mean, var, seen)


def _square(x: jax.Array) -> jax.Array:
    return (x * x.conj()).real

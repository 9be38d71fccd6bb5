"""Cross-device layers for Flax Linen."""

import flax.linen as nn
import jax
import jax.numpy as jnp

from dpjax import _batch_norm

__all__ = ["BatchNorm"]


class BatchNorm(nn.BatchNorm):
    """Flax's `BatchNorm`, with statistics over the real rows of all devices.

    It has Flax's arguments and variables. Call it with `mask=ctx.mask`. Outside a step it is
    ordinary BatchNorm.

    Example:
        >>> layer = dpjax.linen.BatchNorm(use_running_average=False)
        >>> list(layer.init(jax.random.key(0), jnp.ones((4, 3))))
        ['batch_stats', 'params']
    """

    @nn.compact
    def __call__(
        self,
        x: jax.Array,
        use_running_average: bool | None = None,
        *,
        mask: jax.Array | None = None,
    ) -> jax.Array:
        x = jnp.asarray(x)
        mask = _batch_norm.aligned_mask(mask, x)
        if nn.merge_param("use_running_average", self.use_running_average, use_running_average):
            return super().__call__(x, use_running_average)
        shape = [x.shape[a] for a in _batch_norm.feature_axes(self.axis, x.ndim)]
        dtype = jnp.float32 if self.force_float32_reductions else self.param_dtype
        mean = self.variable("batch_stats", "mean", jnp.zeros, shape, dtype)
        var = self.variable("batch_stats", "var", jnp.ones, shape, dtype)
        scale = bias = None
        if self.use_scale:
            scale = self.param("scale", self.scale_init, shape, self.param_dtype)
        if self.use_bias:
            bias = self.param("bias", self.bias_init, shape, self.param_dtype)
        batch = _batch_norm.normalise(self, x, mask)
        if not self.is_initializing():
            mean.value, var.value = batch.running(mean.value, var.value, self.momentum)
        result = jnp.result_type(0.0, *(a for a in (x, scale, bias) if a is not None))
        return batch.affine(scale, bias).astype(self.dtype or result)

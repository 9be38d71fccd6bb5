"""BatchNorm for Flax Linen."""

import flax.linen as nn
import jax

from dpjax._core.topology import AXIS
from dpjax._data.batch import aligned_mask

__all__ = ["BatchNorm"]


class BatchNorm(nn.BatchNorm):
    """Flax's `BatchNorm`, whose `mask` may also be one of the input's leading axes alone.

    In a step its statistics are over the real rows of all devices, as those of Flax's own are.

    Example:
        >>> layer = dpjax.linen.BatchNorm(use_running_average=False)
        >>> list(layer.init(jax.random.key(0), jnp.ones((4, 3))))
        ['batch_stats', 'params']
    """

    def __post_init__(self) -> None:
        if self.axis_name == AXIS:  # Flax would average the devices' means, whatever their rows.
            self.axis_name = None
        super().__post_init__()

    def __call__(
        self,
        x: jax.Array,
        use_running_average: bool | None = None,
        *,
        mask: jax.Array | None = None,
    ) -> jax.Array:
        return super().__call__(x, use_running_average, mask=aligned_mask(mask, x))

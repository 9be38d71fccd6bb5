"""The row count, where Python has already turned it into a number.

`x.mean()` divides by a literal, which differs between traces at different row counts. On a padded
batch the count is known only at run time, so the literal is replaced by the formula that made it.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from dpjax._jaxpr.linearity import Form

# Each has one free factor, so one trace fixes it and the others check it.
_SHIFTS_AND_POWERS = [
    *((shift, power) for shift in (0, 1, -1) for power in (1.0, -1.0)),
    *((0, power) for power in (0.5, -0.5, 2.0, -2.0, 0.0)),
]


class Count(NamedTuple):
    """A literal as a formula of the number of rows.

    It is factor · (rows - shift) ** power, or with a power of 0, factor · log(rows).
    """

    factor: float
    shift: int
    power: float
    dtype: np.dtype

    @property
    def form(self) -> Form:
        forms = {(0, 1.0): Form.COUNT, (0, -1.0): Form.INVERSE}
        return forms.get((self.shift, self.power), Form.OTHER)

    def at(self, rows: jax.Array) -> jax.Array:
        """The formula's value at `rows` rows.

        A batch without rows counts as one, so that it makes no NaN.
        """
        base = jnp.maximum(rows, 1) - self.shift
        if jnp.issubdtype(self.dtype, jnp.integer):
            return base.astype(self.dtype) ** int(self.power) * int(self.factor)
        base = base.astype(np.float64 if self.dtype == np.float64 else np.float32)
        power = self.power if self.power % 1 else int(self.power)
        return (self.factor * (base**power if power else jnp.log(base))).astype(self.dtype)


class ShapeCount(NamedTuple):
    """A shape as an array, from `jnp.array(x.shape)`: each entry is fixed + per_row · rows."""

    fixed: tuple[int, ...]
    per_row: tuple[int, ...]
    dtype: np.dtype

    @property
    def form(self) -> Form:
        return Form.OTHER

    def at(self, rows: jax.Array) -> jax.Array:
        return (np.array(self.fixed) + jnp.maximum(rows, 1) * np.array(self.per_row)).astype(
            self.dtype
        )


def _fit_shape(values: Sequence[Any], sizes: Sequence[int], dtype: np.dtype) -> ShapeCount | None:
    if len(set(map(np.shape, values))) > 1 or np.ndim(values[0]) > 1:
        return None
    seen = np.array(values, float)
    is_fixed = (seen == seen[0]).all(0)
    fixed, per_row = np.where(is_fixed, seen[0], 0), np.where(is_fixed, 0, seen[0] // sizes[0])
    if (fixed % 1).any() or (fixed + np.outer(sizes, per_row) != seen).any():
        return None
    return ShapeCount(tuple(map(int, fixed)), tuple(map(int, per_row)), dtype)


def fit_count(
    values: Sequence[Any], sizes: Sequence[int], dtype: np.dtype
) -> Count | ShapeCount | None:
    """The formula that gives each of `values` at its number of rows, if there is a simple one."""
    integer = jnp.issubdtype(dtype, jnp.integer)
    if not (integer or jnp.issubdtype(dtype, jnp.floating)):
        return None
    if np.ndim(values[0]):
        return _fit_shape(values, sizes, dtype)
    seen = np.array([float(value) for value in values])
    for shift, power in _SHIFTS_AND_POWERS:
        with np.errstate(divide="ignore", invalid="ignore"):
            bases = (np.array(sizes, float) - shift) ** power if power else np.log(sizes)
            factor = float(seen[0] / bases[0])
            fits = np.allclose(factor * bases, seen, 0 if integer else 2 * jnp.finfo(dtype).eps, 0)
        if fits and not (integer and (factor % 1 or power not in (1, 2))):
            return Count(factor, shift, power, dtype)
    return None

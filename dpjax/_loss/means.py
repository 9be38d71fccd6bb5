"""Losses and metrics as sums and weights, which add up over micro-batches and devices."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from dpjax._core.dtypes import accumulation_dtype, is_inexact
from dpjax._core.errors import Refusal
from dpjax._core.per_row import PER_ROW
from dpjax._core.trees import PyTree
from dpjax._data.batch import on_rows
from dpjax._loss.decide import Assembly
from dpjax._loss.rewrite import Result
from dpjax._loss.types import Output, is_pair
from dpjax._partition.rows.batch_axis import fits
from dpjax._partition.rows.parts import spread


class Mean(NamedTuple):
    """A mean that has not been divided yet."""

    total: Any
    weight: Any

    def value(self) -> jax.Array:
        return jnp.where(self.weight != 0, self.total / self.weight, 0)


def is_mean(node: Any) -> bool:
    return isinstance(node, Mean)


def as_float(x: jax.Array) -> jax.Array:
    return x.astype(accumulation_dtype(x.dtype) if is_inexact(x) else float)


def check_rows(name: str, values: jax.Array, result: Result, rows: int) -> None:
    """Raises `Refusal` unless `values` has one entry for each row along its first axis."""
    if values.shape[0] != rows:
        raise Refusal(
            f"{name} has shape {values.shape}, but this device has {rows} rows. "
            "Return one value for each row, along the first axis."
        )
    if result.assembly is not Assembly.PER_ROW or (result.rows and result.rows.axis):
        raise Refusal(
            f"{name} has shape {values.shape}, and its first axis only happens to be as long as "
            "this device has rows. Return one value for each row, along the first axis."
        )


def _mean(
    name: str, values: jax.Array, result: Result, weight: tuple[Any, Result] | None, mask: jax.Array
) -> Mean:
    """The weighted sum over real rows. A value without rows stands for the mean over them."""
    if result.assembly is not Assembly.PER_ROW and not (weight and values.ndim):
        total = as_float(mask.sum()) if weight is None else as_float(weight[0])
        total = jnp.where(mask.any(), total, 0)
        return Mean(jnp.where(total != 0, as_float(values), 0) * total, total)
    rows, theirs = result.rows, weight[1].rows if weight else None
    if rows and theirs and not fits(theirs, rows):
        if not fits(rows, theirs):
            raise Refusal(
                f"the rows of {name} are not arranged as those of its weight. Give both a first "
                "axis of rows, or return their weighted mean."
            )
        rows = theirs
    if not rows:
        check_rows(name, values, Result(Assembly.PER_ROW), len(mask))
    real = spread(mask, rows, values.shape) if rows else on_rows(mask, values)
    given = jnp.ones(values.shape) if weight is None else as_float(weight[0])
    return weighted_sum(values, jnp.where(real, given, 0))


def weighted_sum(values: jax.Array, weights: jax.Array | None) -> Mean:
    weights = jnp.ones(values.shape) if weights is None else as_float(weights)
    # Selected, not multiplied: zero times NaN is NaN.
    return Mean((jnp.where(weights != 0, as_float(values), 0) * weights).sum(), weights.sum())


def means_of(
    out: Output, results: Output, mask: jax.Array, root: str
) -> tuple[Mean | None, PyTree, dict[str, jax.Array]]:
    """A `Mean` for the loss and each metric, or None where it is computed from totals.

    Also returns, by name, the scalars that count as they are, with any padding in them.
    """
    scalars = {}

    def mean(name: str, values: jax.Array, result: Result, weight: Any) -> Mean | None:
        if result.assembly is Assembly.AVERAGE_PER_DEVICE and not result.coupled:
            scalars[name] = values
        return (
            None
            if result.assembly is Assembly.FROM_TOTALS
            else _mean(name, values, result, weight, mask)
        )

    weight = None if out.weight is None else (constant_weight(out.weight), results.weight)
    loss = None
    if out.loss is not None:
        if out.loss.ndim and results.loss.assembly is not Assembly.PER_ROW:
            check_rows("the loss", out.loss, results.loss, len(mask))
        loss = mean("the loss", out.loss, results.loss, weight)

    def metric(path: Any, values: Any, result: Any) -> Any:
        if path[0] == jax.tree_util.DictKey(PER_ROW):
            check_rows(path[1].key, values, result, len(mask))
            return None
        name, own = root + jax.tree_util.keystr(path), None
        if is_pair(values):
            (values, given), (result, known) = values, result
            if not values.ndim and {result.assembly, known.assembly} != {
                Assembly.AVERAGE_PER_DEVICE
            }:
                # Each has its one-device value by itself, and `either` puts them together.
                return mean(name, values, result, None), mean(name, given, known, None)
            own = given, known
        like_loss = (
            loss and values.shape == out.loss.shape and result.assembly is results.loss.assembly
        )
        if result.assembly is Assembly.PER_ROW and not like_loss:
            check_rows(name, values, Result(Assembly.PER_ROW), len(mask))
        return mean(name, values, result, own or (weight if like_loss else None))

    metrics = jax.tree.map_with_path(metric, out.metrics, results.metrics, is_leaf=is_pair)
    return loss, metrics, scalars


def either(means: PyTree, finished: PyTree, weightless: float) -> PyTree:
    """The metrics, from the values of those that are means and those computed from totals.

    A scalar with a scalar weight is itself, or `weightless` if that weight is zero.
    """

    def one(value: Any, total: Any) -> Any:
        if value is not None or total is None:
            return value
        return as_float(total) if is_inexact(total) else total

    def weighed(x: Any) -> Any:
        return jnp.where(x[1] != 0, as_float(jnp.asarray(x[0])), weightless) if is_pair(x) else x

    metrics = jax.tree.map(one, means, finished, is_leaf=lambda x: x is None)
    return jax.tree.map(weighed, metrics, is_leaf=is_pair)


@jax.custom_jvp
def constant_weight(weight: jax.Array) -> jax.Array:
    """`weight`, which must not depend on the parameters."""
    return weight


@constant_weight.defjvp
def _refuse_weight_gradient(primals: Any, tangents: Any) -> Any:
    raise Refusal(
        "Output.weight depends on the parameters, and dpjax does not differentiate the total "
        "weight. Wrap it in jax.lax.stop_gradient, or divide by its sum in the loss."
    )

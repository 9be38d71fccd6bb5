"""What a loss function takes and returns, and its reduction to sums and weights."""

import dataclasses
import inspect
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from dpjax._collectives.plan import wide
from dpjax._data.batch import on_rows
from dpjax._trees import PyTree, is_inexact
from dpjax._world.join import AXIS


class Output(NamedTuple):
    """What a loss function returns when the losses alone are not enough.

    Attributes:
        loss: One value for each row, or more along further axes, or the mean over the rows.
        weight: What each value counts, in the loss's shape. The objective is
            Σ(weight·loss) / Σweight over all real rows of all devices.
        metrics: A dict of per-row values or `(values, weight)` pairs, to be averaged. Those of the
            loss's shape are weighted as it is.
        model_state: The next model state, or None to keep it.

    Example:
        >>> def loss_fn(w, batch):
        ...     error = w * batch["x"] - batch["y"]
        ...     return dpjax.Output(error**2, batch["weight"], {"absolute": abs(error)})
    """

    loss: Any
    weight: Any = None
    metrics: Any = None
    model_state: PyTree = None


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Context:
    """The optional third argument of a loss function.

    Attributes:
        key: A random key that differs by device, step and micro-batch.
        model_state: The state given to `init`, or last returned in an `Output`.
        mask: True for this device's real rows. The others are padding.

    Example:
        >>> def loss_fn(w, x, ctx: dpjax.Context):
        ...     return (w * x - jax.random.normal(ctx.key, x.shape)) ** 2
    """

    key: jax.Array
    model_state: PyTree
    mask: jax.Array

    @property
    def axis(self) -> str:
        """The name of the data axis, for collectives."""
        return AXIS


class Mean(NamedTuple):
    """A mean that has not been divided yet, so that it adds over micro-batches and devices."""

    total: Any
    weight: Any

    def value(self) -> jax.Array:
        return jnp.where(self.weight != 0, self.total / self.weight, 0)


def is_mean(node: Any) -> bool:
    return isinstance(node, Mean)


def call(fn: Callable[..., Any], params: PyTree, data: PyTree, ctx: Context) -> Any:
    """Calls `fn`, with `ctx` if it has a third required parameter or one of that name."""
    parameters = inspect.signature(fn).parameters
    positional = [p for p in parameters.values() if p.kind <= p.POSITIONAL_OR_KEYWORD]
    if positional[2:] and positional[2].default is inspect.Parameter.empty:
        return fn(params, data, ctx)
    return fn(params, data, ctx=ctx) if "ctx" in parameters else fn(params, data)


def checked_output(result: Any, rows: int) -> Output:
    out = result if isinstance(result, Output) else Output(result)
    if not isinstance(out.loss, jax.Array | float) and not hasattr(out.loss, "dtype"):
        raise TypeError(
            f"the loss is a {type(out.loss).__name__}. Return an array with one loss for each "
            "row, or dpjax.Output(loss, metrics={...}) to return more."
        )
    loss = jnp.asarray(out.loss)
    if not jnp.issubdtype(loss.dtype, jnp.floating):
        raise TypeError(f"the loss has dtype {loss.dtype}, which has no gradient. Return floats.")
    check_rows("the loss", loss, rows)
    metrics = {} if out.metrics is None else out.metrics
    if not isinstance(metrics, Mapping):
        raise TypeError(f"Output.metrics is a {type(metrics).__name__}. Pass a dict of arrays.")
    if "loss" in metrics:
        raise ValueError("Output.metrics has the key 'loss', which dpjax fills in. Rename it.")
    weight = None if out.weight is None else _checked_weight("Output.weight", out.weight, loss)
    return Output(loss, weight, metrics, out.model_state)


def check_rows(name: str, values: jax.Array, rows: int) -> None:
    if values.ndim and values.shape[0] != rows:
        raise ValueError(
            f"{name} has shape {values.shape}, but this device has {rows} rows. "
            "Return one value for each row, along the first axis."
        )


def _checked_weight(name: str, weight: Any, values: jax.Array) -> jax.Array:
    weight = jnp.asarray(weight)
    if weight.shape != values.shape:
        raise ValueError(
            f"{name} has shape {weight.shape}, and the values it weighs have {values.shape}. "
            "Give it their shape, for instance with jnp.broadcast_to."
        )
    return weight


def mean_of(values: jax.Array, weight: jax.Array | None, mask: jax.Array) -> Mean:
    """The weighted sum over real rows. A scalar stands for the mean over them."""
    real = on_rows(mask, values) if values.ndim else mask.any()
    if weight is None:
        weight = jnp.ones(values.shape) if values.ndim else mask.sum()
    weight = jnp.where(real, _float(weight), 0)
    # Selected, not multiplied: zero times NaN is NaN.
    return Mean((jnp.where(weight != 0, _float(values), 0) * weight).sum(), weight.sum())


def _float(x: jax.Array) -> jax.Array:
    return x.astype(wide(x.dtype) if is_inexact(x) else float)


def metric_means(
    metrics: Mapping[Any, Any], mask: jax.Array, loss: Output | None, root: str
) -> tuple[PyTree, PyTree]:
    """A `Mean` for each metric, and the scalar values among them by name."""
    scalars = {}

    def one(path: Any, metric: Any) -> Mean:
        name = root + jax.tree_util.keystr(path)
        if isinstance(metric, tuple) and len(metric) != 2:
            raise ValueError(
                f"{name} is a tuple of {len(metric)}. Pass values or (values, weight)."
            )
        values, weight = metric if isinstance(metric, tuple) else (metric, None)
        values = jnp.asarray(values)
        check_rows(name, values, len(mask))
        if weight is not None:
            weight = _checked_weight(f"the weight of {name}", weight, values)
        elif loss and values.shape == loss.loss.shape:
            weight = loss.weight
        if not values.ndim:
            scalars[name] = values
        return mean_of(values, weight, mask)

    means = jax.tree.map_with_path(one, dict(metrics), is_leaf=lambda x: isinstance(x, tuple))
    return means, scalars


@jax.custom_jvp
def constant_weight(weight: jax.Array) -> jax.Array:
    """`weight`, which must not depend on the parameters."""
    return weight


@constant_weight.defjvp
def _refuse_weight_gradient(primals: Any, tangents: Any) -> Any:
    raise ValueError(
        "Output.weight depends on the parameters, and dpjax does not differentiate the total "
        "weight. Wrap it in jax.lax.stop_gradient, or multiply it into the loss."
    )

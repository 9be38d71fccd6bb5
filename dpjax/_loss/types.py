"""What a loss function takes and returns."""

import dataclasses
import inspect
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from dpjax._core.per_row import is_per_row
from dpjax._core.topology import AXIS
from dpjax._core.trees import PyTree


class Output(NamedTuple):
    """What a loss function returns when the losses alone are not enough.

    Attributes:
        loss: A scalar, as on one device. Or one value for each row, or more along further axes.
        weight: What each value counts, in the loss's shape. The objective is
            Σ(weight·loss) / Σweight over all real rows of all devices. So the weight of a scalar
            matters only if it is zero.
        metrics: A dict of values as one device would compute them, or of per-row values or
            `(values, weight)` pairs to be averaged. Those of the loss's shape get its weight.
            A `PerRow` is returned row by row.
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
        key: The random key that one device would have, from the seed and the step. Every draw from
            it has its one-device value. With `global_batch=False` it differs by device and
            micro-batch.
        model_state: The state given to `init`, or last returned in an `Output`.
        mask: True for this device's real rows. The others are padding.
        row_keys: A random key for each row, from the seed, the step and the row's place in the
            global batch. They are the same on any number of devices and micro-batches.
        step: `state.step`, or 0 where there is no state.
        extra: What was passed to the step as `extra`.

    Example:
        >>> def loss_fn(w, x, ctx: dpjax.Context):
        ...     return (w * x - jax.random.normal(ctx.key, x.shape)) ** 2
    """

    key: jax.Array
    model_state: PyTree
    mask: Any
    row_keys: Any = None
    step: Any = None
    extra: PyTree = None

    @property
    def axis(self) -> str:
        """The name of the data axis, for collectives."""
        return AXIS


def call(fn: Callable[..., Any], params: PyTree, data: PyTree, ctx: Context) -> Any:
    """Calls `fn`, with `ctx` if it has a third required parameter or one of that name."""
    parameters = inspect.signature(fn).parameters
    positional = [p for p in parameters.values() if p.kind <= p.POSITIONAL_OR_KEYWORD]
    if positional[2:] and positional[2].default is inspect.Parameter.empty:
        return fn(params, data, ctx)
    return fn(params, data, ctx=ctx) if "ctx" in parameters else fn(params, data)


def as_output(result: Any) -> Output:
    """What a loss function returned: an `Output`, a pair of loss and metrics, or the loss."""
    if isinstance(result, Output):
        return result
    if type(result) is tuple and len(result) == 2 and isinstance(result[1], Mapping):
        return Output(result[0], metrics=result[1])
    return Output(result)


def checked_output(result: Any) -> Output:
    """A loss function's result as an `Output` of arrays."""
    out = as_output(result)
    if not isinstance(out.loss, jax.Array | float) and not hasattr(out.loss, "dtype"):
        raise TypeError(
            f"the loss is a {type(out.loss).__name__}. Return a scalar, or one loss for each "
            "row. To return more, use (loss, {name: metric}) or dpjax.Output."
        )
    loss = jnp.asarray(out.loss)
    if not jnp.issubdtype(loss.dtype, jnp.floating):
        raise TypeError(f"the loss has dtype {loss.dtype}, which has no gradient. Return floats.")
    metrics = {} if out.metrics is None else out.metrics
    if not isinstance(metrics, Mapping):
        raise TypeError(f"Output.metrics is a {type(metrics).__name__}. Pass a dict of arrays.")
    if "loss" in metrics:
        raise ValueError("Output.metrics has the key 'loss', which dpjax fills in. Rename it.")
    weight = None if out.weight is None else _checked_weight("Output.weight", out.weight, loss)
    return Output(loss, weight, checked_metrics(metrics, "metrics"), out.model_state)


def is_pair(node: Any) -> bool:
    return isinstance(node, tuple)


def checked_metrics(metrics: Mapping[Any, Any], root: str) -> dict[Any, Any]:
    def one(path: Any, metric: Any) -> Any:
        name = root + jax.tree_util.keystr(path)
        if not is_pair(metric):
            return jax.tree.map(jnp.asarray, metric)
        if len(metric) != 2:
            raise ValueError(
                f"{name} is a tuple of {len(metric)}. Pass values or (values, weight)."
            )
        values, weight = jnp.asarray(metric[0]), metric[1]
        if weight is None:
            return values
        return values, _checked_weight(f"the weight of {name}", weight, values)

    return jax.tree.map_with_path(one, dict(metrics), is_leaf=lambda x: is_pair(x) or is_per_row(x))


def _checked_weight(name: str, weight: Any, values: jax.Array) -> jax.Array:
    weight = jnp.asarray(weight)
    if weight.shape != values.shape:
        raise ValueError(
            f"{name} has shape {weight.shape}, and the values it weighs have {values.shape}. "
            "Give it their shape, for instance with jnp.broadcast_to."
        )
    return weight

"""Flax NNX models in a step."""

import dataclasses
import difflib
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from dpjax._core.dtypes import is_inexact, is_key
from dpjax._core.filters import PartlyFrozenLoss, slash_names
from dpjax._core.placement import stored_shards
from dpjax._core.state import TrainState
from dpjax._core.topology import AXIS
from dpjax._core.trees import PyTree, by_path, listing
from dpjax._data.batch import aligned_mask
from dpjax._execute.replicate import refuse_donated
from dpjax._loss.types import Context, Output, as_output, call

__all__ = ["BatchNorm", "split", "update"]


def split(
    model: nnx.Module, fn: Callable[..., Any], wrt: Any = nnx.Param
) -> tuple[Callable[..., Any], PyTree, PyTree]:
    """Turns `fn(model, batch[, ctx])` into `(loss_fn, params, model_state)`.

    The model's `nnx.Param`s are the parameters. Its random streams are drawn from `ctx.key`, and
    its other variables, such as batch statistics, are the model state. Whether it is in training
    or evaluation mode is fixed here. A model from `nnx.eval_shape` gives shapes in place of arrays.

    `wrt` is an NNX filter for what is trained, such as `nnx.LoRAParam`. The other parameters stay
    in `params`, and a step that is built from this `loss_fn` freezes them.

    Example:
        >>> model = nnx.Linear(2, 1, rngs=nnx.Rngs(0))
        >>> loss_fn, params, model_state = dpjax.nnx.split(model, lambda m, x: m(x) ** 2)
        >>> init, step = dpjax.make_train_step(loss_fn, optax.sgd(0.1))
        >>> state, _ = step(init(params, model_state=model_state), np.ones((4, 2)))
    """
    # A filter by path would match batch statistics too, so only a type adds to the parameters.
    types = [x for x in _alternatives(wrt) if isinstance(x, type)]
    graph, *variables = nnx.split(model, (nnx.Param, *types), nnx.RngState, ...)
    # Mapping makes new Variable objects, so later changes to `model` do not reach these.
    params, streams, model_state = jax.tree.map(lambda x: x, variables)
    carried = {path for path, _ in nnx.to_flat_state(model_state)}
    frozen = by_path(nnx.split_state(params, wrt, ...)[1])
    for own in _alternatives(wrt) if frozen else ():
        # A list of types may well name one that this model lacks. A path is more likely a typo.
        is_idle = not isinstance(own, type) and not by_path(nnx.filter_state(params, own))
        if is_idle or len(frozen) == len(by_path(params)):
            names = list(slash_names(params).values())
            near = difflib.get_close_matches(str(getattr(own, "key", own)), names, 5, 0)
            raise ValueError(
                f"wrt has {own!r}, which matches no parameter. The nearest paths are:"
                f"{listing(near)}Filter by one of their keys, or by a type such as nnx.LoRAParam."
            )
    floats = [path for path, x in frozen.items() if is_inexact(jax.typeof(x))]
    watched = min(floats, key=lambda path: jax.typeof(frozen[path]).size, default=None)

    def loss_fn(params: PyTree, batch: PyTree, ctx: Context) -> Output:
        if watched:
            _must_be_frozen(by_path(params)[watched])
        if carried and ctx.model_state is None:
            raise ValueError(
                "the model has variables besides its parameters. Pass the third result of "
                "dpjax.nnx.split too: init(params, model_state=model_state)."
            )
        model_key, own_key = jax.random.split(ctx.key)
        rest = [ctx.model_state] if carried else []
        model = nnx.merge(graph, params, _reseeded(streams, model_key), *rest, copy=True)
        result = call(fn, model, batch, dataclasses.replace(ctx, key=own_key))
        out = as_output(result)
        if out.model_state is not None:
            raise ValueError("Output.model_state is set. Keep state in the model's own variables.")
        if not carried:
            return out
        return out._replace(model_state=nnx.state(model, lambda path, _: path in carried))

    return PartlyFrozenLoss(loss_fn, frozenset(frozen)) if frozen else loss_fn, params, model_state


def _alternatives(wrt: Any) -> list[Any]:
    wrt = wrt.predicates if isinstance(wrt, nnx.Any) else wrt
    if isinstance(wrt, list | tuple):
        return [x for own in wrt for x in _alternatives(own)]
    return [wrt.type if isinstance(wrt, nnx.OfType) else wrt]


@jax.custom_jvp
def _must_be_frozen(x: jax.Array) -> jax.Array:
    """Returns `x`, and raises if it is differentiated.

    A wrapper around `loss_fn` hides what it freezes, and would train everything in silence.
    """
    return x


@_must_be_frozen.defjvp
def _refuse_gradient(primals: Any, tangents: Any) -> Any:
    raise ValueError(
        "this differentiates parameters that dpjax.nnx.split(wrt=...) froze. If you have wrapped "
        "its loss_fn, decorate the wrapper with functools.wraps(loss_fn), or name what is trained "
        "in make_train_step(trainable=...)."
    )


def _reseeded(streams: PyTree, key: jax.Array) -> PyTree:
    """Random streams of the same shapes, drawn from `key`.

    An old value would become a constant of the program, and programs that differ by process hang.
    """
    leaves, structure = jax.tree.flatten(streams)
    return structure.unflatten(
        jax.random.split(own, x.shape) if is_key(x) else jnp.zeros(x.shape, x.dtype)
        for x, own in zip(leaves, jax.random.split(key, len(leaves)), strict=True)
    )


def update(model: nnx.Module, state: TrainState) -> None:
    """Writes the trained values into `model`, as copies that later steps leave alone.

    Sharded parameters stay sharded. A model from `nnx.eval_shape` also gets random streams.

    Example:
        >>> model = nnx.Linear(2, 1, rngs=nnx.Rngs(0))
        >>> loss_fn, params, _ = dpjax.nnx.split(model, lambda m, x: m(x) ** 2)
        >>> init, _ = dpjax.make_train_step(loss_fn, optax.sgd(0.1))
        >>> dpjax.nnx.update(model, init(params))
    """
    refuse_donated(state)
    for values in (state.params, state.model_state):
        if values is not None:
            nnx.update(model, jax.tree.map(_copy, values))
    streams = nnx.state(model, nnx.RngState)
    if any(isinstance(x, jax.ShapeDtypeStruct) for x in jax.tree.leaves(streams)):
        nnx.update(model, _reseeded(streams, jax.random.wrap_key_data(_copy(state.key))))


def _copy(x: Any) -> jax.Array:
    return jnp.copy(x) if stored_shards(x) else jnp.array(jax.device_get(x))


class BatchNorm(nnx.BatchNorm):
    """Flax's `BatchNorm`, whose `mask` may also be one of the input's leading axes alone.

    In a step its statistics are over the real rows of all devices, as those of Flax's own are.

    Example:
        >>> dpjax.nnx.BatchNorm(3, rngs=nnx.Rngs(0))(jnp.ones((4, 3))).shape
        (4, 3)
    """

    def __init__(self, *args: Any, axis_name: Any = None, **kwargs: Any) -> None:
        # Over the data axis, Flax would average the devices' means, whatever their rows.
        super().__init__(*args, axis_name=None if axis_name == AXIS else axis_name, **kwargs)

    def __call__(
        self,
        x: jax.Array,
        use_running_average: bool | None = None,
        *,
        mask: jax.Array | None = None,
    ) -> jax.Array:
        return super().__call__(x, use_running_average, mask=aligned_mask(mask, x))

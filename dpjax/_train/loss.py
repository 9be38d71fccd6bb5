"""A user's loss, traced once and examined."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from dpjax._train.dependence import On, label, settle, trace_dependence
from dpjax._train.model_state import checked_state
from dpjax._train.objective import (
    Context,
    Mean,
    call,
    checked_output,
    constant_weight,
    mean_of,
    metric_means,
)
from dpjax._train.padding import SCALAR_LOSS, Blind, blind_state, find_blind
from dpjax._trees import PyTree, named_leaves

_WEIGHT = "the weight of the loss"


class Results(NamedTuple):
    """What the loss gives on one micro-batch of one device."""

    loss: Mean
    metrics: PyTree
    model_state: PyTree
    raw_loss: Any
    weight: Any
    raw_metrics: Any
    scalars: dict[str, Any]


@dataclasses.dataclass(frozen=True)
class TracedLoss:
    """A jaxpr from the leaves of (params, data, ctx) to those of `Results`."""

    jaxpr: Any
    shapes: Results
    blind: tuple[Blind, ...]
    weighted: bool
    couples: bool
    """Whether one device's loss depends on another's rows."""
    state_changes: PyTree
    """For each leaf of the model state, whether the loss may change it."""
    state_varies: PyTree
    """For each leaf of the model state, whether its new value may differ between devices."""

    def unflatten(self, leaves: list[Any]) -> Results:
        return jax.tree.structure(self.shapes).unflatten(leaves)


def trace_inputs(params: PyTree, data: PyTree, state: PyTree) -> list[On]:
    """The labels of the flattened (params, data, ctx), given those of the model state."""
    ctx = Context(On.DEVICE, state, On.MASK | On.DEVICE)  # type: ignore[arg-type]
    return jax.tree.leaves((label(params, On.NOTHING), label(data, On.DATA | On.DEVICE), ctx))


def trace_loss(
    loss_fn: Callable[..., Any], params: PyTree, data: PyTree, ctx: Context
) -> TracedLoss:
    strict: list[Blind] = []

    def results(params: PyTree, data: PyTree, ctx: Context) -> Results:
        # A loss may edit the containers that it is given, so it gets its own.
        out = checked_output(call(loss_fn, params, data, jax.tree.map(_same, ctx)), len(ctx.mask))
        metrics, scalars = metric_means(out.metrics, ctx.mask, out, "metrics")
        if out.loss.ndim == 0 and out.weight is None:
            strict.append(SCALAR_LOSS)
        elif out.loss.ndim == 0:
            scalars["the loss"] = out.loss
            scalars[_WEIGHT] = out.weight
        weight = None if out.weight is None else constant_weight(out.weight)
        state = checked_state(out.model_state, ctx.model_state)
        raw = [jnp.asarray(x) for x in jax.tree.leaves(out.metrics)]
        return Results(
            mean_of(out.loss, weight, ctx.mask), metrics, state, out.loss, weight, raw, scalars
        )

    jaxpr, shapes = jax.make_jaxpr(results, return_shape=True)(params, data, ctx)
    outputs, states = jax.tree.structure(shapes), jax.tree.structure(ctx.model_state)

    def depend(state: list[On]) -> Results:
        inputs = trace_inputs(params, data, states.unflatten(state))
        return outputs.unflatten(trace_dependence(jaxpr, inputs))

    nothing = [On.NOTHING] * states.num_leaves
    on = depend(nothing)
    settled = settle(nothing, lambda state: jax.tree.leaves(depend(state).model_state))
    before = jax.tree.structure((params, data, ctx)).unflatten(jaxpr.jaxpr.invars)[2].model_state
    after = outputs.unflatten(jaxpr.jaxpr.outvars).model_state
    # A weight that ignores the mask is wrong, even a constant, unless all devices have one loss.
    if _WEIGHT in on.scalars:
        on.scalars[_WEIGHT] |= on.raw_loss & (On.DATA | On.DEVICE)
    exposed = [on.raw_loss, *on.raw_metrics, *jax.tree.leaves(on.model_state)]
    return TracedLoss(
        jaxpr,
        shapes,
        blind=(
            *strict,
            *find_blind(on.scalars, exposed),
            *blind_state(named_leaves(on.model_state, "model_state")),
        ),
        weighted=shapes.weight is not None,
        couples=bool(on.raw_loss & (On.GATHERED | On.SUMMED)),
        state_changes=jax.tree.map(lambda old, new: old is not new, before, after),
        state_varies=states.unflatten(On.DEVICE in labels for labels in settled),
    )


def _same(x: Any) -> Any:
    return x

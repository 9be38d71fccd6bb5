"""One part's sums, traced, and what they depend on."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from dpjax._core.trees import PyTree, named_leaves
from dpjax._jaxpr.control_flow import settle
from dpjax._jaxpr.taint import Taint, Taints, label
from dpjax._loss import padding
from dpjax._loss.decide import Assembly
from dpjax._loss.means import Mean, means_of
from dpjax._loss.padding import PaddingHazard
from dpjax._loss.rewrite import Rewritten
from dpjax._loss.traces import Args
from dpjax._loss.types import Context, Output
from dpjax._partition.rows.facts import Flag
from dpjax._partition.rows.lower import Terms
from dpjax._partition.rows.parts import Part


class Results(NamedTuple):
    """What the function gives on one micro-batch of one device."""

    loss: Mean | None
    metrics: PyTree
    terms: Terms
    model_state: PyTree
    raw: Output
    """The `Output` as the function returned it, without the model state."""
    scalars: dict[str, Any]
    objective: Any = None
    """What to differentiate, if that is not simply a sum."""


@dataclasses.dataclass(frozen=True)
class TracedLoss:
    """A jaxpr from the leaves of (params, data, ctx, part) to those of `Results`."""

    fn: Rewritten
    jaxpr: Any
    shapes: Results
    hazards: tuple[PaddingHazard, ...]
    state_changes: PyTree
    """For each leaf of the model state, whether a micro-batch may change it."""
    state_varies: PyTree
    """For each leaf of the model state, whether its new value may differ between devices."""

    @property
    def weighted(self) -> bool:
        return self.shapes.raw.weight is not None

    def unflatten(self, leaves: list[Any]) -> Results:
        return jax.tree.structure(self.shapes).unflatten(leaves)


def trace_loss(fn: Rewritten, args: Args, part: Part, root: str | None) -> TracedLoss:
    """Traces one part's sums, and finds which results padding would make wrong.

    `root` is what errors call the metrics. With None, they are per-row values to be kept.
    """
    old_state = None if fn.state_changes is None else args[2].model_state
    changes = jax.tree.map(
        lambda changes, result: changes and result.assembly is not Assembly.FROM_TOTALS,
        fn.state_changes,
        fn.results.model_state,
    )

    def results(params: PyTree, data: PyTree, ctx: Context, part: Part) -> Results:
        args, part = fn.padded((params, data, ctx), part)
        out, terms = fn.run(args, part)
        means = means_of(out, fn.results, part.mask, root) if root else (None, None, {})
        loss, metrics, scalars = means
        old = None if old_state is None else ctx.model_state
        state = jax.tree.map(lambda c, new, old: new if c else old, changes, out.model_state, old)
        return Results(loss, metrics, terms, state, out._replace(model_state=None), scalars)

    jaxpr, shapes = jax.make_jaxpr(results, return_shape=True)(*args, part)
    outputs, states = jax.tree.structure(shapes), jax.tree.structure(old_state)

    def depend(state: list[Taint]) -> Results:
        given = label(args[2].model_state, Taint.NOTHING)
        inputs = _taints(fn, args, part, given if old_state is None else states.unflatten(state))
        return outputs.unflatten(Taints().run(jaxpr, inputs))

    settled = [Taint.NOTHING] * states.num_leaves
    taints = depend(settled)
    if fn.setting.threads_state and settled:
        settled = settle(Taint.__or__, settled, lambda x: jax.tree.leaves(depend(x).model_state))
    else:
        settled = jax.tree.leaves(taints.model_state)
    return TracedLoss(
        fn,
        jaxpr,
        shapes,
        hazards=tuple(dict.fromkeys(_hazards(fn, shapes, taints) if fn.is_per_device else ())),
        state_changes=changes,
        state_varies=states.unflatten(Taint.DEVICE in taint for taint in settled),
    )


def _taints(fn: Rewritten, args: Args, part: Part, state: PyTree) -> list[Taint]:
    nothing, device = Taint.NOTHING, Taint.DEVICE
    mask, data = Taint.MASK | device, Taint.DATA | device
    params, batch, ctx = args
    key = nothing if fn.setting.global_batch else device
    context = Context(key, state, mask, data, nothing, label(ctx.extra, nothing))  # type: ignore[arg-type]
    shared = label(part, Taint.MASK)._replace(mask=mask, places=device, number=device)
    return jax.tree.leaves((label(params, nothing), label(batch, data), context, shared))


def _hazards(fn: Rewritten, shapes: Results, taints: Results) -> list[PaddingHazard]:
    hazards, scalars, loss = [], dict(taints.scalars), fn.results.loss
    if "the loss" in scalars and shapes.raw.weight is None:
        # Unless all devices have the same loss, and no count of a device's rows is in it.
        own = loss.fact is None or (
            Flag.FROM_OWN_COLLECTIVE in loss.fact.flags
            and (loss.fact.sites or Taint.DEVICE in taints.raw.loss)
        )
        hazards += [padding.SCALAR_LOSS] if own else []
    elif "the loss" in scalars:
        # Even a constant weight is wrong without the mask, unless all devices have one loss.
        local = taints.raw.loss & (Taint.DATA | Taint.DEVICE)
        scalars["the weight of the loss"] = taints.raw.weight | local
    facts = [result.fact for result in jax.tree.leaves(fn.results) if result.fact]
    if any(Flag.PADDING in fact.flags for fact in facts):
        hazards.append(padding.UNMASKED_COLLECTIVE)
    hazards += padding.find_hazards(scalars, jax.tree.leaves((taints.raw, taints.model_state)))
    if not any(fn.decision.coupling):  # With coupling, the model state is exact.
        hazards += padding.state_hazards(named_leaves(taints.model_state, "model_state"))
    return hazards


def context_after(loss: TracedLoss, ctx: Context, state: PyTree) -> Context:
    """The context of a micro-batch that follows one which returned `state`."""
    return dataclasses.replace(ctx, model_state=state) if loss.fn.setting.threads_state else ctx


def next_state(loss: TracedLoss, new: PyTree, old: PyTree, mask: jax.Array) -> PyTree:
    """The model state after a micro-batch. What only its rows decide stays if it has none."""

    def one(new: jax.Array, old: jax.Array, varies: bool) -> jax.Array:
        return jnp.where(mask.any(), new, old) if varies else new

    return new if loss.fn.setting.global_batch else jax.tree.map(one, new, old, loss.state_varies)

"""A user's loss, made ready to be differentiated on one micro-batch of one device.

`objective.py` has the mathematics. This module applies it: it traces the loss, totals whatever is
needed before the backward pass, and keeps half-precision gradients in range.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from dpjax._core.dtypes import accumulation_dtype
from dpjax._core.topology import AXIS
from dpjax._core.trees import PyTree
from dpjax._data.batch import Batch
from dpjax._loss import objective
from dpjax._loss.global_batch import Setting
from dpjax._loss.means import Mean
from dpjax._loss.micro_batches import MicroBatch, last_of, micro_batches, prepare
from dpjax._loss.model_state import checked_state
from dpjax._loss.objective import Totals
from dpjax._loss.trace import Results, TracedLoss, trace_loss
from dpjax._loss.types import Context, Output, call, checked_output


@dataclasses.dataclass(frozen=True)
class Objective:
    """The loss's gradient is `factor` times the sum, over all parts, of the `target`'s."""

    loss: TracedLoss
    late: int | None
    """The term to differentiate, if its factor can come after the backward pass."""
    scale: float
    """A power of two near the total weight, which a late term is divided by. The gradient of a
    plain sum would overflow in half precision. In float32 it changes no bit."""
    by_weight: bool
    """Whether the real weight takes the scale's place: float16's range is too small for a guess."""
    second_pass: bool
    """Whether the model runs forward once more, to find the loss's totals."""

    def _divisor(self, results: Any) -> Any:
        if self.loss.fn.setting.parts == 1:
            return results.loss.weight
        if not self.by_weight:
            return self.scale
        weight = lax.stop_gradient(abs(results.loss.weight))
        # Where cotangents cross devices, all must have the same scale.
        weight = lax.pmax(weight, AXIS) if self.loss.couples else weight
        return jnp.ldexp(1.0, jnp.frexp(weight)[1])

    def target(self, results: Any) -> jax.Array:
        if self.late is None:
            return results.objective
        if self.late == objective.LOSS:
            return results.loss.total / self._divisor(results)
        return results.terms[self.late].value.sum() / self._divisor(results)

    def summable(self, results: Results, grad: jax.Array) -> jax.Array:
        """A gradient of `target`, in the dtype and at the scale at which parts are added."""
        grad = grad.astype(accumulation_dtype(grad.dtype))
        grad = grad * (self._divisor(results) / self.scale) if self.by_weight else grad
        if results.loss and self.loss.shapes.raw.loss.ndim == 0 and self.loss.weighted:
            # The user's own mean over no tokens is 0/0, whose gradient is NaN even at weight zero.
            return jnp.where((results.loss.weight != 0) | jnp.isfinite(grad), grad, 0)
        return grad

    def factor(self, params: PyTree, ctx: Context, mean: Mean | None, totals: Totals) -> Any:
        """From the loss's `mean` and `totals` over the global batch."""
        fn, factor = self.loss.fn, 1
        if self.late is not None and fn.setting.parts > 1:  # A single part has divided by itself.
            slope = None if mean else objective.slopes(self.loss, params, ctx, totals)[self.late]
            factor = self.scale / mean.weight if mean else self.scale * jnp.sum(slope)
        if fn.whole_rows:
            # Only an executable from `step.lower` can meet another count, and it must not pass.
            return factor * jnp.where(totals[objective.ROWS] == fn.whole_rows, 1, jnp.nan)
        return factor


def make_objective(
    loss_fn: Callable[..., Any],
    params: PyTree,
    ctx: Context,
    batch: Batch,
    setting: Setting,
    true_scale: bool,
) -> tuple[Objective, MicroBatch]:
    """Also returns the stacked micro-batches. With `true_scale`, no factor comes late."""

    def fn(params: PyTree, data: PyTree, ctx: Context) -> Output:
        # A loss may edit the containers that it is given, so it gets its own.
        out = checked_output(call(loss_fn, params, data, jax.tree.map(lambda x: x, ctx)))
        return out._replace(model_state=checked_state(out.model_state, ctx.model_state))

    micro = micro_batches(batch, ctx.key, setting.accumulate, bool(setting.global_batch))
    partial, micro = prepare(fn, params, ctx, micro, setting)
    last = last_of(micro)
    args = last.args(params, ctx)
    loss = trace_loss(partial, args, last.part, "metrics")
    late, second_pass = None if true_scale else objective.late_term(loss), False
    if late is None:
        early = objective.plan_early(loss, args, last.part)
        known = _early_totals(loss, early, params, ctx, micro) if setting.accumulate > 1 else None
        loss = objective.with_objective(loss, early, known, args, last.part)
        second_pass = setting.accumulate > 1 and early.runs_model
    terms = max(len(last.part.mask), loss.shapes.raw.loss.size) * setting.parts
    by_weight = late is not None and setting.parts > 1 and objective.uses_float16(loss)
    return Objective(
        loss, late, float(1 << (terms - 1).bit_length()), by_weight, second_pass
    ), micro


def context_after(loss: TracedLoss, ctx: Context, state: PyTree) -> Context:
    """The context of a micro-batch that follows one which returned `state`."""
    return dataclasses.replace(ctx, model_state=state) if loss.fn.setting.threads_state else ctx


def next_state(loss: TracedLoss, new: PyTree, old: PyTree, mask: jax.Array) -> PyTree:
    """The model state after a micro-batch. What only its rows decide stays if it has none."""

    def one(new: jax.Array, old: jax.Array, varies: bool) -> jax.Array:
        return jnp.where(mask.any(), new, old) if varies else new

    return new if loss.fn.setting.global_batch else jax.tree.map(one, new, old, loss.state_varies)


def _early_totals(
    loss: TracedLoss, early: objective.Early, params: PyTree, ctx: Context, micro: MicroBatch
) -> PyTree:
    def terms(state: PyTree, own: MicroBatch) -> tuple[PyTree, PyTree]:
        args = own.args(params, context_after(loss, ctx, state))
        found, new = objective.needed_terms(loss, early, args, own.part)
        return next_state(loss, new, state, own.part.mask), found

    stacked = lax.scan(terms, ctx.model_state, micro)[1] if early.needed else {}
    return lax.stop_gradient(objective.combine(loss, stacked))

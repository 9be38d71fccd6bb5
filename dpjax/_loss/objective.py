"""What each part differentiates, so that the parts' gradients add up to the loss's.

A loss is a function f of totals T = Σ t over the parts, so its gradient is Σ f'(T)·∇t. If only one
total has a gradient, as in a mean, a token mean or an RMSE, each part differentiates its term and
the sum is multiplied by f'(T) afterwards. That *late* factor costs no collective and no pass.

Otherwise f'(T) is needed *early*, before the backward pass. That takes one small all-reduce. With
accumulation it also takes a stage of its own, which runs the model only if f'(T) depends on it.
A nonlinear backward rule needs the same, to see its cotangent at the one-device scale, and
so does float16, to overflow only where one device would.
"""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend import core

from dpjax._core.dtypes import accumulation_dtype
from dpjax._core.trees import PyTree, overlaid, without
from dpjax._jaxpr import primitives
from dpjax._jaxpr.control_flow import Dependence, union
from dpjax._jaxpr.interpret import bind, interpret
from dpjax._jaxpr.primitives import Trait, has
from dpjax._loss.means import Mean, as_float
from dpjax._loss.sums import Results, TracedLoss
from dpjax._loss.traces import Args
from dpjax._loss.types import Context, Output
from dpjax._partition.rows import parts
from dpjax._partition.rows.facts import Flag
from dpjax._partition.rows.parts import AllParts, Part, Term
from dpjax._partition.shards.gatherer import Gatherer

Totals = dict[int, Any]
"""The totals, by the number of their site or by `LOSS`, `WEIGHT` or `ROWS`."""
LOSS, WEIGHT, ROWS = -1, -2, -3


@dataclasses.dataclass(frozen=True)
class Objective:
    """What each part differentiates.

    The loss's gradient is `factor` times the sum, over all parts, of the `target`'s.
    """

    loss: TracedLoss
    params: PyTree
    """The parameters as this device stores them."""
    gatherer: Gatherer
    ctx: Context
    """The context of the last micro-batch."""
    late: int | None
    """The term to differentiate, if its factor can come after the backward pass."""
    scale: float
    """A power of two near the total weight, which a late term is divided by. The gradient of a
    plain sum would be far from its one-device size. In float32 it changes no bit."""

    def _divisor(self, results: Any) -> Any:
        return results.loss.weight if self.loss.fn.setting.parts == 1 else self.scale

    def target(self, results: Any) -> jax.Array:
        if self.late is None:
            return results.objective
        if self.late == LOSS:
            return results.loss.total / self._divisor(results)
        return results.terms[self.late].value.sum() / self._divisor(results)

    @property
    def _may_be_nan_when_empty(self) -> bool:
        """Whether a part without weight may give a NaN gradient.

        The user's own mean over no tokens is 0/0, whose gradient is NaN even at weight zero.
        """
        shapes = self.loss.shapes
        return bool(shapes.loss) and shapes.raw.loss.ndim == 0 and self.loss.weighted

    def has_weight(self, args: Args, part: Part) -> jax.Array | None:
        """Whether a part has any weight. It is None unless sharded parameters need to know.

        Their gradients are summed over devices before `summable` could see them.
        """
        if not (self.gatherer.is_needed and self._may_be_nan_when_empty):
            return None

        def silently(eqn: core.JaxprEqn, args: list[Any]) -> list[Any]:
            """Leaves out prints, which would keep the model in this pass and appear twice."""
            if has(eqn, Trait.PLAIN_CALL) and eqn.effects:
                return interpret(primitives.callee(eqn), args, silently)
            return bind(eqn, args) if eqn.outvars else []

        def weight(params: PyTree) -> Any:
            leaves = jax.tree.leaves((params, args[1:], part))
            results: Any = self.loss.unflatten(interpret(self.loss.jaxpr, leaves, silently))
            return results.loss.weight

        return self.gatherer.call(weight, args[0]) != 0

    def summable(self, results: Results, grad: jax.Array, is_summed: bool) -> jax.Array:
        """A gradient of `target`, in the dtype in which parts are added."""
        grad = grad.astype(accumulation_dtype(grad.dtype))
        if results.loss and self._may_be_nan_when_empty and not is_summed:
            return jnp.where((results.loss.weight != 0) | jnp.isfinite(grad), grad, 0)
        return grad

    def finish(self, totals: Totals) -> Output:
        """The results that are computed from the global batch's totals."""
        finish = functools.partial(self.loss.fn.finish, ctx=self.ctx, totals=totals)
        return self.gatherer.call(lambda params: finish(params, count=totals[ROWS]), self.params)

    def factor(self, mean: Mean | None, totals: Totals) -> Any:
        """The late factor, from the loss's `mean` and `totals` over the global batch."""
        fn = self.loss.fn
        factor: Any = 1  # An early factor is in the gradient already, as is a single part's weight.
        if self.late is not None and fn.setting.parts > 1:
            slopes = functools.partial(_slopes, self.loss, ctx=self.ctx, totals=totals)
            slope = {} if mean else self.gatherer.call(slopes, self.params)
            factor = self.scale / mean.weight if mean else self.scale * slope[self.late].sum()
        if fn.whole_rows:
            # Only an executable from `step.lower` can meet another count, and it must not pass.
            return factor * jnp.where(totals[ROWS] == fn.whole_rows, 1, jnp.nan)
        return factor


def make_objective(
    loss: TracedLoss, stored: PyTree, gatherer: Gatherer, args: Args, part: Part
) -> Objective:
    """`args` are those of `part`, with whole parameters. `stored` may hold their shards."""
    late = _late_term(loss)
    if late is None:
        loss = _with_objective(loss, args, part)
    terms = max(len(part.mask), loss.shapes.raw.loss.size) * loss.fn.setting.parts
    return Objective(loss, stored, gatherer, args[2], late, float(1 << (terms - 1).bit_length()))


def _terms_of(results: Results, mask: jax.Array) -> dict[int, Term]:
    terms = results.terms | {ROWS: Term(mask.sum(dtype=jnp.float32))}
    if results.loss:
        terms |= {LOSS: Term(results.loss.total), WEIGHT: Term(results.loss.weight)}
    return terms


def _value(loss: TracedLoss, params: PyTree, ctx: Context, totals: Totals) -> jax.Array:
    if loss.shapes.loss:
        return Mean(totals[LOSS], totals[WEIGHT]).value()
    return as_float(loss.fn.finish(params, ctx, totals, totals[ROWS]).loss)


def _with_gradient(loss: TracedLoss) -> list[int]:
    if loss.shapes.loss:
        return [LOSS]
    sites = loss.fn.results.loss.fact.sites
    return [s.number for s in loss.fn.reported if s.bit & sites and Flag.GRAD in s.flags]


def _is_direct(loss: TracedLoss) -> bool:
    return not loss.shapes.loss and Flag.DIRECT in loss.fn.results.loss.fact.flags


def _uses_float16(loss: TracedLoss) -> bool:
    avals = (v.aval for eqn in primitives.equations(loss.jaxpr) for v in eqn.outvars)
    return any(getattr(aval, "dtype", None) == jnp.float16 for aval in avals)


def _late_term(loss: TracedLoss) -> int | None:
    """The one term to differentiate, if the factor can come late."""
    fn, numbers = loss.fn, _with_gradient(loss)
    if fn.nonlinear or fn.setting.overwrites or (fn.setting.parts > 1 and _uses_float16(loss)):
        return None
    if loss.shapes.loss:
        return LOSS
    if len(numbers) != 1 or _is_direct(loss) or fn.setting.parts == 1:
        return None
    value, ties, _ = loss.shapes.terms[numbers[0]]
    return numbers[0] if value.size == 1 and ties is None and not jnp.iscomplexobj(value) else None


def _slopes(loss: TracedLoss, params: PyTree, ctx: Context, totals: Totals) -> Totals:
    """f'(T), for the totals that have a gradient."""
    own = {n: totals[n] for n in _with_gradient(loss)}
    return jax.grad(lambda own: _value(loss, params, ctx, totals | own))(own)


def _zeros(loss: TracedLoss) -> Totals:
    terms = _terms_of(loss.shapes, jnp.zeros(1, bool))
    return {n: jnp.zeros(term.value.shape, term.value.dtype) for n, term in terms.items()}


def _needed_early(loss: TracedLoss, args: Args) -> list[int]:
    """The totals that must be known before the backward pass."""

    def gradients(totals: Totals, params: PyTree, ctx: Context) -> PyTree:
        def value(trained: PyTree) -> jax.Array:
            return _value(loss, overlaid(params, trained), ctx, totals)

        trained = without(params, loss.fn.setting.frozen)
        direct = jax.grad(value)(trained) if _is_direct(loss) else None
        return _slopes(loss, params, ctx, totals), direct

    zeros, params, ctx = _zeros(loss), args[0], args[2]
    jaxpr, numbers = jax.make_jaxpr(gradients)(zeros, params, ctx), sorted(zeros)
    inputs = [1 << i for i in range(len(numbers))] + [0] * len(jax.tree.leaves((params, ctx)))
    used = union(Dependence().run(jaxpr, inputs))
    extremes = [n for n, term in loss.shapes.terms.items() if term.ties is not None]
    return [n for i, n in enumerate(numbers) if used >> i & 1 or n in extremes]


def op_of(loss: TracedLoss, number: int) -> str:
    return next((site.op for site in loss.fn.reported if site.number == number), "sum")


def _with_objective(loss: TracedLoss, args: Args, part: Part) -> TracedLoss:
    """`loss` with an objective, in which each term has its early factor."""
    needed = _needed_early(loss, args)

    def run(params: PyTree, data: PyTree, ctx: Context, part: Part) -> Results:
        leaves = jax.tree.leaves((params, data, ctx, part))
        results = loss.unflatten(core.jaxpr_as_fun(loss.jaxpr)(*leaves))
        terms, peers = _terms_of(results, part.mask), AllParts(part, loss.fn.setting.accumulate > 1)
        own = lax.stop_gradient([terms[n] for n in needed])
        found = dict(zip(needed, peers.totals(own, [op_of(loss, n) for n in needed]), strict=True))
        totals = _zeros(loss) | {n: total for n, (total, _) in found.items()}
        objective = jnp.zeros(())
        for n, slope in _slopes(loss, lax.stop_gradient(params), ctx, totals).items():
            carrier = terms[n].value
            if terms[n].ties is not None:
                carrier = parts.carried(carrier, found[n][1])
            objective += (lax.stop_gradient(slope) * carrier).real.sum()
        if _is_direct(loss):
            objective += _value(loss, params, ctx, totals) / loss.fn.setting.parts
        return results._replace(objective=objective)

    jaxpr, shapes = jax.make_jaxpr(run, return_shape=True)(*args, part)
    return dataclasses.replace(loss, jaxpr=jaxpr, shapes=shapes)

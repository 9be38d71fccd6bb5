"""What each part differentiates, so that the parts' gradients add up to the loss's.

A loss is a function f of totals T = Σ t over the parts, so its gradient is Σ f'(T)·∇t. If only one
total has a gradient, as in a mean, a token mean or an RMSE, each part differentiates its term and
the sum is multiplied by f'(T) afterwards. That *late* factor costs no collective and no pass.

Otherwise f'(T) is needed *early*, before the backward pass. That takes one small all-reduce. With
accumulation it also takes a loop over the micro-batches, which runs the model only if f'(T) depends
on it. A nonlinear backward rule needs the same, to see its cotangent at the one-device scale.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend import core

from dpjax._core.trees import PyTree
from dpjax._jaxpr import primitives
from dpjax._jaxpr.interpret import bind, equations, interpret
from dpjax._jaxpr.propagate import Dependence
from dpjax._loss.means import Mean, as_float
from dpjax._loss.trace import Results, TracedLoss
from dpjax._loss.traces import Args
from dpjax._loss.types import Context
from dpjax._rows import parts
from dpjax._rows.facts import Flag
from dpjax._rows.parts import Part, Term

Totals = dict[int, Any]
"""By the number of their site, or one of these:"""
LOSS, WEIGHT, ROWS = -1, -2, -3


class Early(NamedTuple):
    """What must be totalled before the backward pass."""

    needed: list[int]
    runs_model: bool


class Known(NamedTuple):
    totals: Totals
    shares: Totals
    """Of each extreme's gradient, for each of this device's micro-batches."""


def terms_of(results: Results, mask: jax.Array) -> dict[int, Term]:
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


def uses_float16(loss: TracedLoss) -> bool:
    avals = (v.aval for eqn in equations(loss.jaxpr) for v in eqn.outvars)
    return any(getattr(aval, "dtype", None) == jnp.float16 for aval in avals)


def late_term(loss: TracedLoss) -> int | None:
    """The one term to differentiate, if the factor can come late."""
    fn, numbers = loss.fn, _with_gradient(loss)
    if fn.nonlinear:
        return None
    if loss.shapes.loss:
        return LOSS
    # float16's range is too small for a cotangent of a guessed size.
    if len(numbers) != 1 or _is_direct(loss) or fn.setting.parts == 1 or uses_float16(loss):
        return None
    value, ties = loss.shapes.terms[numbers[0]]
    return numbers[0] if value.size == 1 and ties is None and not jnp.iscomplexobj(value) else None


def slopes(loss: TracedLoss, params: PyTree, ctx: Context, totals: Totals) -> Totals:
    """f'(T), for the totals that have a gradient."""
    own = {n: totals[n] for n in _with_gradient(loss)}
    return jax.grad(lambda own: _value(loss, params, ctx, totals | own))(own)


def _zeros(loss: TracedLoss) -> Totals:
    terms = terms_of(loss.shapes, jnp.zeros(1, bool))
    return {n: jnp.zeros(term.value.shape, term.value.dtype) for n, term in terms.items()}


def plan_early(loss: TracedLoss, args: Args, part: Part) -> Early:
    def gradients(totals: Totals, params: PyTree, ctx: Context) -> PyTree:
        direct = jax.grad(_value, 1)(loss, params, ctx, totals) if _is_direct(loss) else None
        return slopes(loss, params, ctx, totals), direct

    zeros, params, ctx = _zeros(loss), args[0], args[2]
    jaxpr, numbers = jax.make_jaxpr(gradients)(zeros, params, ctx), sorted(zeros)
    inputs = [1 << i for i in range(len(numbers))] + [0] * len(jax.tree.leaves((params, ctx)))
    used = Dependence().join_all([0, *Dependence().run(jaxpr, inputs)])
    extremes = [n for n, term in loss.shapes.terms.items() if term.ties is not None]
    needed = [n for i, n in enumerate(numbers) if used >> i & 1 or n in extremes]
    inputs = [1] * len(jax.tree.leaves(params)) + [0] * len(jax.tree.leaves((args[1:], part)))
    found = loss.unflatten(Dependence().run(loss.jaxpr, inputs))
    reads = found.terms | dict(zip((LOSS, WEIGHT), found.loss or (), strict=False))
    return Early(needed, any(jax.tree.leaves([reads.get(n) for n in needed])))


def needed_terms(loss: TracedLoss, early: Early, args: Args, part: Part) -> tuple[PyTree, PyTree]:
    """One part's terms and model state. JAX drops whatever they do not need."""

    def silently(eqn: core.JaxprEqn, args: list[Any]) -> list[Any]:
        """Without prints, which would keep the model in this pass and appear twice."""
        if eqn.primitive.name in primitives.PLAIN_CALLS and eqn.effects:
            return interpret(primitives.callee(eqn), args, silently)
        return bind(eqn, args) if eqn.outvars else []

    results = loss.unflatten(interpret(loss.jaxpr, jax.tree.leaves((args, part)), silently))
    terms = terms_of(results, part.mask)
    return {n: terms[n] for n in early.needed}, results.model_state


def combine(loss: TracedLoss, stacked: dict[int, Term]) -> Known:
    """From each device's terms, stacked by micro-batch."""
    plain = {n: op_of(loss, n) for n, term in stacked.items() if term.ties is None}
    own = [over_micro_batches(stacked[n].value, op) for n, op in plain.items()]
    known = Known(dict(zip(plain, parts.totals(own, list(plain.values())), strict=True)), {})
    for n in sorted(stacked.keys() - plain.keys()):
        known.totals[n], known.shares[n] = parts.shares(stacked[n], op_of(loss, n))
    return known


def op_of(loss: TracedLoss, number: int) -> str:
    return next((site.op for site in loss.fn.reported if site.number == number), "sum")


def over_micro_batches(x: jax.Array, op: str) -> jax.Array:
    reduce: Callable[..., jax.Array] = getattr(jnp, op)
    return reduce(x, 0).astype(x.dtype)


def with_objective(
    loss: TracedLoss, early: Early, known: Known | None, args: Args, part: Part
) -> TracedLoss:
    """`loss` with an objective. Without `known` totals, they are taken from this very pass."""

    def run(params: PyTree, data: PyTree, ctx: Context, part: Part) -> Results:
        leaves = jax.tree.leaves((params, data, ctx, part))
        results = loss.unflatten(core.jaxpr_as_fun(loss.jaxpr)(*leaves))
        terms, totalled = terms_of(results, part.mask), known
        if totalled is None:
            own = lax.stop_gradient({n: terms[n] for n in early.needed})
            totalled = combine(loss, jax.tree.map(lambda x: x[None], own))
        totals = _zeros(loss) | totalled.totals
        objective = jnp.zeros(())
        for n, slope in slopes(loss, lax.stop_gradient(params), ctx, totals).items():
            carrier = terms[n].value
            if n in totalled.shares:
                share = totalled.shares[n][part.number % loss.fn.setting.accumulate]
                carrier = parts.carried(carrier, share)
            objective += (lax.stop_gradient(slope) * carrier).real.sum()
        if _is_direct(loss):
            objective += _value(loss, params, ctx, totals) / loss.fn.setting.parts
        return results._replace(objective=objective)

    jaxpr, shapes = jax.make_jaxpr(run, return_shape=True)(*args, part)
    return dataclasses.replace(loss, jaxpr=jaxpr, shapes=shapes)

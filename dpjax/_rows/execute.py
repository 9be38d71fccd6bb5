"""Running a plan on one part of the batch.

Equations without an active site run as they were traced, so a loss that treats rows one by one
compiles to the program that its author wrote.
"""

import dataclasses
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend import core

from dpjax._core.dtypes import accumulation_dtype, is_inexact
from dpjax._core.topology import AXIS
from dpjax._jaxpr import overflow, primitives
from dpjax._jaxpr.interpret import bind, interpret, open_jaxpr, recheckpoint, rescan
from dpjax._jaxpr.primitives import is_plain_call
from dpjax._rows import parts
from dpjax._rows.draws import own_draw
from dpjax._rows.facts import NEEDS_ALL_ROWS, Flag, Kind, Plan, RowAxis, Site, Sites, Step
from dpjax._rows.layouts import fits
from dpjax._rows.parts import Part, Term
from dpjax._rows.rules.backward import has_backward_rule
from dpjax._rows.rules.kernels import kernel_labels
from dpjax._runtime.compat import custom_call, remat_params

Constant = Callable[[Site | None, Any], Any]
"""From a constant of the trace, and its site if it has one, to its value on this part."""
Terms = dict[int, Term]
"""By the number of their site. Those from inside a scan are stacked."""


class Choices(NamedTuple):
    """What becomes of each site. One in none of these sees this part's rows, padding too."""

    everywhere: Sites = 0
    """These give what they give on the whole batch, by a collective where they stand."""
    masked: Sites = 0
    """These give what they give on this part's real rows."""
    reported: Sites = 0
    """These reductions also yield a `Term`, to be totalled later."""
    estimates: bool = False
    """Whether the terms of integer sums come with an estimate."""

    @property
    def active(self) -> Sites:
        return self.everywhere | self.masked | self.reported


@dataclasses.dataclass
class Execution:
    choices: Choices
    part: Part
    recording: dict[str, Any] | None = None
    """If set, all micro-batches run at once under `vmap`, and what they exchange is kept here.

    The parameters are then None, and so is all that depends on them.
    """
    terms: Terms = dataclasses.field(default_factory=dict)
    _wholes: dict[int, tuple[Any, Any]] = dataclasses.field(default_factory=dict)
    """The whole values that per-row ones were cut from or gathered to, by the latter's id."""

    def run(self, plan: Plan, args: Sequence[Any]) -> list[Any]:
        values, read = environment(plan, args, self._constant)
        for steps in self._rounds(plan):
            waiting = []
            for step in steps:
                eqn = step.eqns[0]
                operands = read(eqn.invars, step.literals)
                if step.within & self.choices.active:
                    operands = self._arranged(step, operands)
                if not self._is_total(step):
                    values.update(zip(eqn.outvars, self._step(step, operands), strict=True))
                elif any(x is None for x in operands):
                    values[eqn.outvars[0]] = None
                else:
                    waiting.append((step, operands, self._term(step, operands)))
            for (step, operands, _), total in zip(waiting, self._totals(waiting), strict=True):
                (values[step.eqns[0].outvars[0]],) = self._own(
                    step, [completed(step, operands, total)]
                )
        return read(open_jaxpr(plan.jaxpr).outvars, plan.literals)

    @property
    def _axes(self) -> tuple[str, ...]:
        return (AXIS,) if self.recording is None else (parts.MICRO, AXIS)

    def _is_on(self, site: Site | None) -> bool:
        return site is not None and bool(site.bit & self.choices.everywhere)

    def _is_total(self, step: Step) -> bool:
        return self._is_on(step.site) and step.site.kind is Kind.REDUCTION  # type: ignore[union-attr]

    def _rounds(self, plan: Plan) -> list[list[Step]]:
        """The steps, grouped so that totals which need nothing of each other share a collective."""
        ready: dict[Any, int] = {}
        numbers = []
        for step in plan.steps:
            eqn = step.eqns[0]
            variables = (v for v in eqn.invars if not isinstance(v, core.Literal))
            numbers.append(max((ready.get(v, 0) for v in variables), default=0))
            ready.update(dict.fromkeys(eqn.outvars, numbers[-1] + self._is_total(step)))
        ordered = sorted(zip(numbers, plan.steps, strict=True), key=lambda pair: pair[0])
        return [[s for _, s in own] for _, own in itertools.groupby(ordered, lambda pair: pair[0])]

    def _constant(self, site: Site | None, value: Any) -> Any:
        if site and self._is_on(site):
            return site.count.at(self.part.real_rows) if site.count else site.whole
        if site and site.count and site.bit & self.choices.masked:
            return site.count.at(self.part.mask.sum())
        return value

    def _arranged(self, step: Step, operands: list[Any]) -> list[Any]:
        """The operands with global positions, and split as the step needs them."""
        for i, (use, fact) in step.positions.items():
            if self._is_on(use) and operands[i] is not None:
                operands[i] = parts.global_positions(operands[i], fact, self.part)
        site = step.site if _needs_all_rows(step) else step.moves
        if not site or not self._is_on(site):
            return operands
        for i, (fact, wanted) in enumerate(zip(step.args, step.layouts, strict=False)):
            if operands[i] is not None and not fits(fact.rows, wanted):
                x = operands[i]
                x = self._gathered(f"{site.number}.{i}", x, fact.rows) if fact.rows else x
                operands[i] = parts.own_rows(x, wanted, self.part) if wanted else x
        return operands

    def _gathered(self, name: str, x: Any, rows: RowAxis) -> Any:
        if self.part.exchanged is not None:
            return self.part.exchanged[name]
        if id(x) not in self._wholes:
            self._wholes[id(x)] = x, parts.all_rows(x, rows, self.part, self._axes)
        if self.recording is not None:
            self.recording[name] = self._wholes[id(x)][1]
        return self._wholes[id(x)][1]

    def _own(self, step: Step, wholes: list[Any]) -> list[Any]:
        """This part's rows of results that were computed whole."""
        results = []
        for x, fact in zip(wholes, step.results, strict=True):
            results.append(parts.own_rows(x, fact.rows, self.part) if fact.rows else x)
            self._wholes[id(results[-1])] = results[-1], x
        return results

    def _step(self, step: Step, operands: list[Any]) -> list[Any]:
        eqn, site = step.eqns[0], step.site
        absent = any(x is None for x in operands)
        active = step.within & self.choices.active
        if step.inner and is_plain_call(eqn) and (absent or (active and not remat_params(eqn))):
            return self.run(step.inner[0], operands)
        if absent:
            identity = eqn.primitive.name in primitives.IDENTITIES
            return operands if identity else [None] * len(eqn.outvars)
        if not active:
            return bind(eqn, operands)
        if step.backward and self._is_on(site):
            return self._with_backward(step, operands)
        if step.inner and custom_call(eqn):
            return self.run(step.inner[0], operands)  # It has no gradient.
        if step.inner:
            return self._nested(step, operands)
        if site and site.kind is Kind.REDUCTION and site.bit & self.choices.active:
            term = self._term(step, operands)
            if site.bit & self.choices.masked:
                return [completed(step, operands, term.value)]
        elif site and self._is_on(site):
            rewrites = {Kind.NOISE: self._noise, Kind.CHECK: _checked, Kind.OWN_SUM: _unchanged}
            return rewrites.get(site.kind, self._whole)(step, operands)
        return bind(self._sized(step), operands)

    def _sized(self, step: Step) -> core.JaxprEqn:
        """The equation, for operands with this part's rows on one axis and all rows on others."""
        if not self._is_on(step.moves) or kernel_labels(step.eqns):
            return step.eqns[0]
        local, whole = step.eqns[0], step.eqns[-1]
        params = dict(whole.params)
        names = dict.fromkeys(("shape", "new_sizes"), step.results[0].rows)
        names |= dict.fromkeys(("start_indices", "limit_indices", "slice_sizes"), step.layouts[0])
        for name, rows in names.items():
            if rows and name in params:
                sizes = list(params[name])
                sizes[rows.axis] = local.params[name][rows.axis]
                params[name] = tuple(sizes)
        return whole.replace(params=params)

    def _whole(self, step: Step, operands: list[Any]) -> list[Any]:
        def changed(change: Any, values: list[Any], facts: Any) -> list[Any]:
            pairs = zip(values, facts, strict=True)
            return [change(x) if fact.flags & Flag.ANY_GRADIENT else x for x, fact in pairs]

        eqn = step.eqns[-1]
        if not has_backward_rule(eqn):
            return self._own(step, bind(eqn, operands))
        results = bind(eqn, changed(parts.shared_cotangent, operands, step.args))
        return self._own(step, changed(parts.whole_cotangent, results, step.results))

    def _noise(self, step: Step, operands: list[Any]) -> list[Any]:
        eqn, rows = step.eqns[0], step.results[0].rows
        assert rows
        return bind(eqn, operands, lambda keys: own_draw(eqn, keys, rows, self.part))

    def _term(self, step: Step, operands: list[Any]) -> Term:
        site, eqn, operands = step.site, self._sized(step), list(operands)
        assert site
        i = next(i for i, rows in enumerate(step.layouts) if rows)
        if eqn.primitive.name in primitives.SCATTERS:
            base = jax.typeof(operands[0])
            i, operands[0] = 2, jnp.full(base.shape, parts.neutral(site.op, base.dtype))
            # Padding repeats indices.
            promises = {"unique_indices": False, "indices_are_sorted": False}
            eqn = eqn.replace(params=eqn.params | promises)
        rows: Any = step.layouts[i]
        operands[i] = parts.masked(operands[i], rows, self.part.mask, site.op)
        finds_ties = site.op != "sum" and Flag.GRAD in site.flags
        if finds_ties:
            # The gradient goes where the operand equals the extreme. Were XLA to compute the
            # operand again for that, the last bit might differ, and the gradient be lost.
            operands[i] = lax.optimization_barrier(operands[i])
        (value,), ties = bind(eqn, operands), None
        if finds_ties:
            axes = eqn.params["axes"]
            ties = (operands[i] == jnp.expand_dims(value, axes)).sum(axes, dtype=jnp.float32)
        estimate = overflow.estimate(eqn, operands) if self.choices.estimates else None
        term = Term(value.astype(accumulation_dtype(value.dtype)), ties, estimate)
        if site.bit & self.choices.reported:
            self.terms[site.number] = term
        return term

    def _totals(self, waiting: Sequence[tuple[Step, Any, Term]]) -> list[jax.Array]:
        sites: list[Any] = [step.site for step, *_ in waiting]
        if self.part.exchanged is not None:
            return [self.part.exchanged[str(site.number)] for site in sites]
        terms = [term for *_, term in waiting]
        plain = [i for i, term in enumerate(terms) if term.ties is None]
        found = parts.totals(
            [terms[i].value for i in plain], [sites[i].op for i in plain], self._axes
        )
        known = dict(zip(plain, found, strict=True))
        totals = [
            known[i] if i in known else self._extreme(terms[i], s.op) for i, s in enumerate(sites)
        ]
        if self.recording is not None:
            self.recording.update({str(s.number): x for s, x in zip(sites, totals, strict=True)})
        return totals

    def _extreme(self, term: Term, op: str) -> jax.Array:
        """With a gradient, which the collectives that take extremes do not have."""
        total, (share,) = parts.shares(jax.tree.map(lambda x: x[None], term), op, self._axes)
        own = parts.carried(term.value, share)
        slope = jnp.where(jnp.isfinite(total), own - lax.stop_gradient(own), 0)
        return total + lax.psum(slope, self._axes)

    def _nested(self, step: Step, operands: list[Any]) -> list[Any]:
        """A loop, cond or checkpoint, rebuilt around its rewritten body."""
        eqn = step.eqns[0]

        def body(plan: Plan) -> Callable[..., tuple[list[Any], Terms]]:
            def run(operands: list[Any], _: Any = None) -> tuple[list[Any], Terms]:
                inner = Execution(self.choices, self.part, self.recording)
                return inner.run(plan, operands), inner.terms

            return run

        bodies = [body(plan) for plan in step.inner]
        if eqn.primitive is lax.scan_p:
            results, terms = rescan(eqn, operands, bodies[0], None)
        elif eqn.primitive is lax.cond_p:
            results, terms = _switch(bodies, operands[0], operands[1:])
        elif eqn.primitive is lax.while_p:
            return _while(eqn, bodies, operands)
        elif self.recording is not None:  # Nothing is differentiated, and the records must get out.
            return self.run(step.inner[0], operands)
        else:
            results, terms = recheckpoint(eqn, bodies[0])(operands)
        self.terms.update(terms)
        return results

    def _with_backward(self, step: Step, operands: list[Any]) -> list[Any]:
        """A custom derivative whose rule runs as it would on the whole batch."""
        rule: Any = step.backward

        @jax.custom_vjp
        def forward(operands: list[Any], part: Part) -> list[Any]:
            if step.inner and step.inner[0].within & self.choices.active:
                return Execution(self.choices, part).run(step.inner[0], operands)
            return bind(step.eqns[0], operands)

        def backward(saved: tuple[list[Any], Part], given: list[Any]) -> tuple[list[Any], None]:
            operands, part = saved
            summed = {i for i, site in rule.seeds.items() if site.bit & rule.everywhere}
            given = [
                parts.totals([given[i]], ["sum"])[0] if i in summed else given[i]
                for i in rule.results
            ]
            choices = Choices(rule.everywhere, rule.plan.within & ~rule.everywhere)
            results = Execution(choices, part).run(rule.plan, [*operands, *given])
            cotangents: list[Any] = [None] * len(operands)
            for i, x, complete in zip(rule.operands, results, rule.complete, strict=True):
                rows, x = step.args[i].rows, jnp.asarray(x)
                # A nonlinear rule may turn the zero cotangent of padding into anything.
                x = parts.masked(x, rows, part.mask) if rows and is_inexact(x) else x
                cotangents[i] = parts.on_first_device(x) if complete else x
            return cotangents, None

        forward.defvjp(lambda *args: (forward(*args), args), backward)
        return forward(operands, self.part._replace(exchanged=None))


def environment(plan: Plan, args: Sequence[Any], constant: Constant) -> tuple[dict[Any, Any], Any]:
    """The values of a plan's variables so far, and a function that reads operands from them."""
    jaxpr = open_jaxpr(plan.jaxpr)
    values = dict(zip(jaxpr.invars, args, strict=True))
    for i, v in enumerate(jaxpr.constvars):
        values[v] = constant(plan.consts.get(i), plan.jaxpr.consts[i])

    def read(atoms: Sequence[Any], literals: dict[int, Site]) -> list[Any]:
        return [
            constant(literals.get(i), v.val) if isinstance(v, core.Literal) else values.get(v)
            for i, v in enumerate(atoms)
        ]

    return values, read


def _needs_all_rows(step: Step) -> bool:
    return step.site is not None and step.site.kind in NEEDS_ALL_ROWS


def completed(step: Step, operands: Sequence[Any], total: Any) -> jax.Array:
    """A reduction's result, from the total of its terms."""
    eqn = step.eqns[0]
    total = jnp.asarray(total).astype(eqn.outvars[0].aval.dtype)  # type: ignore[attr-defined]
    if eqn.primitive.name not in primitives.SCATTERS:
        return total
    combine: Any = {"sum": jnp.add, "max": jnp.maximum, "min": jnp.minimum}
    return combine[step.site.op](operands[0], total)  # type: ignore[union-attr]


def _unchanged(_: Step, operands: list[Any]) -> list[Any]:
    return operands


def _checked(step: Step, operands: list[Any]) -> list[Any]:
    """`equinox.error_if`, raising on all devices. If one raised alone, the others would hang."""

    def rule(eqn: core.JaxprEqn, args: list[Any]) -> list[Any]:
        results = bind(eqn, args)
        if eqn.primitive.name == primitives.EQUINOX_ANY:
            return [lax.pmax(results[0].astype(jnp.int32), AXIS) > 0]
        return results

    return interpret(primitives.callee(step.eqns[0]), operands, rule)


def _while(eqn: core.JaxprEqn, bodies: Sequence[Any], operands: list[Any]) -> list[Any]:
    goes_on, round_ = bodies
    middle = eqn.params["cond_nconsts"]
    start = middle + eqn.params["body_nconsts"]
    return lax.while_loop(
        lambda carry: goes_on(operands[:middle] + carry)[0][0],
        lambda carry: round_(operands[middle:start] + carry)[0],
        operands[start:],
    )


def _switch(bodies: Sequence[Any], index: Any, operands: list[Any]) -> tuple[list[Any], Terms]:
    """`lax.switch`, with zeros for the terms of the branches that are not taken."""
    bodies = [jax.jit(body) for body in bodies]  # So that each is traced once.
    shapes = {n: x for body in bodies for n, x in body.eval_shape(operands)[1].items()}

    def branch(body: Any) -> Callable[[], tuple[list[Any], Terms]]:
        def run() -> tuple[list[Any], Terms]:
            results, terms = body(operands)
            return results, jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), shapes) | terms

        return run

    return lax.switch(index, [branch(body) for body in bodies])

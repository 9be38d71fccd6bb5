"""Following the rows through a function that was written for one device.

The function is traced at one part's row count and at the real one, and the traces are read side by
side. An axis whose length differs between them holds rows, and a literal that differs comes from
their number.

Most operations treat each row by itself, so a device can run them on its own rows unchanged. Every
other place is a *site*: a sum over rows, a use of their count, a sort along them.

A result that is computed from sites alone, such as `losses.sum() / mask.sum()`, can be finished
after the sites' totals are known. Where a site's result flows back into per-row values, as in
`x - x.mean(0)`, rows see other rows: that is *coupling*.
"""

from collections.abc import Callable, Sequence
from typing import Any

from jax import lax
from jax.extend import core

from dpjax._jaxpr import primitives
from dpjax._jaxpr.interpret import equations
from dpjax._jaxpr.linearity import Form, Forms, added
from dpjax._jaxpr.propagate import settle, union
from dpjax._rows import layouts
from dpjax._rows.facts import (
    NEEDS_ALL_ROWS,
    REWRITTEN,
    Backward,
    Fact,
    Flag,
    Kind,
    Plan,
    Step,
    merged,
)
from dpjax._rows.operations import OperationAnalysis, gathers_by_hand
from dpjax._rows.rules.backward import has_backward_rule, has_gradient, trace_backward
from dpjax._rows.rules.rowwise import declared_operands
from dpjax._rows.side_by_side import Unfollowed
from dpjax._rows.sources import is_installed
from dpjax._runtime.compat import scan_layout

_WHILE_PARTS = lambda eqn: eqn.params["cond_jaxpr"], lambda eqn: eqn.params["body_jaxpr"]


class _NeedsAllRows(Exception):
    pass


class RowAnalysis(OperationAnalysis):
    """`plan(jaxprs, facts)` reads one function's traces, at the row counts in `sizes`."""

    nonlinear = False
    """Whether a backward rule was found that must see its cotangent at the one-device scale."""

    def equation(self, step: Step) -> None:
        eqn = step.eqns[0]
        if self._is_declared(step):
            self.nonlinear |= has_backward_rule(eqn) and _differentiated(step.args)
            return super().equation(step)
        if _is_check_of_rows(step):
            return self._check(step)
        rules = {lax.scan_p: self._scan, lax.cond_p: self._cond, lax.while_p: self._while}
        rule = (rules | {lax.linear_solve_p: self._solve}).get(eqn.primitive)
        if primitives.callee(eqn) is not None:
            rule = self._call if primitives.is_plain_call(eqn) else self._custom
        elif rule is None and primitives.inner_jaxprs(eqn) and _communicates(eqn):
            rule = self.collective
        if rule is None:
            return super().equation(step)
        if rule not in (self._call, self._scan, self._cond) and gathers_by_hand(
            primitives.with_nested(eqn)
        ):
            return self.collective(step)
        try:
            rule(step)
        except Unfollowed as why:
            if gathers_by_hand(primitives.with_nested(eqn)):
                return self.collective(step)
            self.whole(step, Kind.UNFOLLOWED, why.eqn)
        except _NeedsAllRows:
            self.whole(step)
        if step.inner and not self.by_hand and any(x.grows for x in step.args + step.results):
            step.moves = self.site(Kind.MIXING, eqn, "moves")

    def _is_declared(self, step: Step) -> bool:
        """Whether it is a call of `rowwise` whose promise is about the rows that it is given."""
        if declared_operands(step.eqns[0]) is None or _communicates(step.eqns[0]):
            return False
        split = layouts.split_of(step.eqns, step.args, self.sizes)
        return split is not None and self._can_run(step, split)

    def _check(self, step: Step) -> None:
        """`equinox.error_if`, which returns what it is given unless it raises."""
        self.use_positions(step)
        step.site = self.site(Kind.CHECK, step.eqns[0])
        given = dict(zip(layouts.operand_shapes(step.eqns), step.args, strict=True))
        for shapes in self._outs(step):
            same = given.get(shapes, Fact())
            result = merged([*step.args, Fact(flags=Flag.INLINE)], same.rows)
            step.results.append(result)

    def whole(self, step: Step, kind: Kind = Kind.MIXING, eqn: core.JaxprEqn | None = None) -> None:
        super().whole(step, kind, eqn)
        nonlinear = has_backward_rule(step.eqns[0]) and _differentiated(step.args)
        self.nonlinear |= nonlinear
        if step.site and nonlinear:  # Its cotangent is summed over devices.
            step.site.flags |= Flag.PARAMS
        if step.site and _communicates(step.eqns[0]):
            step.site.flags |= Flag.MANUAL

    def _inner(self, step: Step, pick: Callable[[Any], Any], args: list[Fact], part: Any) -> Plan:
        eqn = step.eqns[0]
        with self.inside(part):
            self.in_loop |= not primitives.is_plain_call(eqn)
            self.rounds *= step.eqns[-1].params["length"] if eqn.primitive is lax.scan_p else 1
            if eqn.primitive.name in primitives.PLAIN_CALLS and is_installed(pick(eqn)):
                # JAX keeps a library's traces, so the user's lines in them are missing or old.
                self.blamed = self.blamed or eqn
            return self.plan([pick(eqn) for eqn in step.eqns], args)

    def _call(self, step: Step) -> None:
        step.inner = [self._inner(step, primitives.callee, step.args, 0)]
        step.results = step.inner[0].results

    def _scan(self, step: Step) -> None:
        self.use_positions(step)
        start, carried = scan_layout(step.eqns[0])
        consts, carry = step.args[:start], step.args[start : start + carried]
        xs = step.args[start + carried :]
        if len({eqn.params["length"] for eqn in step.eqns}) > 1:
            return self._map_over_rows(step, consts, carry, xs)

        def body(carry: list[Fact]) -> list[Fact]:
            args = [*consts, *carry, *(_shifted(x, -1) for x in xs)]
            step.inner = [self._inner(step, lambda e: e.params["jaxpr"], args, 0)]
            return step.inner[0].results

        carry = settle(_either, carry, body)
        ys = [_shifted(_either(y, y), 1) for y in step.inner[0].results[carried:]]
        step.results = _run_together(step.args, carry + ys)

    def _map_over_rows(
        self, step: Step, consts: list[Fact], carry: list[Fact], xs: list[Fact]
    ) -> None:
        """`lax.map`, whose body sees one row and must not know how many there are."""
        rows = max((x.rows for x in xs if x.rows), key=lambda r: r.inner or 0, default=None)
        if carry or not rows or rows.axis or any(x.batched for x in consts):
            raise _NeedsAllRows
        if any(x.grows or not layouts.fits(x.rows, rows) for x in xs):
            raise _NeedsAllRows
        args = [*consts, *(x._replace(rows=None) for x in xs)]
        plan = self._inner(step, lambda e: e.params["jaxpr"], args, 0)
        if any(x.batched or x.sites & plan.within for x in plan.results):
            raise _NeedsAllRows
        step.results = _run_together(step.args, [merged([y], rows) for y in plan.results])

    def _cond(self, step: Step) -> None:
        self.use_positions(step)
        choice, *args = step.args
        step.inner = [
            self._inner(step, lambda e, i=i: e.params["branches"][i], args, i)  # type: ignore[misc]
            for i in range(len(step.eqns[0].params["branches"]))
        ]
        results = []
        for first, *others in zip(*(plan.results for plan in step.inner), strict=True):
            for other in others:
                first = _either(first, other)
            fact = _chosen_by(choice, first)
            if choice.sites and any(fact.sites & plan.within for plan in step.inner):
                # Which sum is taken depends on another, which must be complete by then.
                fact = fact._replace(coupling=fact.coupling | choice.sites)
            results.append(fact)
        step.results = _run_together(step.args, results)

    def _while(self, step: Step) -> None:
        self.use_positions(step)
        params = step.eqns[0].params
        middle, start = params["cond_nconsts"], params["cond_nconsts"] + params["body_nconsts"]
        plans: list[Plan] = []

        def body(carry: list[Fact]) -> list[Fact]:
            given = step.args[:middle] + carry, step.args[middle:start] + carry
            plans[:] = [self._inner(step, pick, given[i], i) for i, pick in enumerate(_WHILE_PARTS)]
            return [_chosen_by(plans[0].results[0], x) for x in plans[1].results]

        results, inside = settle(_either, step.args[start:], body), union(x.within for x in plans)
        # Under `vmap` each row has a condition of its own, so devices run different numbers of
        # rounds, and nothing inside can be a collective.
        if not inside or plans[0].results[0].batched or self.by_hand:
            return self._sealed(step, results, plans)
        step.inner = plans
        # A round cannot wait for the totals, so each sum is completed where it stands.
        extra = Fact(flags=Flag.INLINE, coupling=merged(results).sites & inside)
        step.results = _run_together(
            step.args, [merged([x, extra], x.rows, x.grows) for x in results]
        )

    def _solve(self, step: Step) -> None:
        self.use_positions(step)
        lengths = step.eqns[0].params["const_lengths"]
        start = lengths.matvec + lengths.vecmat
        args = step.args[start : start + lengths.solve] + step.args[sum(lengths) :]
        plan = self._inner(step, lambda e: e.params["jaxprs"].solve, args, 0)
        self._sealed(step, plan.results, [plan])

    def _custom(self, step: Step) -> None:
        self.use_positions(step)
        plan = self._inner(step, primitives.callee, step.args, 0)
        # On a device's rows of a similarity matrix, both directions are rebuilt from their plans.
        wide = [x for x in step.args + plan.results if x.grows]
        rebuilt = not self.by_hand and bool(wide) and all(x.rows for x in wide)
        step.inner = [plan] if rebuilt else []
        self._sealed(step, plan.results, [plan])
        has_rule = rebuilt or has_backward_rule(step.eqns[0], nested=False)
        if not (has_rule and _differentiated(step.args)):
            return
        if not rebuilt and any(
            x.primitive.name == primitives.SCALED_MATMUL
            for x in primitives.with_nested(step.eqns[0])
        ):
            # JAX's rule quantises blocks of the cotangent, and sums their products over rows.
            self.nonlinear = True
        else:
            self._backward(step)

    def _sealed(self, step: Step, results: list[Fact], plans: Sequence[Plan]) -> None:
        """An operation that cannot be rewritten inside, so nothing inside may need it."""
        inside, reached = union(plan.within for plan in plans), merged(results)
        needed = (
            reached.sites | reached.coupling | self.of_kind(Kind.NOISE, Kind.OWN_SUM)
        ) & inside
        if self.by_hand:
            needed &= ~self.of_kind(Kind.COUNT)
        elif step.inner:
            needed &= ~self.resizing()
        elif any(x.grows for x in step.args + results):
            raise _NeedsAllRows
        if needed or any(x.own_index for x in results):
            raise _NeedsAllRows
        # A custom derivative may have a gradient where its value shows no dependence.
        given = merged(step.args)
        flags = given.flags & (Flag.ANY_GRADIENT | Flag.PARAMS | Flag.INLINE)
        flags |= Flag.INLINE if any(x.batched for x in step.args) else Flag.NONE
        for fact in results:
            extra = Fact(flags=flags, sites=0 if fact.rows else given.sites)
            result = merged([fact, extra], fact.rows, fact.grows)
            step.results.append(result._replace(form=fact.form))

    def _backward(self, step: Step) -> None:
        """Reads a custom derivative's rule, which may combine rows or be nonlinear."""
        eqn = step.eqns[0]
        operands = [i for i, fact in enumerate(step.args) if _differentiated([fact])]
        results = [i for i, v in enumerate(eqn.outvars) if has_gradient(v)]
        try:
            jaxprs = [trace_backward(own, operands, results) for own in step.eqns]
        except Exception:  # If the gradient is ever taken, JAX raises this again.
            return
        forms = [Form.CONSTANT] * len(step.args) + [Form.LINEAR] * len(results)
        linear = set(Forms().run(jaxprs[0], forms)) <= {Form.LINEAR, Form.ZERO}
        self.nonlinear |= not linear
        if any(map(primitives.is_collective, equations(jaxprs[0]))):
            if step.inner:
                raise _NeedsAllRows
            return  # The rule was written for several devices.
        rule = RowAnalysis(self.sizes, by_hand=False)
        # Each device has a part of the cotangent of a value without rows: those parts add up.
        seeds = {i: rule.site(Kind.REDUCTION, eqn, i) for i in results if not step.results[i].rows}
        args = [Fact(x.rows, x.grows) for x in step.args]
        args += [
            Fact(sites=seeds[i].bit, form=Form.LINEAR) if i in seeds else Fact(*step.results[i][:2])
            for i in results
        ]
        plan = rule.plan(jaxprs, args)
        pairs = [(step.args[i], fact) for i, fact in zip(operands, plan.results, strict=True)]
        reached = merged(plan.results)
        moving = rule.of_kind(*NEEDS_ALL_ROWS, Kind.POSITION)
        if (reached.sites | reached.coupling) & moving & ~(rule.resizing() if step.inner else 0):
            raise _NeedsAllRows
        if any(x.rows and x.rows.inner and not layouts.fits(ct.rows, x.rows) for x, ct in pairs):
            raise _NeedsAllRows
        # An overwritten parameter takes the largest of the devices' values, after the step.
        summed = [not x.rows and Flag.GRAD in x.flags for x, _ in pairs]
        sums = [ct for (_, ct), adds in zip(pairs, summed, strict=True) if adds]
        everywhere = reached.coupling | rule.of_kind(Kind.COUNT, *REWRITTEN) & plan.within
        everywhere |= rule.of_kind(*NEEDS_ALL_ROWS) & plan.within if step.inner else 0
        complete = any(x.form not in (Form.LINEAR, Form.ZERO) or x.sites & everywhere for x in sums)
        everywhere |= merged(sums).sites if complete else 0
        if linear and not (everywhere or complete or step.inner):
            return
        step.site = self.site(Kind.BACKWARD, eqn)
        step.site.communicates = complete or bool(everywhere & rule.of_kind(Kind.REDUCTION))
        completes = [complete and adds for adds in summed]
        step.backward = Backward(plan, operands, results, seeds, everywhere, completes)


def _is_check_of_rows(step: Step) -> bool:
    """Whether it is `equinox.error_if` on per-row values, all of one layout."""
    eqn = step.eqns[0]
    if not primitives.is_plain_call(eqn) or eqn.params.get("name") != primitives.EQUINOX_CHECK:
        return False
    returns_rows = any(map(layouts.growing, layouts.result_shapes(step.eqns)))
    layouts_seen = {fact.rows for fact in step.args if fact.batched}
    is_plain = len(layouts_seen) == 1 and not any(fact.grows for fact in step.args)
    return returns_rows and is_plain


def _communicates(eqn: core.JaxprEqn) -> bool:
    return any(map(primitives.is_collective, primitives.with_nested(eqn)))


def _differentiated(facts: Sequence[Fact]) -> bool:
    return bool(merged(facts).flags & Flag.ANY_GRADIENT)


def _shifted(fact: Fact, by: int) -> Fact:
    """Of a value that has lost or gained a first axis."""
    return fact._replace(rows=fact.rows and fact.rows._replace(axis=fact.rows.axis + by))


def _either(a: Fact, b: Fact) -> Fact:
    """Of a value that may be either, as a loop's carry and a branch's result are."""
    alike = layouts.fits(a.rows, b.rows) or layouts.fits(b.rows, a.rows)
    if a.own_index or b.own_index or not alike:
        raise _NeedsAllRows
    rows = b.rows if layouts.fits(a.rows, b.rows) else a.rows
    return merged([a, b], rows, a.grows or b.grows)._replace(form=added(a.form, b.form))


def _chosen_by(choice: Fact, fact: Fact) -> Fact:
    form = fact.form if choice.form is Form.CONSTANT and not fact.rows else Form.OTHER
    chosen = merged([choice, fact], fact.rows, fact.grows)
    return chosen._replace(form=form, own_index=fact.own_index)


def _run_together(args: Sequence[Fact], results: Sequence[Fact]) -> list[Fact]:
    """No result of a loop or branch can be had without the parameters, if it takes them."""
    flags = merged(args).flags & Flag.PARAMS
    return [fact._replace(flags=fact.flags | flags) for fact in results]

"""Following the batch axis through a function that was written for one device.

The function is traced at one part's row count and at the real one, and the traces are read side by
side. An axis whose length differs between them holds rows, and a literal that differs comes from
their number.

Most operations treat each row by itself, so a device can run them on its own rows unchanged. Every
other place is a *site*: a sum over rows, a use of their count, a sort along them.

A result that is computed from sites alone, such as `losses.sum() / mask.sum()`, can be finished
after the sites' totals are known. Where a site's result flows back into per-row values, as in
`x - x.mean(0)`, rows see other rows: that is *coupling*.
"""

import contextlib
from collections.abc import Sequence
from typing import Any

from jax import lax
from jax.extend import core

from dpjax._core.placement import Split
from dpjax._jaxpr import primitives
from dpjax._jaxpr.atoms import has_gradient
from dpjax._jaxpr.axes import growing
from dpjax._jaxpr.control_flow import Lattice, bodies, scan_operands, union
from dpjax._jaxpr.linearity import Form, Forms, added
from dpjax._jaxpr.primitives import Trait, has
from dpjax._jaxpr.source_lines import is_installed
from dpjax._partition.rows import batch_axis
from dpjax._partition.rows.backward import has_backward_rule, trace_backward
from dpjax._partition.rows.batch_axis import fits
from dpjax._partition.rows.facts import (
    NEEDS_ALL_ROWS,
    REWRITTEN,
    Backward,
    Fact,
    Flag,
    Kind,
    RowNode,
    RowPlan,
    has_whole_batch_axis,
    merged,
)
from dpjax._partition.rows.operations import OperationAnalysis, moves_rows_itself
from dpjax._partition.rows.rowwise import declared_operands
from dpjax._partition.rows.side_by_side import Unfollowed


class _NeedsAllRows(Exception):
    """Raised when a call or a loop cannot run on a part of the rows."""


class _Facts(Lattice[Fact]):
    """What loops and branches do to facts."""

    def join(self, a: Fact, b: Fact) -> Fact:
        if a.own_positions or b.own_positions or not (fits(a.rows, b.rows) or fits(b.rows, a.rows)):
            raise _NeedsAllRows
        rows = b.rows if fits(a.rows, b.rows) else a.rows
        either = merged([a, b], rows, has_whole_batch_axis([a, b]))
        return either._replace(form=added(a.form, b.form))

    def chosen_by(self, condition: Fact, value: Fact) -> Fact:
        form = value.form if condition.form is Form.CONSTANT and not value.rows else Form.OTHER
        chosen = merged([condition, value], value.rows, value.has_whole_batch_axis)
        return chosen._replace(form=form, own_positions=value.own_positions)

    def with_axes(self, label: Fact, count: int) -> Fact:
        fact = self.join(label, label)  # A scan cannot stack positions, which this refuses.
        return fact._replace(rows=fact.rows and Split(fact.rows.axis + count, fact.rows.inner))


class RowAnalysis(OperationAnalysis):
    """The analysis of the batch axis, with calls and control flow.

    `plan(jaxprs, facts)` reads one function's traces, at the row counts in `sizes`.
    """

    nonlinear = False
    """Whether a backward rule was found that must see its cotangent at the one-device scale."""

    def equation(self, node: RowNode) -> None:
        eqn = node.eqns[0]
        if self._is_declared(node):
            self.nonlinear |= has_backward_rule(eqn) and _differentiated(node.args)
            return super().equation(node)
        if _is_check_of_rows(node):
            return self._check(node)
        rules = {lax.scan_p: self._scan, lax.cond_p: self._cond, lax.while_p: self._while}
        rule = (rules | {lax.linear_solve_p: self._solve}).get(eqn.primitive)
        if primitives.callee(eqn) is not None:
            rule = self._through if primitives.is_plain_call(eqn) else self._custom
        elif rule is None and primitives.inner_jaxprs(eqn) and primitives.communicates(eqn):
            rule = self.collective
        if rule is None:
            return super().equation(node)
        is_rebuilt = rule in (self._through, self._scan, self._cond)
        if not is_rebuilt and moves_rows_itself(primitives.with_nested(eqn)):
            return self.collective(node)
        try:
            rule(node)
        except Unfollowed as why:
            if moves_rows_itself(primitives.with_nested(eqn)):
                return self.collective(node)
            self.whole(node, Kind.UNFOLLOWED, why.eqn)
        except _NeedsAllRows:
            self.whole(node)
        is_wide = has_whole_batch_axis(node.args + node.results)
        if node.inner and is_wide and not self.has_own_gathers:
            node.moves = self.site(Kind.MIXING, eqn, "moves")

    def _is_declared(self, node: RowNode) -> bool:
        """Whether the node calls `rowwise` with a promise about the rows that it is given."""
        if declared_operands(node.eqns[0]) is None or primitives.communicates(node.eqns[0]):
            return False
        strategy = batch_axis.strategy_of(node.eqns, node.args, self.sizes)
        return strategy is not None and self._can_run(node, strategy)

    def _check(self, node: RowNode) -> None:
        """Places `equinox.error_if`, which returns what it is given unless it raises."""
        self.use_positions(node)
        node.site = self.site(Kind.CHECK, node.eqns[0])
        given = dict(zip(batch_axis.operand_shapes(node.eqns), node.args, strict=True))
        for shapes in self._outs(node):
            same = given.get(shapes, Fact())
            result = merged([*node.args, Fact(flags=Flag.NEEDS_PER_ROW_VALUES)], same.rows)
            node.results.append(result)

    def whole(
        self, node: RowNode, kind: Kind = Kind.MIXING, eqn: core.JaxprEqn | None = None
    ) -> None:
        super().whole(node, kind, eqn)
        self.nonlinear |= has_backward_rule(node.eqns[0]) and _differentiated(node.args)
        if node.site and primitives.communicates(node.eqns[0]):
            node.site.flags |= Flag.FROM_OWN_COLLECTIVE

    def _inner(self, node: RowNode, jaxprs: list[Any], args: list[Fact], number: int) -> RowPlan:
        """The plan for the node's body of that `number`, which is `jaxprs` in the traces."""
        eqn = node.eqns[0]
        with self.inside(number):
            self.in_loop |= not primitives.is_plain_call(eqn)
            self.rounds *= node.eqns[-1].params["length"] if eqn.primitive is lax.scan_p else 1
            if has(eqn, Trait.PLAIN_CALL) and is_installed(jaxprs[0]):
                # JAX keeps a library's traces, so the user's lines in them are missing or old.
                self.blamed = self.blamed or eqn
            return self.plan(jaxprs, args)

    def _through(self, node: RowNode) -> None:
        """Places a call, a loop or a cond by its bodies."""
        each, plans = list(map(bodies, node.eqns)), {}

        def run(i: int, args: list[Fact]) -> list[Fact]:
            plans[i] = self._inner(node, [own[i] for own in each], args, i)
            return plans[i].results

        node.results = _Facts().through(node.eqns[0], node.args, run)
        node.inner = list(plans.values())

    def _scan(self, node: RowNode) -> None:
        self.use_positions(node)
        if len({eqn.params["length"] for eqn in node.eqns}) == 1:
            return self._through(node)
        # It runs over the rows, as `lax.map` does. Its body must not know how many there are.
        consts, carry, xs = scan_operands(node.eqns[0], node.args)
        rows = max((x.rows for x in xs if x.rows), key=lambda r: r.inner or 0, default=None)
        if carry or not rows or rows.axis or any(x.batched for x in consts):
            raise _NeedsAllRows
        if has_whole_batch_axis(xs) or not all(fits(x.rows, rows) for x in xs):
            raise _NeedsAllRows
        args = [*consts, *(x._replace(rows=None) for x in xs)]
        plan = self._inner(node, [eqn.params["jaxpr"] for eqn in node.eqns], args, 0)
        if any(x.batched or x.sites & plan.within for x in plan.results):
            raise _NeedsAllRows
        node.results = [merged([y], rows) for y in plan.results]

    def _cond(self, node: RowNode) -> None:
        self.use_positions(node)
        self._through(node)
        choice, inside = node.args[0], union(plan.within for plan in node.inner)
        if Flag.PER_PART in choice.flags:
            return self._treat_as_opaque(node, node.results, node.inner)
        # Which sum is taken may depend on another, which must be complete by then.
        node.results = [
            x._replace(coupling=x.coupling | choice.sites) if x.sites & inside else x
            for x in node.results
        ]

    def _while(self, node: RowNode) -> None:
        self.use_positions(node)
        self._through(node)
        (goes_on,), inside = node.inner[0].results, union(plan.within for plan in node.inner)
        # Under `vmap` each row has a condition of its own, so devices run different numbers of
        # rounds, and nothing inside can be a collective.
        if not inside or goes_on.batched or Flag.PER_PART in goes_on.flags or self.has_own_gathers:
            return self._treat_as_opaque(node, node.results, node.inner)
        # A round cannot wait for the totals, so each sum is completed where it stands.
        extra = Fact(flags=Flag.NEEDS_PER_ROW_VALUES, coupling=merged(node.results).sites & inside)
        node.results = [merged([x, extra], x.rows, x.has_whole_batch_axis) for x in node.results]

    def _solve(self, node: RowNode) -> None:
        self.use_positions(node)
        lengths = node.eqns[0].params["const_lengths"]
        start = lengths.matvec + lengths.vecmat
        args = node.args[start : start + lengths.solve] + node.args[sum(lengths) :]
        plan = self._inner(node, [eqn.params["jaxprs"].solve for eqn in node.eqns], args, 0)
        self._treat_as_opaque(node, plan.results, [plan])

    def _custom(self, node: RowNode) -> None:
        self.use_positions(node)
        plan = self._inner(node, list(map(primitives.callee, node.eqns)), node.args, 0)
        # On a device's rows of a similarity matrix, both directions are rebuilt from their plans.
        wide = [x for x in node.args + plan.results if x.has_whole_batch_axis]
        rebuilt = not self.has_own_gathers and bool(wide) and all(x.rows for x in wide)
        self._treat_as_opaque(node, plan.results, [plan], rebuilt)
        has_rule = rebuilt or has_backward_rule(node.eqns[0], nested=False)
        if not (has_rule and _differentiated(node.args)):
            return
        if not rebuilt and primitives.holds(node.eqns[0], Trait.QUANTISED):
            # JAX's rule quantises blocks of the cotangent, and sums their products over rows.
            self.nonlinear = True
        else:
            self._backward(node)

    def _treat_as_opaque(
        self, node: RowNode, results: list[Fact], plans: list[RowPlan], resizes: bool = False
    ) -> None:
        """Places an operation whose bodies cannot be rewritten, so no site in them may need that.

        With `resizes`, they can be rebuilt for a part's rows of a similarity matrix.
        """
        node.inner, node.results = plans if resizes else [], []
        inside, reached = union(plan.within for plan in plans), merged(results)
        needed = reached.sites | reached.coupling | self.of_kind(Kind.NOISE, Kind.OWN_SUM)
        needed &= inside
        if self.has_own_gathers:
            needed &= ~self.of_kind(Kind.COUNT)
        elif resizes:
            # Sums and gathers that flow back into rows are completed where they stand.
            has_rows = all(x.rows for x in results)
            needed &= ~(self.of_kind(Kind.REDUCTION, Kind.MIXING) if has_rows else self.resizing())
        elif has_whole_batch_axis(node.args + results):
            raise _NeedsAllRows
        if needed or any(x.own_positions for x in results):
            raise _NeedsAllRows
        # A custom derivative may have a gradient where its value shows no dependence.
        given = merged(node.args)
        flags = given.flags & (Flag.ANY_GRADIENT | Flag.NEEDS_PER_ROW_VALUES)
        flags |= Flag.NEEDS_PER_ROW_VALUES if any(x.batched for x in node.args) else Flag.NONE
        for fact in results:
            extra = Fact(flags=flags, sites=0 if fact.rows else given.sites)
            result = merged([fact, extra], fact.rows, fact.has_whole_batch_axis)
            node.results.append(result._replace(form=fact.form))

    def _backward(self, node: RowNode) -> None:
        """Reads a custom derivative's rule, which may combine rows or be nonlinear."""
        eqn = node.eqns[0]
        operands = [i for i, fact in enumerate(node.args) if _differentiated([fact])]
        results, jaxprs = _traced_backward(node, operands)
        if not jaxprs:  # That does no harm if the gradient is never taken, which lowering checks.
            if node.inner:
                raise _NeedsAllRows
            node.site = self.site(Kind.BACKWARD, eqn)
            return
        forms = [Form.CONSTANT] * len(node.args) + [Form.LINEAR] * len(results)
        linear = set(Forms().run(jaxprs[0], forms)) <= {Form.LINEAR, Form.ZERO}
        self.nonlinear |= not linear
        if any(map(primitives.is_collective, primitives.equations(jaxprs[0]))):
            if node.inner:
                raise _NeedsAllRows
            return  # The rule was written for several devices.
        rule = RowAnalysis(self.sizes, has_own_gathers=False)
        # Each device has a part of the cotangent of a value without rows: those parts add up.
        seeds = {i: rule.site(Kind.REDUCTION, eqn, i) for i in results if not node.results[i].rows}
        args = [Fact(x.rows, x.has_whole_batch_axis) for x in node.args]
        args += [
            Fact(sites=seeds[i].bit, form=Form.LINEAR) if i in seeds else Fact(*node.results[i][:2])
            for i in results
        ]
        plan = rule.plan(jaxprs, args)
        pairs = [(node.args[i], fact) for i, fact in zip(operands, plan.results, strict=True)]
        reached = merged(plan.results)
        forbidden = rule.of_kind(*NEEDS_ALL_ROWS, Kind.POSITION)
        if node.inner:  # The step gathers rows for the similarity matrix, so the rule may too.
            forbidden &= ~rule.of_kind(Kind.MIXING)
        if (reached.sites | reached.coupling) & forbidden:
            raise _NeedsAllRows
        if any(x.rows and x.rows.inner and not fits(ct.rows, x.rows) for x, ct in pairs):
            raise _NeedsAllRows
        # An overwritten parameter takes the largest of the devices' values, after the step.
        summed = [not x.rows and Flag.GRAD in x.flags for x, _ in pairs]
        sums = [ct for (_, ct), adds in zip(pairs, summed, strict=True) if adds]
        global_sites = reached.coupling | rule.of_kind(Kind.COUNT, *REWRITTEN) & plan.within
        global_sites |= rule.with_whole_shapes() & plan.within if node.inner else 0
        complete = any(
            x.form not in (Form.LINEAR, Form.ZERO) or x.sites & global_sites for x in sums
        )
        global_sites |= merged(sums).sites if complete else 0
        if linear and not (global_sites or complete or node.inner):
            return
        node.site = self.site(Kind.BACKWARD, eqn)
        node.site.communicates = complete or bool(global_sites & rule.of_kind(Kind.REDUCTION))
        completes = [complete and adds for adds in summed]
        node.backward = Backward(plan, operands, results, seeds, global_sites, completes)


def _traced_backward(node: RowNode, operands: list[int]) -> tuple[list[int], list[Any]]:
    """The numbers of the results that take a cotangent, and the backward rule in each trace.

    Both are empty if the rule cannot be traced.
    """
    every = [i for i, v in enumerate(node.eqns[0].outvars) if has_gradient(v)]
    # Under `vmap`, JAX refuses a cotangent for a result that is not mapped, such as an ODE's times.
    for results in (every, [i for i in every if node.results[i].rows]):
        with contextlib.suppress(Exception):
            return results, [trace_backward(eqn, operands, results) for eqn in node.eqns]
    return [], []


def _is_check_of_rows(node: RowNode) -> bool:
    """Whether the node is `equinox.error_if` on per-row values, all split alike."""
    eqn = node.eqns[0]
    if not primitives.is_plain_call(eqn) or eqn.params.get("name") != primitives.EQUINOX_CHECK:
        return False
    returns_rows = any(map(growing, batch_axis.result_shapes(node.eqns)))
    splits = {fact.rows for fact in node.args if fact.batched}
    is_plain = len(splits) == 1 and not has_whole_batch_axis(node.args)
    return returns_rows and is_plain


def _differentiated(facts: Sequence[Fact]) -> bool:
    return bool(merged(facts).flags & Flag.ANY_GRADIENT)

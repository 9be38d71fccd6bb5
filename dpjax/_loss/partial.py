"""A one-device function, rewritten to run on one part of the batch."""

import dataclasses
from collections.abc import Collection, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend import core

from dpjax._core.trees import PyTree, by_path, named_leaves
from dpjax._jaxpr.interpret import equations, shape_of
from dpjax._jaxpr.propagate import union
from dpjax._loss.global_batch import Decision, How, Role, Setting, decide
from dpjax._loss.traces import Args, Function, Traces, with_rows
from dpjax._loss.types import Context, Output, is_pair
from dpjax._rows.execute import Choices, Execution, Terms
from dpjax._rows.facts import Fact, Plan, RowAxis, Site
from dpjax._rows.finish import finish
from dpjax._rows.operations import Unfollowed
from dpjax._rows.parts import MICRO, Part
from dpjax._rows.single_row import for_single_row
from dpjax._rows.sources import failing_line

_FIXED_ROWS = (
    "the function's result is as long as one device's rows, whatever their number, so each device "
    "computes it from its own rows, padding included. Write it for any number of rows, or pass "
    "global_batch=False to keep this without the warning."
)
_LITERAL_COUNT = (
    "a sum over the rows is divided by {rows}, which is also the number of rows that a device runs "
    "at a time. As on one device, the sum is over the whole batch's {whole}. For their mean, call "
    ".mean(). If {rows} is meant, pass global_batch=True to keep this without the warning."
)


@dataclasses.dataclass(frozen=True)
class Result:
    """What is known of one array that the function returns."""

    how: How
    fact: Fact | None = None
    """None with `global_batch=False`, for which nothing is analysed."""
    coupled: bool = False
    rows: RowAxis | None = None
    """Where its rows are, if that is certain. Otherwise they are taken to be its first axis."""


@dataclasses.dataclass(frozen=True)
class PartialFunction:
    """Its methods take the function's arguments for one part, and that `Part`."""

    setting: Setting
    results: Output
    """A `Result` for each array."""
    state_changes: PyTree
    """For each leaf of the model state, whether the function may change it."""
    decision: Decision
    jaxpr: Any
    rows: int
    """That it runs on: two where a part has one, if the trace of one row cannot be rewritten."""
    plan: Plan | None = None
    reported: tuple[Site, ...] = ()
    """The reductions that yield terms."""
    nonlinear: bool = False
    """Whether a backward rule must see its cotangent at the one-device scale."""
    single_row: Plan | None = None
    doubts: tuple[str, ...] = ()
    """Warnings about a result that is exact, but may not be what was meant."""

    @property
    def whole_rows(self) -> int | None:
        """The number of real rows that it was traced for, if it depends on that."""
        count = self.setting.rows if self.setting.real_rows is None else self.setting.real_rows
        return max(count, 1) if self.decision.gathers else None

    def padded(self, args: Args, part: Part) -> tuple[Args, Part]:
        if len(part.mask) == self.rows:
            return args, part
        params, data, ctx = with_rows(lambda x: jnp.concatenate([x, x]), args)
        mask, order = jnp.pad(part.mask, (0, 1)), None if part.order is None else 2 * part.order
        part = part._replace(mask=mask, places=jnp.tile(part.places, 2), order=order)
        return (params, data, dataclasses.replace(ctx, mask=mask)), part

    def run(self, args: Args, part: Part) -> tuple[Output, Terms]:
        """This part's results and terms, from arguments that `padded` has returned."""
        leaves, execution = jax.tree.leaves(args), Execution(self.decision.choices, part)
        if self.plan and self.decision.choices.active:
            results = execution.run(self.single_row or self.plan, leaves)
        else:
            results = core.jaxpr_as_fun(self.jaxpr)(*leaves)
        output = jax.tree.structure(self.results).unflatten(map(jnp.asarray, results))
        return output, execution.terms

    def exchange(self, args: Args, part: Part) -> Mapping[str, Any]:
        """What a part needs of the others. Run it under a `vmap` over the axis `MICRO`."""
        assert self.plan and jax.lax.axis_size(MICRO) == self.setting.accumulate
        (params, *rest), part = self.padded(args, part)
        execution = Execution(self.decision.choices, part, recording={})
        leaves = [None] * len(jax.tree.leaves(params)) + jax.tree.leaves(rest)
        execution.run(self.single_row or self.plan, leaves)
        return execution.recording or {}

    def finish(
        self, params: PyTree, ctx: Context, totals: Mapping[int, Any], count: jax.Array
    ) -> Output:
        """The results that are computed from `totals` and the `count` of rows. Others are None."""
        results, structure = jax.tree.flatten(self.results)
        wanted = [result.how is How.TOTAL for result in results]
        if not self.plan or not any(wanted):
            return structure.unflatten([None] * len(results))
        sites = union(x.sites for x, own in zip(self.plan.results, wanted, strict=True) if own)
        first, last = jax.tree.leaves(params), jax.tree.leaves(ctx)
        # The batch lies between them, and of the context only what has no rows is read.
        args = first + [None] * (len(self.plan.args) - len(first) - len(last)) + last
        totals = {site.number: totals[site.number] for site in self.reported}
        values = finish(self.plan, args, totals, count, sites)
        pairs = zip(values, wanted, strict=True)
        return structure.unflatten(jnp.asarray(x) if own else None for x, own in pairs)


def make_partial(fn: Function, args: Args, setting: Setting) -> PartialFunction:
    """`args` are those of one part."""
    rows, traces, exact = len(args[2].mask), Traces(fn, args), bool(setting.global_batch)
    if setting.global_batch is False:
        jaxpr, shapes = traces[rows]
        results = jax.tree.map(lambda x: Result(How.ROWS if x.ndim else How.AS_IS), shapes)
        nothing = Decision(Choices(), [], [])
        return PartialFunction(setting, results, _changes(traces[rows], args), nothing, jaxpr, rows)
    probe = max(rows, 2)
    # One row more than the batch shares no factor with a micro-batch, so any rounding shows.
    other = max(setting.rows, 2 * probe)
    sizes = [probe, other + 1 if traces.get(other + 1) or not traces.get(other) else other]
    count = max(1, setting.rows if setting.real_rows is None else setting.real_rows)
    # A function with a fixed batch size works on one device's rows, or only on all.
    working = next((n for n in (rows, probe, *[count] * exact) if traces.get(n)), rows)
    advice = _unmarked_carry(args[2].model_state, (rows, count)) if traces.errors else ""
    if advice and not traces.get(working):
        traces.errors[working].add_note(advice)
    shapes = traces[working].shapes
    roles = jax.tree.leaves(_roles(shapes))
    trained = by_path(args[0]).keys() - setting.frozen if setting.differentiated else set()

    def read(sizes: list[int], sure: int) -> tuple[Any, Plan, Decision]:
        analysis, plan = traces.analyse(sizes, sure, exact, trained)
        where = next((failing_line(traces.errors[n]) for n in sizes if n in traces.errors), None)
        decision = decide(analysis, plan, roles, setting, where)
        warnings = tuple(f"{text} {advice}".strip() for text in decision.warnings)
        return analysis, plan, decision._replace(warnings=warnings)

    analysis, plan, decision = read(sizes, working)
    if analysis.guessed and not decision.gathers:
        sizes.insert(1, sizes[-1] + 1)
        analysis, plan, decision = read(sizes, working)
    if decision.gathers and (count != sizes[-1] or not traces.get(count)):
        # The last trace must be the real one. If it fails, so would one device.
        warnings = decision.warnings
        analysis, plan, decision = read([*sizes, count], count)
        decision = decision._replace(warnings=warnings)
    if not exact and _has_own_rows(shapes, plan, decision, rows, setting.per_row):
        released = make_partial(fn, args, setting._replace(global_batch=False))
        warned = released.decision._replace(warnings=decision.warnings or (_FIXED_ROWS,))
        return dataclasses.replace(released, decision=warned)
    own, single_row = traces.get(rows), None
    if own and rows == 1 and decision.choices.active:
        try:
            single_row = for_single_row(plan, own.jaxpr, decision.choices.active)
        except Unfollowed:
            own = None
    results = [
        Result(how, fact, bool(coupling), fact.rows if exact or not coupling else None)
        for how, fact, coupling in zip(decision.hows, plan.results, decision.coupling, strict=True)
    ]
    return PartialFunction(
        setting,
        jax.tree.structure(shapes).unflatten(results),
        _changes(traces[working], args),
        decision,
        own.jaxpr if own else plan.jaxpr,
        rows if own else probe,
        plan,
        tuple(analysis.among(decision.choices.reported)),
        analysis.nonlinear,
        single_row,
        () if exact else _literal_count(traces, rows, sizes[-1], setting.rows),
    )


def _literal_count(traces: Traces, rows: int, other: int, whole: int) -> tuple[str, ...]:
    """A warning for `x.sum() / 32` with 32 rows in a part, which is a mean only under `pmean`."""
    trace = traces.get(other)
    if not trace or rows in (1, 2, other, whole):  # Half a sum of squares is no mean.
        return ()
    sums, divisors = set(), []
    for eqn in equations(trace.jaxpr):
        primitive, inputs = eqn.primitive, eqn.invars
        if primitive is jax.lax.reduce_sum_p:
            if any(shape_of(inputs[0])[i] == other for i in eqn.params["axes"]):
                sums.add(id(eqn.outvars[0]))
        elif primitive is jax.lax.div_p and id(inputs[0]) in sums:
            divisors.append(getattr(inputs[1], "val", None))  # Only a literal has one.
    return (_LITERAL_COUNT.format(rows=rows, whole=whole),) if rows in divisors else ()


def _unmarked_carry(model_state: PyTree, sizes: Collection[int]) -> str:
    """Advice for a function that fails at some row count, if its state is as long as a batch."""
    named = named_leaves(model_state, "model_state")
    names = [name for name, x in named.items() if x.shape and x.shape[0] in sizes]
    if not names:
        return ""
    return (
        f"If {names[0]} has a value for each row, give init those of the whole batch as a "
        "dpjax.PerRow, and return one."
    )


def _has_own_rows(shapes: Output, plan: Plan, decision: Decision, rows: int, per_row: bool) -> bool:
    """Whether the function was written for one device's number of rows, as `f(x[0])[None]` is.

    Its results then have that many entries whatever it is given. A metric may do so by chance, as
    one count for each class does. So it counts only if rows see other rows in it, and there is no
    scalar whose meaning would change with it.
    """
    outputs = jax.tree.leaves(shapes._replace(model_state=None))
    no_scalar = all(x.ndim for x in outputs)
    return any(
        per_row or x is shapes.loss or (coupling and no_scalar)
        for x, fact, coupling in zip(outputs, plan.results, decision.coupling, strict=False)
        if x.shape[:1] == (rows,) and not fact.batched
    )


def _roles(shapes: Output) -> Output:
    def metric(x: Any) -> Any:
        return jax.tree.map(lambda _: Role.WEIGHTED, x) if is_pair(x) else Role.METRIC

    loss = Role.LOSS if shapes.weight is None else Role.WEIGHTED
    return Output(
        jax.tree.map(lambda _: loss, shapes.loss),
        jax.tree.map(lambda _: Role.WEIGHTED, shapes.weight),
        jax.tree.map(metric, shapes.metrics, is_leaf=is_pair),
        jax.tree.map(lambda _: Role.STATE, shapes.model_state),
    )


def _changes(trace: Any, args: Args) -> PyTree:
    if trace.shapes.model_state is None:
        return None
    before = jax.tree.structure(args).unflatten(trace.jaxpr.jaxpr.invars)[2].model_state
    after = jax.tree.structure(trace.shapes).unflatten(trace.jaxpr.jaxpr.outvars).model_state
    return jax.tree.map(lambda old, new: old is not new, before, after)
